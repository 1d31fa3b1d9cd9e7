"""A layer's four products, with q, k, v and gate, up concatenated, joined in place, or apart.

Usage: joined.py [TOKENS ...]
A replay runs enough layers to overflow L2, with PDL on.
"""

import sys
from collections.abc import Callable, Sequence

import torch
from timing import graph_us

import graphpdl as gp
from graphpdl.ops.linear.joined import joined_linear

LAYERS = 24
MODELS = {  # The hidden size, the rows of q, k and v, and those of the gate.
    "Llama-3.2-1B": (2048, (2048, 512, 512), 8192),
    "Qwen3-0.6B": (1024, (2048, 1024, 1024), 3072),
}
FORMATS = {"bf16": gp.Weight, "fp8": gp.Weight.quantize}


def layer_us(tokens: int, model: str, make: Callable[[torch.Tensor], gp.Weight], way: str) -> float:
    hidden, qkv, inner = MODELS[model]

    def matrices(heights: Sequence[int], columns: int) -> list[gp.Weight]:
        heights = [sum(heights)] if way == "concatenated" else heights
        return [make(torch.randn(rows, columns).bfloat16() / columns) for rows in heights]

    shapes = (qkv, hidden), ([hidden], qkv[0]), ([inner, inner], hidden), ([hidden], inner)
    layers = [[matrices(*shape) for shape in shapes] for _ in range(LAYERS)]
    gain, first = gp.Weight(torch.ones(hidden).bfloat16()), torch.randn(tokens, hidden).bfloat16()

    def step() -> None:
        x = first
        with gp.pdl(True):
            for projections, (output,), gate_up, (down,) in layers:
                if way == "apart":
                    q, *_ = [gp.ops.linear(x, each, norm=gain) for each in projections]
                else:
                    q = joined_linear(x, projections, norm=gain)[:, : qkv[0]]
                x = gp.ops.linear(q, output, residual=x)
                if way == "apart":
                    gate = gp.ops.linear(x, gate_up[0], norm=gain, activation="silu")
                    h = gate * gp.ops.linear(x, gate_up[1], norm=gain)
                else:
                    h = joined_linear(x, gate_up, norm=gain, activation="swiglu")
                x = gp.ops.linear(h, down, residual=x)

    return graph_us(step) / LAYERS


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    ways = "concatenated", "joined", "apart"
    print(f"{torch.cuda.get_device_name()}; µs a layer")
    print(" " * 30 + "".join(f"{way:>14}" for way in ways))
    for tokens in [int(word) for word in sys.argv[1:]] or [1, 16]:
        for model in MODELS:
            for name, make in FORMATS.items():
                times = "".join(f"{layer_us(tokens, model, make, way):14.1f}" for way in ways)
                print(f"{f'{model}, {name}, {tokens} rows':30}{times}", flush=True)


if __name__ == "__main__":
    main()
