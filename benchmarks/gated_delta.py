"""`gated_delta` at Qwen3.5-9B's sizes, alone and between its projections.

Usage: gated_delta.py [decode] [layer] [prefill]
With no name, all run.
"""

from collections.abc import Callable

import torch
from decode import ceiling, chosen_sections
from timing import graph_us

import graphpdl as gp
from graphpdl.ops.declaration import noise

HIDDEN, KEY_HEADS, HEADS, SIZE, WIDTH = 4096, 16, 32, 128, 4
CHANNELS, COLUMNS = (2 * KEY_HEADS + HEADS) * SIZE, 2 * (KEY_HEADS + HEADS) * SIZE
_COLD_BYTES = 400 << 20  # Calls take turns among this much memory, to keep it out of L2.
_STATE_BYTES = 4 * HEADS * SIZE * SIZE

BATCHES = [1, 4, 16, 64, 256]
PREFILLS = [(1, 128), (1, 512), (1, 2048), (1, 8192), (16, 512)]
"""The sequences, and the rows of each."""


def bound(sequences: int, rows: int = 1, **options: float) -> Callable[..., torch.Tensor]:
    """The op with one layer's weights and states, as a function of qkvz and the layer's input."""
    states = noise(sequences, WIDTH, CHANNELS), torch.randn(sequences, HEADS, SIZE, SIZE)
    positions, slots = torch.arange(rows).repeat(sequences) + 128, torch.arange(sequences)
    starts = torch.arange(sequences + 1) * rows if rows > 1 else None
    constants = {
        "conv": noise(CHANNELS, WIDTH) / 2,
        "a_log": torch.randn(HEADS) - 2,
        "dt_bias": torch.randn(HEADS),
        "norm": noise(SIZE),
        "ab_weight": noise(2 * HEADS, HIDDEN) / HIDDEN**0.5,
        "ab_norm": noise(HIDDEN),
    }
    weights = {name: gp.Weight(each) for name, each in constants.items()} | options
    return lambda qkvz, x: gp.ops.gated_delta(qkvz, x, *states, positions, slots, starts, **weights)


def op_us(sequences: int, rows: int = 1) -> float:
    count = 1 if rows > 1 else max(2, min(_COLD_BYTES // (sequences * _STATE_BYTES), 96))
    layers = [bound(sequences, rows) for _ in range(count)]
    inputs = noise(sequences * rows, COLUMNS), noise(sequences * rows, HIDDEN)
    return graph_us(lambda: [layer(*inputs) for layer in layers]) / count


def layer_us(batch: int, with_op: bool = True, count: int = 12, **options: float) -> float:
    """Between two FP8 projections. Without the op, the second takes the gate's columns."""
    shapes = (COLUMNS, HIDDEN), (HIDDEN, HEADS * SIZE)
    layers = [
        (bound(batch, **options), *(gp.Weight.quantize(noise(*shape) / 64) for shape in shapes))
        for _ in range(count)
    ]
    first, gain = noise(batch, HIDDEN), gp.Weight(noise(HIDDEN))

    def step() -> None:
        x = first
        for op, qkvz, out in layers:
            h = gp.ops.linear(x, qkvz, norm=gain)
            x = gp.ops.linear(op(h, x) if with_op else h[:, CHANNELS:], out, residual=x)

    return graph_us(step) / count


def decode() -> None:
    """The share counts each state twice, since it is read and written."""
    for batch in BATCHES:
        us = op_us(batch)
        share = 2 * batch * _STATE_BYTES / us * 1e6 / ceiling()
        print(f"batch {batch}: {us:.1f} µs, {share:.0%} of the read ceiling", flush=True)


def layer() -> None:
    for batch in BATCHES[:3]:
        both, without = layer_us(batch), layer_us(batch, with_op=False)
        print(f"batch {batch}: {both:.1f} µs, and {without:.1f} µs without the op", flush=True)


def prefill() -> None:
    for sequences, rows in PREFILLS:
        print(f"{sequences} × {rows:,} rows: {op_us(sequences, rows):,.0f} µs", flush=True)


def main() -> None:
    for section in chosen_sections(__doc__, decode, layer, prefill):
        with torch.device("cuda"):
            section()


if __name__ == "__main__":
    main()
