"""How `linear` divides a shape among CTAs.

The defaults are pure functions of the shape. A tuning may `choose` others among the options.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from graphpdl.formats.packed import Format
from graphpdl.ops.dispatch import choose, is_steered
from graphpdl.ops.epilogue import Activation
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import CLUSTER_SIZES, H100, Gpu, clusters_held
from graphpdl.runtime.jit.program import Geometry

MOST_TOKENS = 32
"""Beyond this, preparing the rows in every CTA costs more than a launch of their own."""

STAGE_BYTES = 16 << 10
MOST_STAGES = 6
_WIDE = 3072  # From this hidden size on, a launch of their own pays for half as many rows.
_NARROW = 1024  # Up to this hidden size, latency bounds a layer's time and not bandwidth.
BALLAST_WARPS = {72: 16, 48: 21}
"""By the registers of a thread, the warps with which an SM cannot take two CTAs at once."""
CTA_BYTES = 113 << 10  # Half an SM's shared memory, so that two kernels overlap on it.
_ONE_KERNEL_KNOBS = ("tiling", "batch", "trigger", "early_in_flight", "in_flight", "lead")
"""A tuning that sets any of these was timed with one kernel, and keeps it."""


@dataclass(frozen=True)
class Problem:
    tokens: int
    rows: int
    columns: int
    format: Format
    scale_rows: int
    """The rows that one scale covers; 0 without scales."""
    scale_columns: int
    norm: bool
    bias: bool
    activation: Activation
    residual: bool
    _: KW_ONLY
    second_row: int = 0
    """Where the rows of a second weight start, if there is one; and below, of a third."""
    third_row: int = 0
    centered: bool = False
    """Whether the norm is a LayerNorm, which has a bias beside its gain."""
    gain_offset: bool = False

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)


@dataclass(frozen=True)
class Config(Problem):
    """The kernel's constants, which linear/sm90/shape.cuh explains. `tokens` is here the most."""

    split: int
    fold: int
    row_groups: int
    ballast: bool
    cluster_tiles: int = 1
    stages: int = 1
    panel_steps: int = 1
    batch: int = 1
    vectors: int = 1
    shared_bytes: int = 0
    registers: int = 72

    @property
    def box_rows(self) -> int:
        return 64 // self.fold // self.activation.halves

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, 64 * self.row_groups // self.fold)

    @property
    def step_bytes(self) -> int:
        """The bytes of each row that one stage holds."""
        return 256 * self.fold // self.row_groups

    @property
    def steps(self) -> int:
        """The stages that one CTA spends on a tile."""
        return ceil_div(self.row_bytes, self.step_bytes * self.split)

    @property
    def cta_stages(self) -> int:
        return self.cluster_tiles * self.steps

    @property
    def step_columns(self) -> int:
        return self.step_bytes * 8 // self.format.bits

    @property
    def ring_wraps(self) -> bool:
        return self.cta_stages > self.stages

    @property
    def is_light(self) -> bool:
        """Such kernels take few registers, so that an SM holds three of them and not two."""
        narrow = min(self.rows, self.columns) <= _NARROW
        return self.tokens == 1 and narrow and self.cta_stages <= 4

    @property
    def geometry(self) -> Geometry:
        clusters = ceil_div(self.tiles, self.cluster_tiles)
        return Geometry(
            (clusters * self.split, 1, 1),
            (32 * (BALLAST_WARPS[self.registers] if self.ballast else 10), 1, 1),
            self.shared_bytes,
            (self.split, 1, 1) if self.split > 1 else None,
        )


def takes_gemm(tokens: int, rows: int, columns: int) -> bool:
    """Whether `quantize` and `gemm` do the work, and not one kernel."""
    if not MOST_TOKENS // 4 < tokens <= MOST_TOKENS:
        return tokens > MOST_TOKENS
    large = tokens > MOST_TOKENS // 2 and min(rows, columns) >= _WIDE
    usual = 2 if large and not is_steered(*_ONE_KERNEL_KNOBS) else 1
    return choose("kernels", {count: count for count in (usual, 1, 2)}) == 2


def configure(problem: Problem, sm_count: int, gpu: Gpu = H100) -> Config:
    """The cheapest way to cut up a problem, by an estimate that depends on its shape alone."""
    return choose("batch", _batches(choose("tiling", _tilings(problem, sm_count, gpu))))


