"""A whole step and the first token for the families beyond Llama's kin, on seeded weights.

Usage: families.py [steps] [first_token] [FAMILY]...
A step is at batch 1 with 128 tokens of context. The first token is for 8,192, beside eager
transformers in bf16 on the same layers. It needs 70 GB.
"""

import functools
import gc
import sys
from dataclasses import dataclass

import published
import torch
from decode import Model, report, weights_of
from first_token import milliseconds, ours, theirs

import graphpdl as gp

PROMPT = 8192


@dataclass(frozen=True)
class Family:
    title: str
    config: dict
    precision: str = "fp8"
    layers: int | None = None
    """As many as fit in that precision, if all do not."""
    bf16_layers: int | None = None
    """The same in bf16, beside transformers' working memory."""

    def cut(self, layers: int | None) -> dict:
        return self.config | ({"num_hidden_layers": layers} if layers else {})


FAMILIES = {
    "gemma3": Family("Gemma-3-12B", published.GEMMA_3_12B),
    "gemma4": Family("Gemma-4-26B-A4B", published.GEMMA_4_26B),
    "gpt_oss": Family("gpt-oss-20b", published.GPT_OSS_20B, "mxfp4"),
    "glm4_moe": Family("GLM-4.5-Air", published.GLM_4_5_AIR, layers=28, bf16_layers=13),
    "deepseek_v3": Family("DeepSeek-V3", published.DEEPSEEK_V3, layers=8, bf16_layers=5),
    "qwen3_5": Family("Qwen3.5-9B", published.QWEN_3_5_9B),
    "qwen3_5_moe": Family("Qwen3.5-35B-A3B", published.QWEN_3_5_35B, bf16_layers=32),
}


def model_of(title: str, name: str, precision: str, config: dict) -> Model:
    return Model(title, name, precision, config, experts_only=precision == "mxfp4")


def free_memory() -> None:
    weights_of.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def steps(name: str, family: Family) -> None:
    config = family.cut(family.layers)
    title = f"{family.title}, {config['num_hidden_layers']} layers, {family.precision}"
    with torch.no_grad():
        report(model_of(title, name, family.precision, config))


def first_token(name: str, family: Family) -> None:
    config, prompt = family.cut(family.bf16_layers), torch.randint(100_000, (PROMPT,)).tolist()
    line, times = f"{family.title}, {config['num_hidden_layers']} layers: transformers", []
    models = (model_of(f"  {p}", name, p, config) for p in ("bf16", family.precision))
    own = (functools.partial(ours, model, PROMPT) for model in models)
    for make in (functools.partial(theirs, config), *own):
        times.append(milliseconds(make(), prompt))
        free_memory()
    peer, bf16, narrow = times
    print(
        f"{line} {peer:.1f} ms; bf16 {bf16:.1f} ({peer / bf16:.2f}×); "
        f"{family.precision} {narrow:.1f} ({peer / narrow:.2f}×)",
        flush=True,
    )


def main() -> None:
    sections, words = (steps, first_token), sys.argv[1:]
    if not {*words} <= {*FAMILIES, *(section.__name__ for section in sections)}:
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    gp.set_pdl(True)
    for section in [each for each in sections if each.__name__ in words] or sections:
        for name in [word for word in words if word in FAMILIES] or FAMILIES:
            torch.manual_seed(0)
            section(name, FAMILIES[name])
            free_memory()


if __name__ == "__main__":
    main()
