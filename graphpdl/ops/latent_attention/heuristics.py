"""How `latent_attention` is launched: pure functions of the shapes, never of the positions.

latent_attention/absorbed/shape.cuh explains the words.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from graphpdl.ops.attention.call import CHUNK_KEYS, MOST_CONTEXT
from graphpdl.ops.latent_attention.call import Shape
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import Gpu

SLICE_COLUMNS = 64
_LEAST_SHARE, SPLIT_COST = 2, 2
"""In chunks. Partials are merged anyway, so even one step is worth a worker."""
BRIEF_ROWS = 16
"""Beside prompts, a sequence with no more rows is not worth expanding its keys for."""

_MOST_ROWS = 512  # Of one launch, whose schedule has to fit in shared memory.
_MOST_WORKERS = 144
_STAGE_BYTES, _SCORE_BYTES, _SHARE_BYTES = 4096, 2048, 1152
_SCHEDULE_BYTES = 4 * (2 * _MOST_ROWS + _MOST_WORKERS) + 32
_FEW_REGISTERS, _MOST_REGISTERS = 112, 168
"""Of nine warps. The first leave room on the SM for a CTA of `latent_project`."""
_WIDE_TILES, _WIDE_SHARE_BYTES, _WIDE_QUERY_BYTES = 4, 4624, 16384
_WIDE_ROWS, _WIDE_KEYS = 4, 8192
"""With fewer rows and keys, `latent_attend_wide` does not repay its slower start."""
_WIDE_SIZES = 512, 64
"""The only latent and RoPE key that `latent_attend_wide` takes."""
_ENOUGH_SMS = 0.9
"""The share of the SMs that reaches the full bandwidth."""
_FEW_ROWS, _DRAFT_ROWS = 128, 8
"""A call of no more rows in all, or for each sequence, skips the expanded form's launches."""
_LEAST_EXPANDED_BYTES = 256 << 20
"""That a pass may take however few the rows. Each pass costs four launches."""
_ROWS_FOR_A_PASS = 4
"""With no more, a new prompt is absorbed in less time than the passes take to launch."""


@dataclass(frozen=True)
class AttendConfig(Shape):
    ragged: bool
    one_row: bool
    head_tiles: int
    stages: int
    streams: bool = False
    warps: int = 0
    registers: int = 0
    shared_bytes: int = 0
    most_rows: int = _MOST_ROWS

    @property
    def is_wide(self) -> bool:
        """Whether it is for Hopper's `latent_attend_wide`."""
        return self.head_tiles == _WIDE_TILES

    @property
    def teams(self) -> int:
        return ceil_div(self.heads, 16 * self.head_tiles)


@dataclass(frozen=True)
class ProjectConfig(Shape):
    ragged: bool
    one_row: bool
    turn_rows: int
    value_tiles: int
    registers: int
    shared_bytes: int

    @property
    def head_ctas(self) -> int:
        return self.value // (16 * self.value_tiles)


