"""What a torch model's own decode step asks of the ops: a static cache, and layernorm.

Attention over a static cache takes its angles, slots and mask as tensors, and is timed beside the
plain call over pages of 64. Its mask either follows the positions, or alone hides half the cache.
"""

import torch
from timing import graph_us

import graphpdl as gp
from graphpdl.ops.declaration import noise

PAGE = 64
_COLD_BYTES = 200 << 20  # Calls take turns among this much cache, to keep it out of L2.
_CHAIN = 64

CASES = [(1, 1001, 32, 8, 64), (1, 1001, 25, 25, 64), (1, 4001, 8, 4, 256), (16, 2001, 32, 8, 128)]
"""The rows, the cache's length, the heads, the kv heads and the head size."""


def attention(rows: int, length: int, heads: int, kv_heads: int, size: int) -> str:
    blocks = length // PAGE + 1
    layers = max(4, _COLD_BYTES // (4 * rows * length * kv_heads * size))
    qkv, last = noise(rows, (heads + 2 * kv_heads) * size), torch.full([rows], length - 1)

    def timed(caches: torch.Tensor, tables: torch.Tensor, **options: torch.Tensor) -> float:
        us = graph_us(lambda: [gp.ops.attention(qkv, *c, last, tables, **options) for c in caches])
        return us / layers

    pages = noise(layers, 2, rows * blocks, PAGE, kv_heads, size)
    paged = timed(pages, torch.randperm(rows * blocks).view(rows, blocks))
    static = noise(layers, 2, rows, kv_heads, length, size).transpose(3, 4)
    tables, keys = torch.arange(rows)[:, None], torch.arange(length).expand(rows, -1)
    given = {"rope_cos": noise(rows, size // 2), "rope_sin": noise(rows, size // 2)}
    full = timed(static, tables, **given, write_positions=last, mask=keys < length)
    half = timed(static, tables, **given, write_positions=last // 2, mask=keys <= length // 2)
    return f"pages {paged:.2f} µs; static {full:.2f}; half hidden {half:.2f}"


def norms(columns: int) -> str:
    x, gain, bias = noise(1, columns), gp.Weight(noise(columns)), gp.Weight(noise(columns))
    layer = graph_us(lambda: [gp.ops.layernorm(x, gain, bias, out=x) for _ in range(_CHAIN)])
    rms = graph_us(lambda: [gp.ops.rmsnorm(x, gain, out=x) for _ in range(_CHAIN)])
    return f"layernorm {layer / _CHAIN:.2f} µs; rmsnorm {rms / _CHAIN:.2f}"


def main() -> None:
    torch.set_default_device("cuda")
    gp.set_pdl(True)
    for case in CASES:
        print("{} × {:,}, {}/{} × {}:".format(*case), attention(*case), flush=True)
    for columns in (768, 1600, 4096, 8192):
        print(f"{columns} columns: {norms(columns)}", flush=True)


if __name__ == "__main__":
    main()
