"""Times `attention` with the heads and options of several families, in decode and in prefill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from prefill_attention import noise
from timing import graph_us

import graphpdl as gp

_PAGE = 64
_SHORT_LAYERS = 24  # A short call is timed in a chain, as it runs in a step.


class Family(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    options: dict[str, Any]


def families() -> dict[str, Family]:
    def norms(size: int) -> dict[str, Any]:
        return {"q_norm": gp.Weight(noise(size)), "k_norm": gp.Weight(noise(size))}

    return {
        "gpt-oss": Family(64, 8, 64, {"sinks": gp.Weight(noise(64))}),
        "Gemma 3": Family(16, 8, 256, norms(256)),
        "Qwen3.5": Family(16, 4, 256, norms(256) | {"gated": True, "rope_columns": 64}),
        "Gemma 4": Family(16, 2, 512, norms(512) | {"v_norm": True, "k_equals_v": True}),
    }


def ours(family: Family, sequences: int, context: int, prefills: bool) -> Callable[[], float]:
    """Sets up and warms the calls, and returns what times one of them."""
    heads, kv_heads, size, options = family
    pages, layers = sequences * context // _PAGE, _SHORT_LAYERS if context < 1024 else 1
    caches = noise(layers, 2, pages, _PAGE, kv_heads, size)
    tables = torch.arange(pages, device="cuda").view(sequences, -1)
    positions = (torch.arange(context) if prefills else torch.full([sequences], context - 1)).cuda()
    starts = torch.tensor([0, context], device="cuda") if prefills else None
    width = heads * (1 + ("gated" in options)) + kv_heads * (2 - ("k_equals_v" in options))
    qkv = noise(len(positions), width * size)

    def attend() -> None:
        for k_cache, v_cache in caches:
            gp.ops.attention(qkv, k_cache, v_cache, positions, tables, starts, **options)

    def time_us() -> float:
        with gp.pdl(True):
            return graph_us(attend) / layers

    attend()
    return time_us


def main() -> None:
    for name, family in families().items():
        short, long = ours(family, 1, 128, False)(), ours(family, 16, 4096, False)()
        prompt = ours(family, 1, 8192, True)()
        read, flops = 16 * 4096 * family.kv_heads * 4, 2 * 8192**2 * family.heads
        print(
            f"{name}: 1 × 128 {short:.2f} µs; "
            f"16 × 4,096 {long:.1f} µs, {read * family.size / long / 1e3:.0f} GB/s; "
            f"a prompt of 8,192 {prompt:.0f} µs, {flops * family.size / prompt / 1e6:.0f} TFLOP/s"
        )


if __name__ == "__main__":
    main()
