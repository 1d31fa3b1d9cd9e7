"""Decode attention beside FlashInfer's and cuDNN's. Usage: decode_attention.py [peers]

Ours is the whole op, with RoPE and the cache write, which neither peer does. FlashInfer (the wheel
flashinfer-python) reads the same shuffled pages, with PDL on and its plan made beforehand. cuDNN's
cache is contiguous.
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from timing import graph_us
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphpdl as gp
from graphpdl.measure.ceiling import read_ceiling
from graphpdl.ops.declaration import noise

SIZE, PAGE = 128, 64
_COLD_BYTES = 400 << 20  # Calls take turns among this much cache, to keep it out of L2.
_FEWEST_LAYERS = 4

CASES = [
    ([4096], 32, 8),
    ([32768], 32, 8),
    ([32768], 32, 4),
    ([32768], 8, 1),
    ([4096] * 8, 32, 8),
    ([4096] * 12, 32, 8),
    ([1024] * 64, 32, 8),
    ([1024] * 256, 32, 8),
    ([4096] * 64, 32, 4),
    ([32768] + [256] * 63, 32, 8),
]
"""The sequences' lengths, the heads and the kv heads."""


class Layers:
    """One batch's caches in several layers. Each method times one layer's attention."""

    def __init__(self, lengths: list[int], heads: int, kv_heads: int) -> None:
        self.lengths, self.heads, self.kv_heads = lengths, heads, kv_heads
        self.counts = [length // PAGE for length in lengths]
        self.nbytes = sum(lengths) * kv_heads * SIZE * 4
        layers = max(_FEWEST_LAYERS, _COLD_BYTES // self.nbytes)
        self.caches = noise(layers, 2, sum(self.counts), PAGE, kv_heads, SIZE)
        self.pages = torch.randperm(sum(self.counts), dtype=torch.int32)

    def ours(self, dtype: torch.dtype = torch.bfloat16) -> float:
        tables = torch.nn.utils.rnn.pad_sequence(list(self.pages.split(self.counts)), True)
        positions, caches = torch.tensor(self.lengths) - 1, self.caches.to(dtype)
        qkv = noise(len(positions), (self.heads + 2 * self.kv_heads) * SIZE)
        with gp.pdl(True):
            us = graph_us(lambda: [gp.ops.attention(qkv, *kv, positions, tables) for kv in caches])
        return us / len(caches)

    def flashinfer(self) -> float:
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        workspace = torch.zeros(256 << 20, dtype=torch.uint8)
        peer = BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        q = noise(len(self.lengths), self.heads, SIZE)
        starts = torch.tensor([0, *itertools.accumulate(self.counts)], dtype=torch.int32)
        last_pages = torch.full([len(q)], PAGE, dtype=torch.int32)
        shape = self.heads, self.kv_heads, SIZE, PAGE
        with torch.device("cpu"):
            peer.plan(starts, self.pages, last_pages, *shape, q_data_type=q.dtype)
        us = graph_us(lambda: [peer.run(q, tuple(kv), enable_pdl=True) for kv in self.caches])
        return us / len(self.caches)

    def cudnn(self) -> float:
        """For sequences of one length."""
        rows, length = len(self.lengths), self.lengths[0]
        q = noise(rows, self.heads, 1, SIZE)
        caches = self.caches.view(-1, 2, rows, self.kv_heads, length, SIZE)
        attend = F.scaled_dot_product_attention
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return graph_us(lambda: [attend(q, *kv, enable_gqa=True) for kv in caches]) / len(
                caches
            )


def main() -> None:
    ceiling = read_ceiling(torch.device("cuda", 0))
    torch.set_default_device("cuda")
    print(f"ceiling {ceiling / 1e9:,.0f} GB/s")
    for lengths, heads, kv_heads in CASES:
        layers = Layers(lengths, heads, kv_heads)
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        name = " + ".join(f"{count} × {length:,}" for count, length in runs)
        us, fp8_us = layers.ours(), layers.ours(torch.float8_e4m3fn)
        share = layers.nbytes / us * 1e6 / ceiling
        line = f"{name}, {heads}/{kv_heads}: {us:.1f} µs, {share:.0%}; FP8 cache {fp8_us:.1f}"
        if len(runs) == 1:
            line += f"; cuDNN {(peer := layers.cudnn()):.1f}, {peer / us:.2f}×"
        if "peers" in sys.argv:
            line += f"; FlashInfer {(peer := layers.flashinfer()):.1f}, {peer / us:.2f}×"
        print(line, flush=True)


if __name__ == "__main__":
    main()
