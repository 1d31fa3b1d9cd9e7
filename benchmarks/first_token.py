"""Time to first token for Llama-3.1-8B, against eager transformers in bf16. It needs 40 GB.

Usage: first_token.py [TOKENS]...
Both are timed by the wall clock, from a list of ids to an id on the host, on seeded weights.
"""

import copy
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch
from decode import LLAMA_3_1_8B, Model, weights_of
from transformers import AutoConfig, AutoModelForCausalLM

import graphpdl as gp

LLAMA = LLAMA_3_1_8B | {"model_type": "llama", "max_position_embeddings": 131072}
LENGTHS = (512, 2048, 2100, 8192, 32768)
PRECISIONS = ("bf16", "fp8", "int4", "lossless")
RUNS, SECONDS = 7, 1.0  # The most runs of one length, and the time after which three are enough.

FirstToken = Callable[[list[int]], int]


def milliseconds(first_token: FirstToken, prompt: list[int]) -> float:
    """The median, which leaves out a first run that has to allocate."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < RUNS and sum(times) < SECONDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        first_token(prompt)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def theirs(config: dict = LLAMA) -> FirstToken:
    """One forward pass with one row of logits, which is less than its `generate` does.

    It has its defaults: SDPA where the model allows it, and grouped GEMMs for experts.
    """
    built = AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(built, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def first_token(prompt: list[int]) -> int:
        ids = torch.tensor([prompt], device="cuda")
        return int(model(ids, logits_to_keep=1).logits.argmax())

    return first_token


def ours(model: Model, longest: int) -> FirstToken:
    dims = {"tokens": 1, "context": longest + 1}
    decoder = gp.Decoder(gp.load(model.pipeline, dims, weights_of(model), config=model.config))
    weights_of.cache_clear()
    decoder.generate([[1, 2]], 1)
    print(
        f"{model.title}: {decoder.usage.prepare_seconds:.1f} s to compile and capture", flush=True
    )
    return lambda prompt: decoder.generate([prompt], 1)[0][0]


def main() -> None:
    if not all(map(str.isdecimal, sys.argv[1:])):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    lengths = list(map(int, sys.argv[1:])) or LENGTHS
    torch.manual_seed(0)
    gp.set_pdl(True)
    prompts = [torch.randint(LLAMA_3_1_8B["vocab_size"], (n,)).tolist() for n in lengths]
    columns = []
    models = [Model(precision, "llama", precision, LLAMA) for precision in PRECISIONS]
    for make in (theirs, *(functools.partial(ours, model, max(lengths)) for model in models)):
        first_token = make()
        columns.append([milliseconds(first_token, prompt) for prompt in prompts])
        del first_token
        gc.collect()
        torch.cuda.empty_cache()
    print(f"{'tokens':>7}{'transformers':>15}" + "".join(f"{p:>19}" for p in PRECISIONS))
    for length, peer, *own in zip(lengths, *columns, strict=True):
        cells = "".join(f"{ms:9.1f} ms {peer / ms:5.2f}×" for ms in own)
        print(f"{length:7,}{peer:12.1f} ms{cells}")


if __name__ == "__main__":
    main()
