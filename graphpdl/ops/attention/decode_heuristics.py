"""How decode attention is launched: a pure function of the shapes, never of the positions.

attention/decode/shape.cuh explains the words.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from graphpdl.ops.attention.call import CHUNK_KEYS, MOST_CONTEXT, Shape
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import CLUSTER_SIZES, Gpu, clusters_held
from graphpdl.runtime.jit.program import Geometry

_MOST_FUSED_ROWS = 64
"""Rows of one sequence redo each other's cache writes; past this the writes get a launch."""

# The kernel's own constants.
_MOST_HEADS = 8
_MOST_WORKERS = 144
_TRIGGER_AFTER_LOADS = 4

_MOST_ROWS = 512
"""Of one launch, whose schedule has to fit in shared memory."""
_RING_BYTES = 64 << 10
"""In flight for each CTA: enough for the full bandwidth, and it leaves half of the SM free."""
_SMALL_RING_BYTES = 32 << 10
"""Cards with little shared memory also have less bandwidth for each SM."""
_MOST_BEYOND = 4
"""Chunks that a warp prefetches past its ring. Each holds registers until the wait."""
_LEAST_BYTES = 32 << 10
"""A CTA with less to read adds more to the merge than it takes off the others."""
_SPLIT_BYTES = 128 << 10
"""What a CTA reads in the time that merging through global memory takes."""
_BRIEF_BYTES = 2 << 20
"""Of a row's cache. So little arrives in time though the next kernel's weights load beside it."""
_ENOUGH_SMS = 0.9
"""The share of the SMs that reaches the full bandwidth. Below it, long rows are split."""
_FEWEST_SMS, _FEWEST_SMS_OF_SMALL_HEADS = 0.48, 0.72
"""The shares that come close enough to be worth a cluster's quicker merge."""
_LONG_CHUNKS = 1024
"""Up to here, more CTAs gain less than merging them through global memory costs."""


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants."""

    writes: bool
    shares: bool
    most_rows: int
    most_heads: int = _MOST_HEADS
    splits: bool = True
    cluster: int = 1
    warps: int = 0
    stages: int = 0
    shared_bytes: int = 0
    beyond: int = 0
    ballast: int = 0
    registers: int = 0

    @property
    def cta_heads(self) -> int:
        return min(self.group, self.most_heads)

    @property
    def streams(self) -> int:
        """Each takes whole chunks: a warp, or a pair that shares a head's parts."""
        return self.warps // self.parts

    @property
    def teams(self) -> int:
        return self.kv_heads * ceil_div(self.group, self.most_heads)

    @property
    def head_bytes(self) -> int:
        """In shared memory."""
        return max(32, next_power_of_two(self.format.row_bytes(self.size)))

    @property
    def chunk_bytes(self) -> int:
        return 2 * CHUNK_KEYS * self.head_bytes

    @property
    def brief_keys(self) -> int:
        return _BRIEF_BYTES // (2 * self.kv_heads * self.head_bytes)

    @property
    def slice_bytes(self) -> int:
        return ceil_div(24 * ceil_div(self.cta_heads * self.size // 4, self.cluster), 16) * 16


@dataclass(frozen=True)
class Plan:
    config: Config
    rows: int
    """The most in one launch."""
    workers: int
    least_share: int
    split_cost: int
    enough_workers: int
    is_brief: bool
    """Every warp's chunks fit in its ring at once."""

    @property
    def ctas(self) -> int:
        return math.prod(self.geometry.grid)

    @property
    def workspace_bytes(self) -> int:
        return 2 * self.ctas * self.config.slice_bytes

    @property
    def geometry(self) -> Geometry:
        config = self.config
        return Geometry(
            (config.teams, self.workers * config.cluster, 1),
            (32 * (config.warps + config.ballast), 1, 1),
            config.shared_bytes,
            (1, config.cluster, 1) if config.cluster > 1 else None,
        )

    def trigger_phase(self, scheduling: Scheduling) -> int:
        """By default the next kernel's weights begin to load as the cache's last chunks do."""
        if scheduling.overlap_ratio is None and not self.is_brief:
            return _TRIGGER_AFTER_LOADS
        return scheduling.trigger_phase


def fuses_writes(rows: int, keys: int) -> bool:
    """Only within one launch, since a row may attend to what any other writes."""
    return rows <= min(_MOST_FUSED_ROWS, _countable_rows(keys))


def plan(shape: dict[str, Any], writes: bool, rows: int, keys: int, gpu: Gpu) -> Plan:
    """For rows that attend to `keys` tokens at most. Rows up to a power of two share a kernel."""
    chunks = ceil_div(keys, CHUNK_KEYS)
    most_rows = _MOST_FUSED_ROWS if rows <= _MOST_FUSED_ROWS else _MOST_ROWS
    config = Config(**shape, writes=writes, shares=writes and rows > 1, most_rows=most_rows)
    config = _with_ring(config) if gpu.is_hopper else _fitted(config, gpu)
    rows = min(rows, most_rows, _countable_rows(keys))
    bucket = next_power_of_two(rows)
    cluster, held = _cluster(config, bucket, chunks, gpu)
    held = max(1, min(held, _MOST_WORKERS))
    least_share = cluster * ceil_div(_LEAST_BYTES, config.chunk_bytes)
    split_cost = cluster * ceil_div(_SPLIT_BYTES, config.chunk_bytes)
    pieces = 1 if chunks <= least_share + split_cost else min(ceil_div(chunks, least_share), held)
    workers = min(held, rows * pieces)
    # With few rows latency counts. Hopper then has clusters; elsewhere one CTA takes a brief row
    # in several turns of its ring, which is quicker than a merge through global memory.
    has_few_rows = cluster > 1 if gpu.is_hopper else 2 * bucket <= held
    turns = ceil_div(least_share + split_cost, config.streams)
    beyond = turns - config.stages if has_few_rows and not gpu.is_hopper else 0
    ballast = 2 if config.warps == 8 and not has_few_rows and _takes_ballast(config, gpu) else 0
    config = replace(
        config,
        cluster=cluster,
        splits=pieces > 1 or bucket > held,
        beyond=max(0, min(beyond, _MOST_BEYOND)),
        ballast=ballast,
        registers=_registers(config.warps, ballast, gpu),
    )
    enough = math.ceil(_ENOUGH_SMS * gpu.sm_count / (config.teams * cluster))
    return Plan(
        _with_shared_bytes(config),
        rows,
        workers,
        least_share,
        split_cost,
        min(workers, enough),
        is_brief=rows <= workers and chunks <= cluster * config.streams * config.stages,
    )


def _countable_rows(keys: int) -> int:
    """The kernel sums the rows' chunks in 32 bits."""
    return MOST_CONTEXT // ceil_div(keys, CHUNK_KEYS)


def _cluster(config: Config, rows: int, chunks: int, gpu: Gpu) -> tuple[int, int]:
    """The largest cluster that every row can have, and how many workers the GPU then holds.

    A CTA reads small heads at half the speed, so long contexts of them need more of the SMs.
    """
    needs_more = config.head_bytes < 256 and chunks > _LONG_CHUNKS
    least_sms = (_FEWEST_SMS_OF_SMALL_HEADS if needs_more else _FEWEST_SMS) * gpu.sm_count
    for size in sorted(CLUSTER_SIZES, reverse=True) if gpu.is_hopper else ():
        workers = clusters_held(size, gpu.sm_count, gpu) // config.teams
        fills = workers * config.teams * size >= least_sms
        if workers >= rows and chunks > config.streams and fills:
            return size, workers
    return 1, gpu.sm_count // config.teams


def _with_ring(config: Config, ring_bytes: int = _RING_BYTES, warps: int = 8) -> Config:
    if config.size > 128:
        # Large heads take fewer warps, but still one for every two heads that the CTA makes.
        warps = max(4, ceil_div(config.cta_heads + 2, 2 * config.parts) * config.parts)
    stages = max(1, min(ring_bytes // (warps // config.parts * config.chunk_bytes), 4))
    return replace(config, warps=warps, stages=stages)


def _fitted(config: Config, gpu: Gpu) -> Config:
    """The largest ring that fits the card, and with PDL if possible beside a CTA of `linear`."""
    rings = [
        _with_ring(config, ring_bytes, warps)
        for ring_bytes in (_RING_BYTES, _SMALL_RING_BYTES)
        for warps in (8, 4)
    ]
    for room in [gpu.half_shared_bytes] * gpu.has_pdl + [gpu.shared_bytes]:
        for ring in rings:
            if _with_shared_bytes(ring).shared_bytes <= room:
                return ring
    # Half the heads have half the partials, but twice the teams read each key.
    return _with_ring(replace(config, most_heads=_MOST_HEADS // 2))


def _takes_ballast(config: Config, gpu: Gpu) -> bool:
    """It needs PDL to be of use, and leaves too few registers for what is read key by key."""
    is_plain = not (config.masked or config.given_pairs or config.page % CHUNK_KEYS)
    return gpu.is_hopper or (gpu.has_pdl and is_plain)


def _registers(warps: int, ballast: int, gpu: Gpu) -> int:
    """Of a thread. With PDL they leave room on the SM for a CTA of `linear`."""
    if gpu.is_hopper:
        return 112 if warps == 8 else 216
    if not gpu.has_pdl or warps < 8:
        return 255
    return 112 if ballast else 144


def _with_shared_bytes(config: Config) -> Config:
    """The size of `Shared`, which the kernel asserts."""
    size, heads = config.size, config.cta_heads
    cached = config.streams * config.stages * config.chunk_bytes + 2 * config.head_bytes
    partials, queries = config.streams * heads * (size + 4) * 4, heads * (size + 8) * 2
    row_words = 2 + (config.writes and config.given_writes)
    schedule = 4 * (row_words * config.most_rows + _MOST_WORKERS) + 80
    inbox = config.cluster * config.slice_bytes if config.cluster > 1 else 0
    return replace(config, shared_bytes=cached + partials + queries + 2 * size + schedule + inbox)
