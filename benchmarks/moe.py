"""Qwen3-30B-A3B's expert block: all of ours, beside DeepGEMM's two masked GEMMs alone.

Usage: moe.py [TOKENS ...]
Both read the same weights of the same chosen experts, with PDL on. Every layer has its own
weights, so that they come from memory. Without the package deep_gemm, only ours is timed.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch
from timing import graph_us, replay_us

import graphpdl as gp
from graphpdl.graph.wrap import prepare
from graphpdl.measure.ceiling import read_ceiling
from graphpdl.measure.traffic import Traffic
from graphpdl.pipeline import as_step
from graphpdl.runtime.launches import Chosen, noting_choices

LAYERS = 16
MASKED_ROWS = 128  # That DeepGEMM holds for each expert.


def deep_gemm_us(choices: Sequence[Chosen]) -> float:
    deep_gemm = import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    calls = []
    for choice in choices:
        experts, rows, columns = choice.stack.shape
        counts = choice.ids.flatten().bincount(minlength=experts).int()
        values = torch.randn(experts, MASKED_ROWS, columns, device="cuda").to(choice.stack.dtype)
        # In the layout that DeepGEMM reads without a copy.
        scales = torch.rand(experts, columns // 128, MASKED_ROWS, device="cuda").mT
        out = torch.empty(experts, MASKED_ROWS, rows, dtype=torch.bfloat16, device="cuda")
        expected = round(counts[counts > 0].float().mean().item())
        weight = (choice.stack.data, choice.stack.scales)
        calls.append(((values, scales), weight, out, counts, expected))

    def run() -> None:
        for call in calls:
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(*call)

    return graph_us(run)


def main() -> None:
    sizes = [int(word) for word in sys.argv[1:]] or [1, 16]
    pipe = gp.load("moe_block", dims={"tokens": sorted(set(sizes)), "layers": LAYERS})
    ceiling = read_ceiling(pipe.device)
    print(f"{torch.cuda.get_device_name()}, read ceiling {ceiling / 1e9:.0f} GB/s; µs a block")
    for tokens in sizes:
        step, args, kwargs = as_step(pipe, tokens=tokens)
        prepared = prepare(step, *args, **kwargs)
        with noting_choices() as choices:
            prepared.run()
        nbytes = Traffic.of(prepared.captured.launches, choices).weight_bytes / LAYERS
        with gp.pdl(False):
            plain = replay_us(prepared.captured.replay) / LAYERS
        with gp.pdl(True):
            ours = replay_us(prepared.captured.replay) / LAYERS
        line = (
            f"{tokens:4} tokens, {nbytes / 1e6:5.1f} MB: plain {plain:6.1f}, "
            f"programmatic {ours:6.1f} ({nbytes / ours * 1e6 / ceiling:.0%} of the ceiling)"
        )
        if find_spec("deep_gemm") and tokens <= MASKED_ROWS:
            theirs = deep_gemm_us(choices) / LAYERS
            line += f", DeepGEMM {theirs:6.1f}: {theirs / ours:.2f}×"
        print(line, flush=True)


if __name__ == "__main__":
    main()
