"""How `linear` divides a shape among blocks, and when it loads and triggers. All pure."""

import functools
import math
import struct
from dataclasses import asdict, dataclass, replace

from graphpdl.ops.checks import NEVER
from graphpdl.runtime.fp8 import blocks
from graphpdl.runtime.program import Geometry

_TOKEN_TILES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_THREADS = 320
_STAGE_BYTES = 16 << 10
_BLOCK_BYTES = 113 << 10  # Half an SM's shared memory, so that two kernels overlap on it.


@dataclass(frozen=True)
class Problem:
    tokens: int
    rows: int
    columns: int
    fp8: bool
    scale_rows: int
    scale_columns: int
    norm: bool
    bias: bool
    swiglu: bool
    residual: bool


@dataclass(frozen=True)
class Config(Problem):
    """The kernel's constants; linear_shape.cuh explains them. `tokens` is here one tile's."""

    split: int
    fold: int
    row_groups: int
    stages: int = 1
    batch: int = 1
    panel_steps: int = 1

    @property
    def tile_rows(self) -> int:
        return 64 * self.row_groups // self.fold

    @property
    def tiles(self) -> int:
        return blocks(self.rows, self.tile_rows)

    @property
    def step_bytes(self) -> int:
        """The bytes of each row that one stage holds."""
        return _STAGE_BYTES // self.tile_rows

    @property
    def steps(self) -> int:
        """The stages that one block spends on a tile."""
        return blocks(self.columns * (1 if self.fp8 else 2), self.step_bytes * self.split)

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared` in linear_shape.cuh, which the kernel asserts."""
        slabs = self.panel_steps * 2 // self.row_groups
        lanes = self.fold * self.tokens
        operand = slabs * 128 * (lanes | 1) + 128
        per_group = 2 * 4 * slabs * 8 * blocks(lanes, 8)
        partials = 2 * 32 * blocks(self.tokens, 2) * 16
        squares = 4 * self.split * 2 * blocks(self.tokens, 2)
        return self.stages * (_STAGE_BYTES + 512) + operand + per_group + partials + squares + 256


@dataclass(frozen=True)
class Plan:
    config: Config
    geometry: Geometry
    box_rows: int
    block_stages: int
    """The most stages that one block streams."""


def build(problem, sm_count, split, fold, row_groups, stages=6, batch=2, most_blocks=None):
    tokens = next((t for t in _TOKEN_TILES if t >= problem.tokens), _TOKEN_TILES[-1])
    config = Config(
        **{**asdict(problem), "tokens": tokens}, split=split, fold=fold, row_groups=row_groups
    )
    per_cluster = blocks(config.tiles, (most_blocks or sm_count) // split)
    clusters = blocks(config.tiles, per_cluster)
    block_stages = per_cluster * config.steps
    stages = min(stages, block_stages)
    config = replace(config, stages=stages, panel_steps=config.steps)
    while config.shared_bytes > _BLOCK_BYTES and config.stages > 4:
        config = replace(config, stages=config.stages - 1)
    panels = 1
    while config.shared_bytes > _BLOCK_BYTES:
        panels += 1
        if config.panel_steps == 1:
            config = replace(config, stages=config.stages - 1)
        config = replace(config, panel_steps=blocks(config.steps, panels))
    while (
        batch > config.stages
        or config.panel_steps % batch
        or config.steps % batch
        or batch * fold * tokens > 64
        and batch > 1
    ):
        batch -= 1
    config = replace(config, batch=batch)
    geometry = Geometry(
        (clusters * split, blocks(problem.tokens, tokens), 1),
        (_THREADS, 1, 1),
        config.shared_bytes,
        (split, 1, 1) if split > 1 else None,
    )
    return Plan(config, geometry, 64 // fold // (2 if problem.swiglu else 1), block_stages)


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, sm_count: int) -> Plan:
    return build(problem, sm_count, 2, 1, 1)


def pace(plan: Plan, overlap_ratio: float | None, prefetch_ratio: float | None) -> bytes:
    return struct.pack("6i", 1 << 30, 3, 0, 1000, 0, -1)
