"""A checked call of `attention`, and what all its kernels are told of it."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import Fp8
from graphpdl.formats.packed import Format
from graphpdl.formats.weight import Weight
from graphpdl.ops.attention.rope import Rope
from graphpdl.ops.layout import as_dense
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.jit.program import Argument
from graphpdl.runtime.read_only import data_of

CACHE_FORMATS: dict[torch.dtype, Format] = {torch.bfloat16: Plain, torch.float8_e4m3fn: Fp8}
VECTOR_BYTES = 16
CHUNK_KEYS = 16
WARP_COLUMNS = 256
"""The most of a head that a warp has registers for. A wider one is shared by a pair of warps."""
MOST_CONTEXT = 1 << 30
"""It leaves the kernels room to count past a position in 32 bits."""

Constant = Weight | torch.Tensor


@dataclass(frozen=True)
class Columns:
    """What a row of `qkv` holds."""

    write_cache: bool
    k_equals_v: bool
    gated: bool

    @property
    def per_head(self) -> int:
        """Counted in heads, as `per_kv_head` is."""
        return 1 + self.gated

    @property
    def per_kv_head(self) -> int:
        return (2 - self.k_equals_v) * self.write_cache

    def heads(self, qkv: torch.Tensor, k_cache: torch.Tensor) -> int:
        _, _, kv_heads, size = k_cache.shape
        return (qkv.shape[1] // size - self.per_kv_head * kv_heads) // self.per_head


@dataclass(frozen=True)
class Shape:
    """The constants that attention/pages.cuh and attention/heads.cuh read."""

    size: int
    kv_heads: int
    group: int
    page: int
    """0 for a static cache, whose length is then no constant."""
    format: Format
    q_norm: bool
    k_norm: bool
    rotates: bool
    rope_table: bool
    wide_positions: bool
    wide_tables: bool
    offsets_gains: bool
    interleaved: bool
    given_pairs: int
    """The width of `rope_cos`, or 0."""
    wide_angles: bool
    given_writes: bool
    wide_writes: bool
    masked: bool
    turned_pairs: int
    """Those of a head that RoPE turns, with given angles or computed ones."""
    magnifies: bool
    capped: bool
    has_sinks: bool
    wide_sinks: bool
    v_norm: bool
    k_equals_v: bool
    gated: bool

    @property
    def parts(self) -> int:
        """Of a head, as in attention/parts.cuh."""
        return ceil_div(self.size, WARP_COLUMNS)


@dataclass(frozen=True, eq=False)
class Call:
    qkv: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    positions: torch.Tensor
    block_tables: torch.Tensor
    query_starts: torch.Tensor | None
    window: int
    """MOST_CONTEXT if there is none."""
    q_norm: Constant | None
    k_norm: Constant | None
    eps: float
    rope: Rope | None
    rope_frequencies: Constant | None
    """If given, they stand in for `rope`'s own."""
    scale: float
    k_scale: Constant | None
    v_scale: Constant | None
    write_cache: bool
    norm_offset: float = 0.0
    rope_cos: torch.Tensor | None = None
    """If given, it and `rope_sin` stand in for `rope`'s angles."""
    rope_sin: torch.Tensor | None = None
    rope_interleaved: bool = False
    write_positions: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    rope_columns: int | None = None
    rope_magnitude: float = 1.0
    soft_cap: float | None = None
    sinks: Constant | None = None
    v_norm: bool = False
    k_equals_v: bool = False
    gated: bool = False

    @property
    def columns(self) -> Columns:
        return Columns(self.write_cache, self.k_equals_v, self.gated)

    @property
    def heads(self) -> int:
        return self.columns.heads(self.qkv, self.k_cache)

    @property
    def turned_pairs(self) -> int:
        if self.rope_cos is not None:
            return self.rope_cos.shape[1]
        return (self.rope_columns or self.k_cache.shape[3]) // 2

    @property
    def context(self) -> int:
        """The positions that a table covers."""
        return self.block_tables.shape[1] * self.k_cache.shape[1]

    @property
    def by_row(self) -> dict[str, torch.Tensor]:
        """The optional tensors that are given, and have a row for each of `qkv`."""
        names = "rope_cos", "rope_sin", "write_positions", "mask"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def is_static(self) -> bool:
        """Whether each row has one page, for which one kernel serves every length.

        A plain call over whole chunks of keys keeps to the kernel that its page size has anyway.
        """
        one_page = self.query_starts is None and self.block_tables.shape[1] == 1
        return one_page and bool(self.context % CHUNK_KEYS or self.by_row)

    @property
    def shape(self) -> dict[str, Any]:
        """The fields of a `Shape`."""
        _, page, kv_heads, size = self.k_cache.shape
        cos, writes = self.rope_cos, self.write_positions
        return {
            "size": size,
            "kv_heads": kv_heads,
            "group": self.heads // kv_heads,
            "page": 0 if self.is_static else page,
            "format": CACHE_FORMATS[self.k_cache.dtype],
            "q_norm": self.q_norm is not None,
            "k_norm": self.k_norm is not None,
            "rotates": self.rope is not None,
            "rope_table": self.rope_frequencies is not None,
            "wide_positions": self.positions.dtype == torch.int64,
            "wide_tables": self.block_tables.dtype == torch.int64,
            "offsets_gains": self.norm_offset != 0,
            "interleaved": self.rope_interleaved,
            "given_pairs": 0 if cos is None else cos.shape[1],
            "wide_angles": cos is not None and cos.dtype == torch.float32,
            "given_writes": writes is not None,
            "wide_writes": writes is not None and writes.dtype == torch.int64,
            "masked": self.mask is not None,
            "turned_pairs": self.turned_pairs,
            "magnifies": self.rope_magnitude != 1,
            "capped": self.soft_cap is not None,
            "has_sinks": self.sinks is not None,
            "wide_sinks": self.sinks is not None and self.sinks.dtype == torch.float32,
            "v_norm": self.v_norm,
            "k_equals_v": self.k_equals_v,
            "gated": self.gated,
        }

    def softmax_arguments(self) -> dict[str, Argument]:
        """Scores are in units of log 2. With a soft cap, the scale leads into its tanh."""
        cap, unit = self.soft_cap, math.log2(math.e)
        return {
            "window": self.window,
            "scale": self.scale * unit if cap is None else self.scale / cap,
            "soft_cap": None if cap is None else cap * unit,
            "sinks": _dense(self.sinks),
        }

    def page_arguments(self) -> dict[str, Argument]:
        """The members of `Pages` in attention/pages.cuh."""
        strides = (step // VECTOR_BYTES for step in byte_strides(self.k_cache))
        arguments: dict[str, Argument] = {
            "k_cache": self.k_cache,
            "v_cache": self.v_cache,
            "page_count": len(self.k_cache),
            **dict(zip(("page_stride", "token_stride", "head_stride"), strides, strict=True)),
            "tables": self.block_tables,
            "table_stride": self.block_tables.stride(0),
            "table_length": self.context if self.is_static else self.block_tables.shape[1],
        }
        for name, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            arguments[name] = _dense(scale)
            arguments[f"{name}_stride"] = int(scale is not None and data_of(scale).numel() > 1)
        return arguments

    def head_arguments(self) -> dict[str, Argument]:
        """The rows, and the members of `HeadRecipe` in attention/heads.cuh."""
        cos, sin = self.rope_cos, self.rope_sin
        return {
            "qkv": self.qkv,
            "qkv_stride": self.qkv.stride(0),
            "positions": self.positions,
            "position_stride": self.positions.stride(0),
            "q_gain": _dense(self.q_norm),
            "k_gain": _dense(self.k_norm),
            "eps": self.eps,
            "rope": None if self.rope is None else self.rope.packed(),
            "rope_table": _dense(self.rope_frequencies),
            "norm_offset": self.norm_offset,
            "rope_magnitude": self.rope_magnitude,
            "rope_cos": cos,
            "rope_sin": sin,
            "angle_strides": None
            if cos is None or sin is None
            else struct.pack("4q", *cos.stride(), *sin.stride()),
        }


def byte_strides(cache: torch.Tensor) -> list[int]:
    """From one page, token and kv head to the next; 0 where there is no next."""
    axes = zip(cache.shape[:3], cache.stride(), strict=False)
    return [step * cache.itemsize * (count > 1) for count, step in axes]


def _dense(value: Constant | None) -> Constant | None:
    return None if value is None else as_dense(value)
