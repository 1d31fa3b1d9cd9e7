"""`model.generate` by the wall clock, at Llama-3.2-1B's sizes with seeded bf16 weights, batch 1.

Usage: generate.py [graphpdl] [transformers] [transformers-tuned]
"""

import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig
from wrap import LLAMA_3_2_1B

import graphpdl as gp

PROMPT, NEW = 32, 224
MODES = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9}}
GRAPHS = {"triton.cudagraphs": True, "triton.enable_pdl": True}
PEERS = {
    "transformers": GRAPHS,
    "transformers-tuned": GRAPHS | {"coordinate_descent_tuning": True},
}
"""Inductor's options for the static cache. Tuning compiles for minutes."""


def measure(name: str) -> dict[str, float]:
    """Each mode's median µs for a token, with the prefill and all of `generate`'s set-up."""
    torch.manual_seed(0)
    torch.compiler.reset()
    config = LlamaConfig(**LLAMA_3_2_1B, eos_token_id=128001, pad_token_id=128004)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(128000, (1, PROMPT))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW}
    if name == "graphpdl":
        gp.accelerate(model, "bf16", compile=True)
    else:
        settings = CompileConfig(fullgraph=True, dynamic=False, mode=None, options=PEERS[name])
        options |= {"cache_implementation": "static", "compile_config": settings}

    def seconds(mode: str) -> tuple[float, int]:
        start = time.perf_counter()
        tokens = model.generate(ids, **options, **MODES[mode]).cpu().shape[1] - PROMPT
        return time.perf_counter() - start, tokens

    print(f"{name}: first call {seconds('greedy')[0]:.1f} s", flush=True)
    times = {}
    for mode in MODES:
        calls = [seconds(mode) for _ in range(4)][1:]
        times[mode] = statistics.median(total / tokens * 1e6 for total, tokens in calls)
        print(f"{name}, {mode}: {times[mode]:.0f} µs a token, over {calls[-1][1]}", flush=True)
    return times


if __name__ == "__main__":
    names = sys.argv[1:] or ["graphpdl", *PEERS]
    if unknown := set(names) - {"graphpdl", *PEERS}:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}\n{__doc__}")
    gp.set_pdl(True)
    found = {name: measure(name) for name in names}
    ours = found.pop("graphpdl", None)
    for mode in MODES if ours and found else ():
        best = min(times[mode] for times in found.values())
        print(f"{mode}: {best / ours[mode]:.2f}× the speed of the best peer")