def candidates(problem: Problem, sm_count: int, gpu: Gpu = H100) -> Iterator[Config]:
    tokens = next_power_of_two(problem.tokens)
    shape: dict[str, Any] = vars(problem) | {"tokens": tokens}
    for split, fold, row_groups in itertools.product(CLUSTER_SIZES, (1, 2, 4), (1, 2)):
        config = Config(**shape, split=split, fold=fold, row_groups=row_groups, ballast=True)
        if fold * tokens > MOST_TOKENS or config.box_rows < 16:
            continue
        if fold > 1 and (split > 2 or row_groups > 1):
            continue
        # The ways that spare the loading of activations pay only where there are many.
        if tokens < 8 and (row_groups > 1 or split not in (1, 2, 4)):
            continue
        yield _sized(config, clusters_held(split, sm_count, gpu))
        if tokens >= 16 and split in (4, 8):
            # Without ballast more clusters fit, though some of their CTAs share an SM.
            yield _sized(replace(config, ballast=False), max(1, sm_count // split))


@functools.lru_cache(maxsize=4096)
def _tilings(problem: Problem, sm_count: int, gpu: Gpu) -> dict[str, Config]:
    return {
        f"split {c.split} fold {c.fold} groups {c.row_groups}{'' if c.ballast else ' packed'}": c
        for c in sorted(candidates(problem, sm_count, gpu), key=lambda c: _cost_us(c, gpu))
    }


@functools.lru_cache(maxsize=4096)
def _batches(config: Config) -> dict[int, Config]:
    sizes = (config.batch, *_batch_sizes(config, config.stages, config.panel_steps, most=4))
    return {size: replace(config, batch=size) for size in sizes}


def _batch_sizes(config: Config, stages: int, panel_steps: int, most: int) -> list[int]:
    """A batch divides a tile and a panel, and fits the ring and the registers."""
    whole, lanes = math.gcd(config.steps, panel_steps), config.fold * config.tokens
    return [n for n in range(1, min(most, stages, 64 // lanes) + 1) if whole % n == 0]


def _sized(config: Config, clusters: int) -> Config:
    """Deals out the tiles, and fits the ring and the activations into a CTA's shared memory."""
    config = replace(config, cluster_tiles=ceil_div(config.tiles, clusters))
    ring = min(MOST_STAGES, config.cta_stages)
    # A ring of fewer than four stages costs more than loading the activations in panels does.
    for stages in range(ring, min(ring, 4) - 1, -1):
        bare = _shared_bytes(config, stages, 0)
        room = (CTA_BYTES - bare) // (_shared_bytes(config, stages, 1) - bare)
        if room >= config.steps:
            break
    panel_steps = ceil_div(config.steps, ceil_div(config.steps, room))

    # Stages multiplied together save a wait each, but hold up the ring and a late epilogue.
    most = 1 if config.cluster_tiles > 1 and config.tokens > 4 else 4 if ring <= 4 else 2
    one_round = panel_steps * config.step_columns * config.tokens <= 8 * 256
    return replace(
        config,
        stages=stages,
        panel_steps=panel_steps,
        batch=max(_batch_sizes(config, stages, panel_steps, most)),
        vectors=1 if one_round else 2,
        shared_bytes=_shared_bytes(config, stages, panel_steps),
        registers=96 if not config.ballast else 48 if config.is_light else 72,
    )


def _shared_bytes(config: Config, stages: int, panel_steps: int) -> int:
    """The size of `Shared` in linear/sm90/shape.cuh, which the kernel asserts."""
    lanes, pairs = config.fold * config.tokens, ceil_div(config.tokens, 2)
    owners = 1 << config.split.bit_length() - 1
    ring = stages * (STAGE_BYTES + 512 + 16)
    operand = panel_steps * 2 // config.row_groups * (128 * (lanes | 1) + 32 * ceil_div(lanes, 8))
    gain = (4 if config.centered else 2) * panel_steps * config.step_columns if config.norm else 0
    partials = 1024 * pairs * config.split // owners
    squares = 1024 + 8 * pairs * (config.split + 1)
    return ring + operand + gain + partials + squares + 208


def _cost_us(config: Config, gpu: Gpu) -> float:
    """What a launch adds to the time that memory needs anyway. The factors were fitted to chains
    of GEMMs of six models on an H100; only the order of the results matters."""
    stages, tiles = config.cta_stages, config.cluster_tiles
    panels = ceil_div(config.steps, config.panel_steps)
    reloads = tiles if panels > 1 else 1
    operand_kb = config.tokens * config.steps * config.step_columns * 2 * reloads / 1024
    exchanged_kb = config.tokens / 2 * (config.split - 1) / config.split
    # On an H100 one SM's bandwidth is about 27 bytes a nanosecond, and memory's 3130.
    sm_rate, memory_rate = 27e3 * gpu.sm_speed, 3130e3 * gpu.memory_speed
    too_few_ctas = stages * STAGE_BYTES / sm_rate - config.rows * config.row_bytes / memory_rate
    return (
        0.023 * operand_kb
        + 0.3 * (panels * reloads - 1)
        + 0.024 * min(stages, MOST_STAGES) * (0.8 + max(8, config.fold * config.tokens) / 40)
        + (0.08 * (tiles - 1) if config.steps <= (1 if config.tokens < 16 else 2) else 0)
        + (0.2 + 0.008 * exchanged_kb) * tiles**0.5
        + (0 if config.split == 1 else 0.1 if config.split == 2 else 0.19 if stages > 4 else 0.24)
        + (0.0107 * stages if config.row_groups > 1 else 0)
        + 0.08 * (min(stages, MOST_STAGES) - config.stages)
        + (0 if config.ballast else 1)
        + (0.15 if config.tokens == 16 and (config.split == 6 or not config.ballast) else 0)
        + (0.5 * max(0, too_few_ctas) if stages > MOST_STAGES else 0)
    )
