"""When the GEMM, and the `quantize` before it, load weights and trigger. All pure."""

import struct
from typing import NamedTuple

from graphpdl.ops.gemm.heuristics import Plan
from graphpdl.ops.scheduling import Scheduling, cycles_to_read
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import H100

HEAD_ROWS = 32
"""Of the boxes in which `quantize` prefetches."""

# Tokens and rates are an H100's, and `pace` scales them to the card.
_STREAMED_TOKENS = 256  # With more, the tensor cores leave memory plenty of time.

# These are for all CTAs together. Memory delivers 3 MB in a microsecond.
_HEAD_BYTES = 3 << 20  # Lasts from one GEMM's last load until the next GEMM's CTAs have started.
_LEAD_BYTES = 6 << 20  # More would push activations out of L2.

_LOADED_BYTES = 40 << 10  # Of a CTA that is not paced. More would hold up the kernel before it.
_FETCHED_BYTES = 16 << 10
_EARLY_RATE = 2500  # Bytes a nanosecond, which leaves the kernel before some bandwidth.
_LEAD_RATE = 2700

# Prefetching ahead of the ring pays only where the tensor cores, and not memory, set the pace, and
# where a weight takes long enough for the prefetch to get ahead.
_LEAD_TOKENS = 128
_LEAD_WIDTH = 4096  # The least of a weight's rows and columns.


class Pacing(NamedTuple):
    """The kernel's `GemmPacing`, which gemm/sm90/shape.cuh explains."""

    loaded: int
    early_cycles: int
    fetched: int
    reach: int
    lead: int
    cycles: int
    overlap_ratio: float

    def __bytes__(self) -> bytes:
        return struct.pack("6if", *self)


class HeadStart(NamedTuple):
    """What gemm/quantize.cuh prefetches for the GEMM; by default nothing."""

    pieces: int = 0
    bands: int = 1
    halves: int = 1
    half_rows: int = 0
    parts: int = 1
    part_bytes: int = 0

    def __bytes__(self) -> bytes:
        return struct.pack("6i", *self)


def pace(plan: Plan, is_weight: bool, scheduling: Scheduling, quantizes: bool = False) -> Pacing:
    """Only a `Weight` is loaded early; a raw tensor is only prefetched.

    With `quantizes`, the kernel before is a `quantize` that gives the GEMM its `head_start`.
    """
    config, gpu, ratio = plan.config, plan.gpu, scheduling.overlap_ratio
    overlap_ratio = 1.0 if ratio is None else float(ratio)
    balance = gpu.tensor_speed * gpu.sm_count / H100.sm_count / gpu.memory_speed
    streams = config.chained and plan.tokens <= _STREAMED_TOKENS * balance
    if scheduling.prefetch_ratio is not None or not streams:
        early = _unpaced_stages(plan, is_weight, scheduling)
        loaded = min(early, config.stages) if is_weight else 0
        return Pacing(loaded, 0, 0, early * (early > loaded), early, 0, overlap_ratio)
    stage_bytes = 128 * config.depth * config.split * _rows_under_way(plan)
    head = round(_HEAD_BYTES * gpu.memory_speed / stage_bytes)
    leads = plan.tokens > _LEAD_TOKENS * balance and min(config.rows, config.columns) >= _LEAD_WIDTH
    return Pacing(
        loaded=config.stages if is_weight else 0,
        early_cycles=cycles_to_read(stage_bytes, _EARLY_RATE, gpu),
        fetched=min(config.steps, head) if quantizes else 0,
        reach=plan.cta_stages if leads else 0,
        lead=ceil_div(_LEAD_BYTES, stage_bytes),
        cycles=cycles_to_read(stage_bytes, _LEAD_RATE, gpu),
        overlap_ratio=overlap_ratio,
    )


def head_start(plan: Plan, stages: int) -> HeadStart:
    """The first `stages` of every CTA."""
    config = plan.config
    halves = config.activation.halves
    bands = halves * ceil_div(_rows_under_way(plan), halves * HEAD_ROWS)
    pieces = bands * config.split * ceil_div(stages * config.depth, 2)
    part_bytes = 128 * config.depth * config.steps
    return HeadStart(pieces, bands, halves, config.rows // halves, config.split, part_bytes)


def _unpaced_stages(plan: Plan, is_weight: bool, scheduling: Scheduling) -> int:
    if scheduling.prefetch_ratio is not None:
        return scheduling.early_stages(plan.cta_stages)
    early_bytes = _LOADED_BYTES if is_weight else _FETCHED_BYTES
    return ceil_div(early_bytes, 128 * plan.config.depth * plan.config.width)


def _rows_under_way(plan: Plan) -> int:
    """The rows of the weight that the CTAs' first tiles cover."""
    config = plan.config
    clusters = plan.geometry.grid[0] // config.cluster
    across = ceil_div(clusters, ceil_div(plan.tokens, config.cluster_tokens))
    return min(config.rows, across * config.width)
