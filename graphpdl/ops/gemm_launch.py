"""How the GEMM divides a shape among blocks, and when it loads and triggers. All pure."""

import enum
import functools
import math
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from graphpdl.ops.checks import NEVER
from graphpdl.runtime.fp8 import blocks
from graphpdl.runtime.program import Geometry

_SM_BYTES = 227 << 10
_LOADER_REGISTERS = 40
_MOST_REGISTERS = 232
_BAND_TOKENS = 2048


class Grouping(enum.IntEnum):
    NONE = 0
    CONTIGUOUS = 1
    MASKED = 2


@dataclass(frozen=True)
class Problem:
    """What is built into a kernel whatever its tiles. `rows` and `columns` are one weight's."""

    grouping: Grouping
    groups: int
    rows: int
    columns: int
    fp8: bool
    scale_rows: int
    block_scales: bool
    factors: bool
    bias: bool
    swiglu: bool
    residual: bool
    vectors: bool


@dataclass(frozen=True)
class Config(Problem):
    """The kernel's constants; gemm_shape.cuh explains them."""

    height: int
    width: int
    depth: int = 1
    split: int = 1
    paired: bool = False
    stages: int = 1
    scale_run: int = 1
    math_registers: int = _MOST_REGISTERS
    shared_bytes: int = 0
    band: int = 16
    in_flight: int = 99
    evict_first: bool = False

    @property
    def box_rows(self) -> int:
        return self.width // (2 if self.swiglu or self.paired else 1)

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.split

    @property
    def steps(self) -> int:
        """The stages that one block spends on a tile."""
        return blocks(self.columns * (1 if self.fp8 else 2), 128 * self.depth * self.split)

    @property
    def bytes_needed(self) -> int:
        """At least the size of `Shared` in gemm_shape.cuh, which the kernel asserts."""
        scales = self.height + 4 * blocks(self.width // self.scale_run, 4)
        stage = self.depth * (128 * (self.height + self.width) + 4 * scales) + 16
        results = 16 * self.height * (self.width // (16 if self.swiglu else 8) | 1)
        strips = blocks(self.height // 16, self.split) * (self.split - 1)
        return self.stages * stage + results + 64 * self.width * strips + 640


@dataclass(frozen=True)
class Plan:
    config: Config
    geometry: Geometry
    block_stages: int
    """The most stages that one block is expected to stream."""


class Pacing(NamedTuple):
    """Of a block's first stages, `loaded` are copied before the wait and `fetched` more go to L2."""

    loaded: int
    fetched: int
    overlap_ratio: float


def configure(problem, height, width, depth=1, split=1, paired=False, budget=_SM_BYTES, most=8, **kw):
    run = width
    if problem.block_scales:
        halves = (width // 2, problem.rows // 2) if problem.swiglu else (width,)
        run = math.gcd(problem.scale_rows, *halves)
        run = run if run >= 8 else 1
    passes = 2 if width > 192 else 1
    partial = depth * (width // passes // 2 + 2 + min(width // run, width // 4) // passes) if problem.fp8 else 0
    held = width // 4 if problem.residual else 0
    registers = min(_MOST_REGISTERS, max(88, 8 * blocks(width // 2 + partial + held + 32, 8)))
    config = Config(**asdict(problem), height=height, width=width, depth=depth, split=split, paired=paired, scale_run=run, math_registers=registers, stages=most, **kw)
    while config.bytes_needed > budget and config.stages > 1:
        config = replace(config, stages=config.stages - 1)
    return replace(config, shared_bytes=config.bytes_needed)


def lay_out(config, tokens, group_rows, sm_count):
    across = blocks(config.rows, config.width)
    down = blocks(tokens, config.height * (2 if config.paired else 1))
    tiles = across * down * (config.groups if config.grouping == Grouping.MASKED else 1)
    clusters = tiles if config.split > 1 else min(tiles, sm_count // config.cluster)
    cluster = (config.cluster, 1, 1) if config.cluster > 1 else None
    geometry = Geometry((clusters * config.cluster, 1, 1), (2 * config.height + 128, 1, 1), config.shared_bytes, cluster)
    return Plan(config, geometry, blocks(tiles, clusters) * config.steps)


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, tokens: int, group_rows: int, sm_count: int) -> Plan:
    height = 64 if (group_rows or tokens) <= 64 else 128
    return lay_out(configure(problem, height, 128), tokens, group_rows, sm_count)


def pace(
    plan: Plan, is_weight: bool, overlap_ratio: float | None, prefetch_ratio: float | None
) -> Pacing:
    early = 0 if prefetch_ratio == NEVER else min(3, plan.config.stages)
    overlap = 1.0 if overlap_ratio is None else float(overlap_ratio)
    return Pacing(early, 0, overlap) if is_weight else Pacing(0, early, overlap)
