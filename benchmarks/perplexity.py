"""What quantised weights and an FP8 KV cache cost in perplexity. It runs on a GPU or a CPU.

The default text, alice.txt, is the first two chapters of Alice's Adventures in Wonderland by
Lewis Carroll (1865), which is in the public domain.
"""

import argparse
import itertools
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import graphpdl as gp
from graphpdl.models.files import ModelFiles
from graphpdl.models.text import Codec

WINDOW = 1024
CHUNK = 256
LEAST_TOKENS = 3000  # With fewer, the noise is as large as the difference.


def perplexity(decoder: gp.Decoder, ids: list[int]) -> float:
    """Every token but the first is scored once, from the tokens before it in its window."""
    loss = 0.0
    for first in range(0, len(ids) - 1, WINDOW):
        window = ids[first : first + WINDOW + 1]
        logits = decoder.logits(window[:-1], chunk=CHUNK).float()
        targets = torch.tensor(window[1:], device=decoder.device)
        loss += F.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(loss / (len(ids) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    options = parser.parse_args()
    codec = Codec(ModelFiles(options.model).tokenizer)
    ids = codec.encode(options.text.read_text(encoding="utf-8"))
    if len(ids) <= LEAST_TOKENS:
        sys.exit(f"{options.text} has {len(ids)} tokens; expected more than {LEAST_TOKENS}")

    print(f"{options.model}, {len(ids) - 1:,} tokens of {options.text.name}")
    exact = None
    for precision, kv_cache in itertools.product(("bf16", "fp8", "int4", "mxfp4"), ("bf16", "fp8")):
        decoder = gp.Decoder.from_pretrained(
            options.model, precision, max_context=WINDOW, kv_cache=kv_cache
        )
        found = perplexity(decoder, ids)
        exact = exact or found
        print(
            f"{precision:>5} weights, {kv_cache:>4} KV cache, on {decoder.device}: "
            f"{found:.3f} ({found / exact - 1:+.2%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
