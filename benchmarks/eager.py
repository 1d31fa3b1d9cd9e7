"""What eager calls cost, against torch's own. Usage: eager.py [linear] [generate]"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from wrap import LLAMA_3_2_1B, cpu_us

import graphpdl as gp

HIDDEN = LLAMA_3_2_1B["hidden_size"]
NEW_TOKENS = 32


def medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """They take turns, after a round that compiles."""
    times = [[timer() for timer in timers.values()] for _ in range(1 + rounds)][1:]
    return dict(zip(timers, map(statistics.median, zip(*times, strict=True)), strict=True))


def against_the_first(times: Mapping[str, float], unit: str) -> str:
    first = next(iter(times.values()))
    return ", ".join(f"{name} {t:.1f} {unit} ({t / first:.2f}×)" for name, t in times.items())


def linear() -> None:
    """With many tokens, FP8 takes two launches."""
    matrix = torch.randn(HIDDEN, HIDDEN, dtype=torch.bfloat16, device="cuda")
    weights = {format: gp.Weight.quantize(matrix, format) for format in ("bf16", "fp8")}
    for tokens in (1, 64):
        x = torch.randn(1, tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        calls = {"F.linear": partial(F.linear, x, matrix)}
        calls |= {name: partial(gp.ops.linear, x, weight) for name, weight in weights.items()}
        times = medians({name: partial(cpu_us, call) for name, call in calls.items()}, rounds=15)
        print(f"CPU per call at {tokens} × {HIDDEN} × {HIDDEN}: {against_the_first(times, 'µs')}")


def generate() -> None:
    """transformers' greedy `generate` at Llama-3.2-1B's sizes, with seeded weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("cuda"):
        plain = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_2_1B), dtype=torch.bfloat16)
    models = {"plain": plain.eval()}
    for precision in ("bf16", "fp8"):
        models[f"accelerate {precision}"] = model = copy.deepcopy(plain)
        gp.accelerate(model, precision)
    ids = torch.tensor([[7]], device="cuda")  # A longer prompt would double the kernels to compile.
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}

    def token_ms(model: torch.nn.Module) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **options)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / NEW_TOKENS * 1e3

    times = medians({name: partial(token_ms, model) for name, model in models.items()}, rounds=3)
    print(f"Llama-3.2-1B generate, per token: {against_the_first(times, 'ms')}")


def main() -> None:
    sections = {section.__name__: section for section in (linear, generate)}
    chosen = sys.argv[1:] or list(sections)
    if not set(chosen) <= set(sections):
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in chosen:
        torch.manual_seed(0)
        with torch.no_grad():
            sections[name]()


if __name__ == "__main__":
    main()
