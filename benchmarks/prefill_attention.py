"""Times `attention` with `query_starts`: prompts beside cuDNN, and batches that memory bounds.

Ours is the whole op, with RoPE and the write to a paged cache. cuDNN does neither.
"""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import graph_us
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphpdl as gp
from graphpdl.runtime.arithmetic import ceil_div

HEADS, KV_HEADS = 32, 8
_COLD_BYTES = 200 << 20  # Calls take turns among this much cache, to keep it out of L2.
_MOST_LAYERS = 8

Spans = list[tuple[int, int]]
"""Each sequence's cached and new tokens."""

BATCHES: dict[str, Spans] = {
    "8 × 8,192, 5 rows each": [(8187, 5)] * 8,
    "64 rows after 8,192": [(8192, 64)],
    "4,096 rows after 28,672": [(28672, 4096)],
    "a decode at 32,768 and 8 prompts of 64": [(32767, 1)] + [(0, 64)] * 8,
}


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ours(
    spans: Spans,
    size: int = 128,
    page: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    ragged: bool = True,
) -> Callable[[], float]:
    """Sets up and warms a few layers' calls, and returns what times one of them."""
    counts = [ceil_div(cached + new, page) for cached, new in spans]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    tables = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).cuda()
    positions = torch.cat([torch.arange(cached, cached + new) for cached, new in spans]).cuda()
    starts = torch.tensor([0, *itertools.accumulate(new for _, new in spans)], device="cuda")
    shape = (2, sum(counts), page, KV_HEADS, size)
    layers = min(ceil_div(_COLD_BYTES, math.prod(shape) * dtype.itemsize), _MOST_LAYERS)
    caches = noise(layers, *shape).to(dtype)
    qkv = noise(len(positions), (HEADS + 2 * KV_HEADS) * size)

    def attend() -> None:
        for cache in caches:
            gp.ops.attention(qkv, *cache, positions, tables, starts if ragged else None)

    def time_us() -> float:
        with gp.pdl(True):
            return graph_us(attend) / layers

    attend()
    return time_us


def cudnn_us(length: int, size: int = 128) -> float:
    q, k, v = (noise(1, length, n, size).transpose(1, 2) for n in (HEADS, KV_HEADS, KV_HEADS))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return graph_us(
            lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        )


def teraflops(spans: Spans, us: float, size: int = 128) -> float:
    pairs = sum(new * (cached + (new + 1) / 2) for cached, new in spans)
    return 4 * pairs * HEADS * size / us / 1e6


def main() -> None:
    for length in (512, 2048, 8192, 32768):
        us, peer = ours([(0, length)])(), cudnn_us(length)
        print(
            f"a prompt of {length:,}: {us:.1f} µs, {teraflops([(0, length)], us):.0f} TFLOP/s; "
            f"cuDNN {peer:.1f} µs; {peer / us:.2f}×"
        )
    for name, spans in BATCHES.items():
        us, fp8_us = (ours(spans, dtype=dtype)() for dtype in (torch.bfloat16, torch.float8_e4m3fn))
        print(f"{name}: {us:.1f} µs, {teraflops(spans, us):.0f} TFLOP/s; FP8 cache {fp8_us:.1f} µs")
    us = ours([(8191, 1)] * 8, ragged=False)()
    print(f"8 × 8,192, 1 row each, without query_starts: {us:.1f} µs")


if __name__ == "__main__":
    main()
