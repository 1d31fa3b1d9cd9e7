"""The constants of `portable_linear`. linear/portable/shape.cuh explains the words."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphpdl.formats.fp8 import BLOCK
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.packed import Format, Packed
from graphpdl.ops.epilogue import Activation
from graphpdl.runtime.arithmetic import ceil_div

WARPS, TILE_PAIRS = 8, 8
BALLASTED_WARPS = {72: 16, 96: 12}
"""By the registers of a thread, the warps with which an SM cannot take two CTAs at once."""

_EXCEPTION_WARPS, _EXCEPTION_ITEMS = 4, 1024


class _Type(NamedTuple):
    kernel_type: str
    size: int


_SCALES = {
    torch.bfloat16: _Type("bf16", 2),
    torch.float16: _Type("f16", 2),
    torch.float32: _Type("f32", 4),
    torch.uint8: _Type("e8m0", 1),
}


@dataclass(frozen=True)
class Coding:
    """How a matrix is stored."""

    format: Format
    columns: int
    scale: _Type
    group: int
    zeros: bool

    @staticmethod
    def of(packed: Packed) -> "Coding":
        group, zeros = (
            (packed.group, packed.zeros) if isinstance(packed, Nibbles) else (BLOCK, None)
        )
        scale = _SCALES[torch.float32 if packed.scales is None else packed.scales.dtype]
        return Coding(type(packed), packed.shape[-1], scale, group, zeros is not None)


@dataclass(frozen=True)
class Problem(Coding):
    rows: int
    scale_rows: int
    """The rows that one scale covers; 0 without scales."""
    scale_columns: int
    expert_scales: int
    """From one expert's scales to the next's."""
    scales_aligned: bool
    experts: int
    """0 for a matrix."""
    gathers: bool
    activation: Activation
    norm: bool
    bias: bool
    residual: bool

    @property
    def all_tiles(self) -> int:
        return ceil_div(self.rows, 2 * TILE_PAIRS)

    @property
    def quantises(self) -> bool:
        return self.format.operand().bits == 8

    @property
    def scales_sums(self) -> bool:
        return self.format.bits <= 8


@dataclass(frozen=True)
class Config(Problem):
    tokens: int
    blocks: bool
    """Whether there may be more tokens than a CTA takes."""
    rereads: bool
    """Whether several CTAs read the same weights."""
    pairs: int
    warp_tiles: int
    row_warps: int
    depth_warps: int
    step: int
    passes: int
    splits: int
    table_step: int
    """The rows that share a row of the table of scales."""
    sums_in_ring: bool
    registers: int = 0
    ballast: bool = False
    stages: int = 0
    early_in_flight: int = 0
    shared_bytes: int = 0

    @property
    def working_warps(self) -> int:
        return WARPS + _EXCEPTION_WARPS * (self.format is Lossless)

    @property
    def threads(self) -> int:
        return 32 * (BALLASTED_WARPS[self.registers] if self.ballast else self.working_warps)

    @property
    def row_ctas(self) -> int:
        return ceil_div(self.rows, 2 * self.pairs)

    @property
    def pass_pairs(self) -> int:
        return TILE_PAIRS * self.row_warps * self.warp_tiles

    @property
    def stage_columns(self) -> int:
        return self.depth_warps * self.step

    @property
    def pass_stages(self) -> int:
        return ceil_div(self.columns, self.splits * self.stage_columns)

    @property
    def all_stages(self) -> int:
        return self.passes * self.pass_stages

    @property
    def weight_bytes(self) -> int:
        """Of a stage, on average."""
        return 2 * self.pairs * self.format.row_bytes(self.stage_columns) // self.passes

    @property
    def operand_bytes(self) -> int:
        return 2 * self.tokens * self.stage_columns

    @property
    def stage_bytes(self) -> int:
        scales = 128 * ceil_div(self.tokens * self.stage_columns, 128 * 32) * self.quantises
        weights = 2 * self.pass_pairs * self.format.row_bytes(self.stage_columns)
        return weights + self.operand_bytes + scales

    @property
    def sums_bytes(self) -> int:
        return 8 * self.depth_warps * self.tokens * (self.passes * self.pass_pairs + 2)

    @property
    def other_bytes(self) -> int:
        """What `PortableMemory` holds beside its ring, with room for its padding."""
        columns = self.pass_stages * self.stage_columns
        groups = columns // self.group if self.scale_columns > 1 else 1
        sizes = [self.scale.size] * (self.scale_rows > 0) + [1] * self.zeros
        words = sum((ceil_div((groups - 1) * size, 4) + 1) | 1 for size in sizes)
        tables = 4 * words * (2 * self.passes * self.pass_pairs // self.table_step)
        exceptions = 8 * (self.tokens + 1) * self.pairs + 4 * _EXCEPTION_ITEMS
        return (
            tables
            + 2 * columns * self.norm
            + exceptions * (self.format is Lossless)
            + self.sums_bytes * (not self.sums_in_ring)
            + 4 * self.tokens * ceil_div(self.stage_columns, 256)
            + 80
        )

    def bytes_for(self, stages: int) -> int:
        ring = max(stages * self.stage_bytes, self.sums_bytes * self.sums_in_ring)
        return ring + self.other_bytes