def rows_of_a_launch(context: int) -> int:
    """The kernel sums the rows' chunks in 32 bits."""
    return min(_MOST_ROWS, MOST_CONTEXT // ceil_div(context, CHUNK_KEYS))


def attend_config(
    shape: dict[str, Any], ragged: bool, rows: int, context: int, gpu: Gpu
) -> AttendConfig:
    """The most heads to a CTA that fit the card, since each team reads every key."""
    is_large = rows >= _WIDE_ROWS or rows * context > _WIDE_KEYS
    suits_wide = shape["heads"] > 32 and (shape["rank"], shape["rope"]) == _WIDE_SIZES
    if gpu.is_hopper and suits_wide and is_large:
        return _wide_config(shape, ragged)
    # On Hopper a ring of two is as fast for one tile, and leaves room for a CTA of `linear`.
    tilings = [(2, 3), (2, 2)] * (shape["heads"] > 16) + [(1, 3)] * (not gpu.is_hopper) + [(1, 2)]
    options = (
        _sized(AttendConfig(**shape, ragged=ragged, one_row=rows == 1, head_tiles=tiles, stages=n))
        for tiles, n in tilings
    )
    config = next(each for each in options if each.shared_bytes <= gpu.shared_bytes)
    makes_room = gpu.is_hopper and config.warps > 8 and config.head_tiles == 1
    return replace(
        config,
        streams=config.teams == 1 and not ragged,
        registers=_FEW_REGISTERS if makes_room else _MOST_REGISTERS,
    )


def least_share(config: AttendConfig, rows: int) -> int:
    """In chunks. Writing a wide CTA's partial takes as long as several steps."""
    return _LEAST_SHARE * (min(rows, 4) if config.is_wide else 1)


def workers_of(config: AttendConfig, rows: int, context: int, gpu: Gpu) -> tuple[int, int]:
    """How many to launch, and how many of them reach the full bandwidth."""
    useful = rows * (ceil_div(context, CHUNK_KEYS * _LEAST_SHARE) + 1)
    workers = max(1, min(gpu.sm_count // config.teams, _MOST_WORKERS, useful))
    return workers, min(workers, math.ceil(_ENOUGH_SMS * gpu.sm_count / config.teams))


def project_config(
    shape: dict[str, Any], attend: AttendConfig, rows: int, gpu: Gpu
) -> ProjectConfig:
    """Each CTA of a head reads all its partials, so they are as few as still fill the GPU."""
    turn_rows, tiles = min(8, next_power_of_two(rows)), shape["value"] // 16
    ctas = shape["heads"] * ceil_div(rows, turn_rows) * tiles
    fitting = (n for n in (4, 2) if tiles % n == 0 and ctas // n >= _ENOUGH_SMS * gpu.sm_count)
    values = 16 * next(fitting, 1)
    slice_bytes = 2 * values * SLICE_COLUMNS + 32 * (values + 4)
    # Started early, it has to fit beside a CTA of `latent_attend`.
    registers = (88 if values == 64 else 80) if gpu.has_pdl else 128
    return ProjectConfig(
        **shape,
        ragged=attend.ragged,
        one_row=attend.one_row,
        turn_rows=turn_rows,
        value_tiles=values // 16,
        registers=registers,
        shared_bytes=ceil_div(shape["rank"], SLICE_COLUMNS) * slice_bytes,
    )


def copies_of(ctas: int, turns: int, ctas_on_an_sm: int, gpu: Gpu) -> int:
    """Of a kernel's `ctas`, each with the same weights, to share out its turns."""
    return max(1, min(turns, ctas_on_an_sm * gpu.sm_count // ctas))


def may_have_prompts(rows: int, sequences: int) -> bool:
    return rows > max(_FEW_ROWS, _DRAFT_ROWS * sequences)


def repays(passes: int, rows: int) -> bool:
    return rows > _ROWS_FOR_A_PASS * passes


def heads_of_a_pass(heads: int, head_bytes: int, rows: int, tokens: int) -> int:
    """So many that `tokens` of them take little more memory than the rows' own, or else one."""
    room = max(rows * heads * head_bytes * 5 // 4, _LEAST_EXPANDED_BYTES)
    fitting = range(1, min(heads, room // (tokens * head_bytes)) + 1)
    return max((count for count in fitting if heads % count == 0), default=1)


def _sized(config: AttendConfig) -> AttendConfig:
    """With the size of `Shared`, which the kernel asserts."""
    slices, tiles = ceil_div(config.size, SLICE_COLUMNS), config.head_tiles
    warps = max(slices, 4 * tiles)
    rings = warps * config.stages * _STAGE_BYTES
    shared_bytes = rings + tiles * (slices * _SCORE_BYTES + _SHARE_BYTES) + _SCHEDULE_BYTES
    return replace(config, warps=warps, shared_bytes=shared_bytes)


def _wide_config(shape: dict[str, Any], ragged: bool) -> AttendConfig:
    """With the size of `Shared` in latent_attention/sm90/shape.cuh."""
    stages, stage_bytes = 5, shape["size"] // SLICE_COLUMNS * _STAGE_BYTES + _WIDE_SHARE_BYTES
    return AttendConfig(
        **shape,
        ragged=ragged,
        one_row=False,
        head_tiles=_WIDE_TILES,
        stages=stages,
        streams=shape["heads"] <= 16 * _WIDE_TILES and not ragged,
        warps=12,
        registers=_MOST_REGISTERS,
        shared_bytes=stages * stage_bytes + _WIDE_QUERY_BYTES + _SCHEDULE_BYTES,
    )
