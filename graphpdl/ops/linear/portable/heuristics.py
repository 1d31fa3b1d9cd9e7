"""How `portable_linear` divides a shape among CTAs, and when it loads and triggers.

The defaults are pure functions of the shape and the card. A tuning may `choose` others.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphpdl.errors import ArgumentError
from graphpdl.ops.dispatch import choose
from graphpdl.ops.linear.portable.config import BALLASTED_WARPS, TILE_PAIRS, WARPS, Config, Problem
from graphpdl.ops.scheduling import NEVER, Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import H100, Gpu
from graphpdl.runtime.jit.program import Argument

MOST_BLOCK_TOKENS = 64

_AT_ENTRY, _NO_TRIGGER = -1, 1 << 30
_MOST_STAGES, _OFFERED = 8, 40
_SPLITS, _SPLITS_THAT_FIT = (1, 2, 3, 4, 6, 8), (2, 4, 16, 64, 256, 1000)
_MOST_PARTS_BYTES = 32 << 20  # Of split-K's workspace, unless nothing else fits.
_MOST_WEIGHT_BYTES, _MOST_OPERAND_BYTES = 48 << 10, 16 << 10  # Of a stage.
_UNPACKING = {"bf16": 5, "fp8": 5, "lossless": 11.5, "int4": 16.5, "mxfp4": 26}
"""Cycles for each 16 × 16 weights."""

# In bytes a cycle for one SM of an H100, and in cycles. They were fitted there to Llama-3.1-8B's
# GEMMs; only the order of the estimates matters.
_MEMORY_RATE, _L2_RATE, _COPY_RATE = 13, 45, 45
_LATENCY, _PRODUCT, _STAGE, _CTA, _MERGE = 2400, 9, 320, 6700, 2500
_HEAD_START, _NO_HEAD_START = 7000, 330


@dataclass(frozen=True)
class Load:
    """A launch's tokens, rounded up so that a bucket's share a kernel."""

    block_tokens: int
    blocks: int
    """Those that have work."""
    matrices: int = 1
    """The different ones that they read."""


def dense_loads(bucket: int) -> tuple[Load, ...]:
    sizes = {min(bucket, size) for size in (16, 32, MOST_BLOCK_TOKENS) if 8 * size >= bucket}
    return tuple(Load(size, bucket // size) for size in sorted(sizes or {MOST_BLOCK_TOKENS}))


def configure(problem: Problem, loads: tuple[Load, ...], gpu: Gpu) -> Config:
    config = choose("warp_tiling", _ranked(problem, loads, gpu))
    in_flight = ceil_div(_chosen("early_kb", 24, 12, 48, 96) << 10, config.weight_bytes)
    return replace(config, early_in_flight=min(in_flight, config.stages))


def pacing(config: Config, scheduling: Scheduling, early_weight: bool) -> dict[str, Argument]:
    stages, ratio = config.all_stages, scheduling.overlap_ratio
    if ratio is None:
        # A kernel that narrows its rows precedes a short one, which in 4 bits needs little start.
        usual = 64 if config.format.bits == 4 and config.columns > config.rows else 128
        left = (_chosen("trigger_kb", usual, 128, 64, 96, 160, 32) << 10) // config.weight_bytes
        trigger_after = max(stages - left, 0)
    elif ratio == NEVER:
        trigger_after = _NO_TRIGGER
    else:
        trigger_after = math.floor(ratio * stages) if ratio else _AT_ENTRY
    early = scheduling.early_stages(stages) if early_weight else 0
    return {"early": early, "trigger_after": trigger_after}


def _chosen(knob: str, *options: int) -> int:
    return choose(knob, {each: each for each in options})


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, loads: tuple[Load, ...], gpu: Gpu) -> dict[str, Config]:
    part_bytes = 4 * loads[0].blocks * loads[0].block_tokens * problem.rows
    usual = [each for each in _SPLITS if each == 1 or each * part_bytes <= _MOST_PARTS_BYTES]
    for splits in (usual, _SPLITS_THAT_FIT):
        costs = {
            config: _cycles(config, load, gpu)
            for load in loads
            for tiled in _tilings(problem, load, splits, gpu.sm_count)
            for config in _fitted(tiled, load, gpu)
        }
        if costs:
            best = sorted(costs, key=costs.__getitem__)[:_OFFERED]
            return {_label(config): config for config in best}
    raise ArgumentError(f"linear: a row of {problem.columns} columns is too long for {gpu.name}")


def _label(config: Config) -> str:
    tiles = f"{config.pairs // TILE_PAIRS} tiles by {config.row_warps}x{config.warp_tiles}"
    whole = "" if _shares_an_sm(config) else " alone"
    return f"{config.tokens} tokens {tiles} step {config.step} split {config.splits}{whole}"


def _warp_shapes(problem: Problem, tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """A warp's tiles, the warps along the rows and along K, and a warp's columns."""
    format = problem.format
    steps = (64, 128, 256) if format.bits % 8 else (32, 64, 128)
    for warp_tiles, row_warps, step in itertools.product((1, 2, 3, 4), range(1, WARPS + 1), steps):
        depth_warps = 1 << ((WARPS // row_warps).bit_length() - 1)
        columns = depth_warps * step
        if (
            row_warps * depth_warps >= WARPS - 2
            and step <= 4 * problem.group  # More scales than that spill registers.
            and columns >= (64 if format.bits == 16 else 128)
            and warp_tiles * row_warps * format.row_bytes(16 * columns) <= _MOST_WEIGHT_BYTES
            and 2 * tokens * columns <= _MOST_OPERAND_BYTES
        ):
            yield warp_tiles, row_warps, depth_warps, step


def _tilings(problem: Problem, load: Load, splits: Sequence[int], sms: int) -> Iterator[Config]:
    """A CTA takes the tiles of one pass, or its share of one or two waves."""
    straddles = problem.activation.gated and problem.rows // 2 % TILE_PAIRS
    in_bands = problem.scale_rows % TILE_PAIRS == 0 and not straddles
    for warp_tiles, row_warps, depth_warps, step in _warp_shapes(problem, load.block_tokens):
        pass_tiles, stages = warp_tiles * row_warps, ceil_div(problem.columns, depth_warps * step)
        for split in (each for each in splits if (each - 1) * ceil_div(stages, each) < stages):
            ctas = (max(1, waves * sms // (load.blocks * split)) for waves in (1, 2))
            shares = {ceil_div(problem.all_tiles, count) for count in ctas}
            for tiles in sorted({min(pass_tiles, problem.all_tiles), *shares}):
                passes = ceil_div(tiles, pass_tiles)
                if passes * pass_tiles - tiles > tiles // 3 and tiles < problem.all_tiles:
                    continue
                yield Config(
                    **vars(problem),
                    tokens=load.block_tokens,
                    blocks=load.blocks > 1 or problem.experts > 0,
                    rereads=load.blocks > load.matrices,
                    pairs=TILE_PAIRS * tiles,
                    warp_tiles=warp_tiles,
                    row_warps=row_warps,
                    depth_warps=depth_warps,
                    step=step,
                    passes=passes,
                    splits=split,
                    table_step=TILE_PAIRS if in_bands else 1,
                    sums_in_ring=passes == 1 and load.block_tokens > 2,
                )


def _needed_registers(config: Config) -> int:
    """Its sums, its fragments of x, and the addresses of its copies."""
    products, rounds = ceil_div(config.tokens, 8), ceil_div(config.operand_bytes, 16 * 32 * WARPS)
    sums = 4 * products * (1 + config.warp_tiles * (1 + config.scales_sums))
    return 40 + sums + 2 * config.warp_tiles + 4 * rounds + 6 * (config.splits > 1)


def _fitted(tiled: Config, load: Load, gpu: Gpu) -> Iterator[Config]:
    """With the deepest ring that leaves half of an SM to another CTA, and that leaves none."""
    other_bytes, stage_bytes, all_stages = tiled.other_bytes, tiled.stage_bytes, tiled.all_stages
    is_one_wave = load.blocks * tiled.row_ctas * tiled.splits <= gpu.sm_count
    ballasted = BALLASTED_WARPS if gpu.has_pdl and is_one_wave and not tiled.experts else ()
    most, needed = _most_registers(tiled), _needed_registers(tiled)
    for room, allowances in [
        (gpu.half_shared_bytes, (*ballasted, most // 16 * 8)),
        (gpu.shared_bytes, (min(most, 255),)),
    ]:
        stages = min((room - other_bytes) // stage_bytes, all_stages, _MOST_STAGES)
        registers = next((each for each in allowances if each >= needed), None)
        if registers and stages >= min(2, all_stages) and (size := tiled.bytes_for(stages)) <= room:
            ballast = registers in ballasted
            yield replace(
                tiled, registers=registers, ballast=ballast, stages=stages, shared_bytes=size
            )
            if stages >= min(all_stages, 4):
                return


def _most_registers(config: Config) -> int:
    """For a thread of a CTA that has an SM to itself."""
    return (1 << 16) // (32 * config.working_warps) // 8 * 8


def _shares_an_sm(config: Config) -> bool:
    return config.registers <= 128


def _cycles(config: Config, load: Load, gpu: Gpu) -> float:
    """An estimate of a launch's time."""
    shares, stages = _shares_an_sm(config), config.all_stages
    waves = ceil_div(load.blocks * config.row_ctas * config.splits, gpu.sm_count)
    together = 2 if shares and waves > 1 else 1
    ahead = config.stages - (config.stages < stages)
    moving = (config.weight_bytes + config.operand_bytes) / _L2_RATE
    stage = max(_stage_work(config, together), moving, (_LATENCY + moving) / (ahead * together))
    working = waves * stages * stage

    rate = _MEMORY_RATE * gpu.memory_speed / gpu.sm_speed * H100.sm_count / gpu.sm_count
    size = load.matrices * config.rows * config.format.row_bytes(config.columns) / gpu.sm_count
    # DRAM is slower for short runs. Where work and reading take alike, each delays the other.
    reading = size / rate * (1 + 12 / config.format.row_bytes(config.stage_columns))
    streaming: float = (working**3.5 + reading**3.5) ** (1 / 3.5)

    merging = _MERGE + 0.46 * config.tokens * config.pairs * config.splits
    ends = _CTA + config.sums_bytes / 17 + (config.splits > 1) * merging
    # Nothing overlaps most of one stage's loads, nor some of a last wave's.
    bare = (0.8 + (waves > together) * stages / 19) * config.weight_bytes / rate
    time = streaming + bare + ends * max(1, waves / together**2)
    if not gpu.has_pdl:
        return time
    if not shares:
        return time + _NO_HEAD_START
    may_crowd = waves == 1 and not config.ballast
    head_start = min(ahead * config.weight_bytes / rate, _HEAD_START)
    return time + may_crowd * 0.22 * working - 0.72 * head_start


def _stage_work(config: Config, together: int) -> float:
    """An SM's cycles for a stage. Two warps share a scheduler; a second CTA hides their stalls."""
    products, fragments = ceil_div(config.tokens, 8), config.step // 16
    scaling = config.scales_sums * (8 + 4 * products) * 16 / min(config.step, config.group)
    each = max(_UNPACKING[config.format.name] + products + scaling, _PRODUCT * products)
    vectors = ceil_div(config.operand_bytes, 16 * 32 * WARPS)
    preparing = vectors * (7 + 16 * config.norm + 39 * config.quantises)
    issue = 2 * (fragments * (config.warp_tiles * each + 2.5 * products) + preparing)
    return issue + config.weight_bytes / _COPY_RATE + (_STAGE + 5 * fragments) / together
