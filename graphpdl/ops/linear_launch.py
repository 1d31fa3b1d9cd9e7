"""How `linear` divides a shape among blocks, and when it loads and triggers. All pure."""

import functools
import math
import struct
from dataclasses import asdict, dataclass, replace

from graphpdl.ops.checks import NEVER
from graphpdl.runtime.fp8 import blocks
from graphpdl.runtime.program import Geometry

_TOKEN_TILES = (1, 2, 4, 8, 16, 32, 64)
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
    cluster_tiles: int = 1
    vectors: int = 1
    shared_bytes: int = 0
    min_blocks: int = 2
    trace: int = 0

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
    def bytes_needed(self) -> int:
        """The size of `Shared` in linear_shape.cuh, which the kernel asserts."""
        slabs = self.panel_steps * 2 // self.row_groups
        lanes = self.fold * self.tokens
        pairs = blocks(self.tokens, 2)
        ring = self.stages * (_STAGE_BYTES + 512 + 16)
        operand = slabs * (128 * (lanes | 1) + 32 * blocks(lanes, 8)) + 128
        return ring + operand + 1024 * pairs + 1024 + 8 * pairs * (self.split + 1) + 48


@dataclass(frozen=True)
class Plan:
    config: Config
    geometry: Geometry
    box_rows: int
    block_stages: int
    """The most stages that one block streams."""


def build(problem, sm_count, split, fold, row_groups, stages=6, batch=2, most_blocks=None, vectors=None, min_blocks=2, trace=0, least_stages=4, budget=_BLOCK_BYTES):
    tokens = next((t for t in _TOKEN_TILES if t >= problem.tokens), _TOKEN_TILES[-1])
    config = Config(**{**asdict(problem), "tokens": tokens}, split=split, fold=fold, row_groups=row_groups, min_blocks=min_blocks, trace=trace)
    per_cluster = blocks(config.tiles, (most_blocks or sm_count) // split)
    clusters = blocks(config.tiles, per_cluster)
    block_stages = per_cluster * config.steps
    stages = min(stages, block_stages)
    config = replace(config, stages=stages, panel_steps=config.steps, cluster_tiles=per_cluster)
    while config.bytes_needed > budget and config.stages > least_stages:
        config = replace(config, stages=config.stages - 1)
    panels = 1
    while config.bytes_needed > budget:
        panels += 1
        if config.panel_steps == 1:
            config = replace(config, stages=config.stages - 1)
        config = replace(config, panel_steps=blocks(config.steps, panels))
    while batch > 1 and (batch > config.stages or config.panel_steps % batch or config.steps % batch or batch * fold * tokens > 64):
        batch -= 1
    per_thread = config.panel_steps * config.step_bytes * tokens // (8 if problem.fp8 else 16) // 256
    vectors = min(vectors or 2, 2 if per_thread > 1 else 1) if vectors != 4 else 4
    vectors = max(vectors, fold * tokens * (16 if problem.fp8 else 8) // 256)
    config = replace(config, batch=batch, vectors=vectors, shared_bytes=config.bytes_needed)
    geometry = Geometry(
        (clusters * split, blocks(problem.tokens, tokens), 1), (_THREADS, 1, 1),
        config.shared_bytes, (split, 1, 1) if split > 1 else None,
    )
    return Plan(config, geometry, 64 // fold // (2 if problem.swiglu else 1), block_stages)


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, sm_count: int) -> Plan:
    return build(problem, sm_count, 2, 1, 1)


def pace(plan: Plan, overlap_ratio: float | None, prefetch_ratio: float | None) -> bytes:
    n = min(3, plan.config.stages)
    return struct.pack("8iQ", 0 if prefetch_ratio == -1 else 1 << 30, n, 0, 1000, 3, -1, n, 0, 0)
