"""The launches of a call with `query_starts`: prepare each chunk, scan them, and finish."""

from dataclasses import dataclass

import torch

from graphpdl.ops.dispatch import choose, specialised
from graphpdl.ops.gated_delta.call import Call, Shape
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, Geometry

_CHUNK = 32
_RECORD_BYTES = 2 * 2 * _CHUNK * _CHUNK + 5 * 4 * _CHUNK
"""Of `Record` in gated_delta/chunks.cuh."""
_STAGES = 3
_PREPARE_THREADS, _FINISH_THREADS = 128, 128
_WARP_COLUMNS = 16


@dataclass(frozen=True)
class Config(Shape):
    wide_starts: bool
    threads: int


@dataclass(frozen=True)
class PrepareConfig(Config):
    least_ctas: int
    """On an SM. With four, ptxas spills on some other cards."""


@dataclass(frozen=True)
class ScanConfig(Config):
    stages: int
    shared_bytes: int


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    assert call.query_starts is not None
    shape, sequences = call.shape, len(call.slots)
    chunks = len(y) // _CHUNK + sequences
    offered: dict[str, Argument] = {
        **call.arguments(),
        "convolved": y.new_empty(chunks, call.conv_state.shape[2], _CHUNK),
        "records": y.new_empty(chunks, shape.heads, _RECORD_BYTES, dtype=torch.uint8),
        "y": y,
        "y_stride": y.stride(0),
        "triggers": scheduling.triggers,
    }

    def run(name: str, config: Config, ctas: int, shared_bytes: int = 0) -> None:
        kernel = specialised(f"gated_delta_{name}", f"gated_delta/{name}.cuh", config)
        geometry = Geometry((ctas, 1, 1), (config.threads, 1, 1), shared_bytes)
        arguments = {key: offered[key] for key in kernel.parameter_names}
        kernel.launch(y.device, geometry, arguments, scheduling.pdl)

    common = vars(shape) | {"wide_starts": call.query_starts.dtype == torch.int64}
    warps = _scan_warps(shape, sequences, gpu)
    columns = warps * _WARP_COLUMNS
    ring_bytes = _STAGES * (2 * _CHUNK * (2 * shape.key_size + columns) + _RECORD_BYTES)
    scan = ScanConfig(**common, threads=32 * warps, stages=_STAGES, shared_bytes=ring_bytes)
    prepare = PrepareConfig(**common, threads=_PREPARE_THREADS, least_ctas=3 + gpu.is_hopper)
    run("prepare", prepare, chunks * shape.key_heads)
    run("scan", scan, sequences * shape.heads * shape.value_size // columns, ring_bytes)
    run("finish", Config(**common, threads=_FINISH_THREADS), len(y))


def _scan_warps(shape: Shape, sequences: int, gpu: Gpu) -> int:
    """Of a CTA. Fewer spread a prompt over more SMs, which each read its keys and queries."""
    warps = shape.value_size // _WARP_COLUMNS
    has_room = sequences * shape.heads * warps <= 2 * gpu.sm_count
    counts = (2, 4, 1, 8) if has_room else (4, 2, 1, 8)
    return choose("scan_warps", {count: count for count in counts if warps % count == 0})
