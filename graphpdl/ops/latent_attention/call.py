"""A checked call of `latent_attention`, and what all its kernels are told of it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.packed import Format
from graphpdl.formats.weight import Weight
from graphpdl.ops.attention.call import MOST_CONTEXT, VECTOR_BYTES, Constant, byte_strides
from graphpdl.ops.attention.call import Call as AttentionCall
from graphpdl.ops.attention.rope import Rope
from graphpdl.runtime.jit.program import Argument

ROW_THREADS = 128


@dataclass(frozen=True)
class Shape:
    """The constants that latent_attention/rows.cuh and attention/pages.cuh read."""

    heads: int
    rank: int
    rope: int
    nope: int
    value: int
    size: int
    """Of a token in the cache."""
    page: int
    format: Format
    normed: bool
    interleaved: bool
    rope_table: bool
    early: bool
    """Whether `kv_up` may be read before the wait."""
    wide_positions: bool
    wide_tables: bool


@dataclass(frozen=True, eq=False)
class Call:
    q: torch.Tensor
    kv: torch.Tensor
    kv_cache: torch.Tensor
    positions: torch.Tensor
    block_tables: torch.Tensor
    query_starts: torch.Tensor | None
    kv_up: Constant
    heads: int
    kv_norm: Constant | None
    eps: float
    formula: Rope
    rope_frequencies: Constant | None
    """If given, they stand in for `formula`'s."""
    rope_interleaved: bool
    rope_magnitude: float
    scale: float

    @property
    def rank(self) -> int:
        return self.kv_up.shape[1]

    @property
    def rope(self) -> int:
        """The columns of a query and of a key that RoPE turns."""
        return self.kv_cache.shape[2] - self.rank

    @property
    def nope(self) -> int:
        """Their other columns."""
        return self.q.shape[1] // self.heads - self.rope

    @property
    def value(self) -> int:
        return self.kv_up.shape[0] // self.heads - self.nope

    @property
    def context(self) -> int:
        """The positions that a table covers."""
        return self.block_tables.shape[1] * self.kv_cache.shape[1]

    @property
    def shape(self) -> dict[str, Any]:
        """The fields of a `Shape`."""
        return {
            "heads": self.heads,
            "rank": self.rank,
            "rope": self.rope,
            "nope": self.nope,
            "value": self.value,
            "size": self.kv_cache.shape[2],
            "page": self.kv_cache.shape[1],
            "format": Plain,
            "normed": self.kv_norm is not None,
            "interleaved": self.rope_interleaved,
            "rope_table": self.rope_frequencies is not None,
            "early": isinstance(self.kv_up, Weight),
            "wide_positions": self.positions.dtype == torch.int64,
            "wide_tables": self.block_tables.dtype == torch.int64,
        }

    @property
    def sizes(self) -> dict[str, Any]:
        """The same for a kernel that applies neither the norm nor RoPE, so that one serves all."""
        return self.shape | {"normed": False, "interleaved": False, "rope_table": False}

    @property
    def score_scale(self) -> float:
        """For scores in units of log 2."""
        return self.scale * math.log2(math.e)

    def page_arguments(self, cache: str = "kv_cache") -> dict[str, Argument]:
        """The members of `Pages` in attention/pages.cuh."""
        page_stride, token_stride, _ = byte_strides(self.kv_cache)
        return {
            cache: self.kv_cache,
            "page_count": len(self.kv_cache),
            "page_stride": page_stride // VECTOR_BYTES,
            "token_stride": token_stride // VECTOR_BYTES,
            "tables": self.block_tables,
            "table_stride": self.block_tables.stride(0),
            "table_length": self.block_tables.shape[1],
        }

    def row_arguments(self) -> dict[str, Argument]:
        """The rows, and what latent_attention/rows.cuh does to them."""
        return {
            "q": self.q,
            "q_stride": self.q.stride(0),
            "kv": self.kv,
            "kv_stride": self.kv.stride(0),
            "positions": self.positions,
            "position_stride": self.positions.stride(0),
            "gain": self.kv_norm,
            "eps": self.eps,
            "rope": self.formula.packed(),
            "rope_table": self.rope_frequencies,
            "magnitude": self.rope_magnitude,
        }


def as_attention(
    call: Call, qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, write_cache: bool
) -> AttentionCall:
    """A call of `attention` for the same rows and tables, whose heads are ready to be used."""
    return AttentionCall(
        qkv,
        keys,
        values,
        call.positions,
        call.block_tables,
        call.query_starts,
        window=MOST_CONTEXT,
        q_norm=None,
        k_norm=None,
        eps=0.0,
        rope=None,
        rope_frequencies=None,
        scale=call.scale,
        k_scale=None,
        v_scale=None,
        write_cache=write_cache,
    )
