"""The launches of a call with a table for each row, which is the form for decode."""

from dataclasses import dataclass, replace

import torch

from graphpdl.ops.attention.call import Call, Shape
from graphpdl.ops.attention.write import write_cache
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry

_CHUNK_KEYS = 16
_CTA_HEADS = 8
_RING_BYTES = 64 << 10
"""In flight for each CTA: enough for the full bandwidth, and it leaves half of the SM free."""
_MOST_STAGES = 4
_MOST_ROWS = 512
_MOST_WORKERS = 144
_MOST_FUSED_ROWS = 64
"""Rows of one sequence redo each other's cache writes; past this the writes get a launch."""
_TRIGGER_AFTER_LOADS = 4

TUNE = {
    "least": 32 << 10,
    "split": 128 << 10,
    "ahead": 1,
    "trigger": 4,
    "hint": 1,
    "regs": 112,
    "ctas": 0,
    "cluster": 0,
    "ring": _RING_BYTES,
    "row": 2,
}


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; attention/decode/shape.cuh explains them."""

    writes: bool
    shares: bool
    most_rows: int
    cluster: int = 1
    warps: int = 0
    stages: int = 0
    shared_bytes: int = 0
    ahead: int = 0
    hint: int = 0
    regs: int = 0
    row_cost: int = 0

    @property
    def cta_heads(self) -> int:
        return min(self.group, _CTA_HEADS)

    @property
    def teams(self) -> int:
        """The CTAs of one worker."""
        return self.kv_heads * ceil_div(self.group, _CTA_HEADS)

    @property
    def chunk_bytes(self) -> int:
        return 2 * _CHUNK_KEYS * self.format.row_bytes(self.size)

    @property
    def slice_bytes(self) -> int:
        return ceil_div(24 * ceil_div(self.cta_heads * self.size // 4, self.cluster), 16) * 16


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    rows = len(y)
    fused = call.write_cache and rows <= _MOST_FUSED_ROWS
    if call.write_cache and not fused:
        write_cache(call, scheduling)
    most_rows = _MOST_FUSED_ROWS if rows <= _MOST_FUSED_ROWS else _MOST_ROWS
    config = Config(**call.shape, writes=fused, shares=fused and rows > 1, most_rows=most_rows)
    chunks = ceil_div(min(call.context, call.window + _CHUNK_KEYS - 1), _CHUNK_KEYS)
    ctas = max(1, (TUNE["ctas"] or gpu.sm_count) // config.teams)
    most = 1 if chunks <= 8 else min(8, ctas // rows)
    cluster = TUNE["cluster"] or 1 << max(most, 1).bit_length() - 1
    config = _sized(replace(config, cluster=cluster))
    program = specialised("attention", "attention/decode/attention.cuh", config)

    least_share = cluster * ceil_div(TUNE["least"], config.chunk_bytes)
    split_cost = cluster * ceil_div(TUNE["split"], config.chunk_bytes)
    pieces = 1 if chunks <= least_share + split_cost else ceil_div(chunks, least_share)
    workers = max(1, min(ctas // cluster, rows * pieces, _MOST_WORKERS))
    places = config.teams * cluster * workers
    workspace = {
        "partials": y.new_empty(2 * places * config.slice_bytes // 4, dtype=torch.float32),
        "tickets": y.new_empty(places, dtype=torch.int64),
    }
    settings = {
        "window": call.window,
        "scale": call.score_scale,
        "least_share": least_share,
        "split_cost": split_cost,
        "trigger_phase": scheduling.trigger_phase,
    }
    if scheduling.overlap_ratio is None and pieces > 1:
        settings["trigger_phase"] = TUNE["trigger"]
    geometry = Geometry(
        (config.teams, workers * cluster, 1),
        (32 * config.warps, 1, 1),
        config.shared_bytes,
        (1, cluster, 1) if cluster > 1 else None,
    )
    step = min(_MOST_ROWS, (1 << 30) // chunks)  # The kernel sums their chunks in 32 bits.
    for first in range(0, rows, step):
        part, its_y = (call, y) if rows <= step else _rows_of(call, y, slice(first, first + step))
        results = {"y": its_y, "y_stride": y.stride(0), "rows": len(its_y)}
        arguments = part.head_arguments() | part.page_arguments() | workspace | settings | results
        program.launch(y.device, geometry, arguments, scheduling.pdl)


def _rows_of(call: Call, y: torch.Tensor, rows: slice) -> tuple[Call, torch.Tensor]:
    qkv, positions, tables = call.qkv[rows], call.positions[rows], call.block_tables[rows]
    return replace(call, qkv=qkv, positions=positions, block_tables=tables), y[rows]


def _sized(config: Config) -> Config:
    """Adds the warps, the stages, and the size of `Shared`, which the kernel asserts."""
    size, heads = config.size, config.cta_heads
    warps = 8 if size <= 128 else max(4, ceil_div(heads + 2, 2))  # A warp makes two large heads.
    stages = max(1, min(TUNE["ring"] // (warps * config.chunk_bytes), _MOST_STAGES))
    cached_rows = (warps * stages * 2 * _CHUNK_KEYS + 2) * (config.format.row_bytes(size) + 16)
    partials, queries = warps * heads * (size + 4) * 4, heads * (size + 8) * 2
    schedule = 4 * (2 * config.most_rows + _MOST_WORKERS) + 80
    inbox = config.cluster * config.slice_bytes if config.cluster > 1 else 0
    shared_bytes = cached_rows + partials + queries + 2 * size + schedule + inbox
    return replace(
        config,
        warps=warps,
        stages=stages,
        shared_bytes=shared_bytes,
        ahead=TUNE["ahead"],
        regs=TUNE["regs"],
        hint=TUNE["hint"],
        row_cost=TUNE["row"],
    )
