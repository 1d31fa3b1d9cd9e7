"""The launches of a call with `query_starts`: write and plan, attend, and merge."""

import math
from dataclasses import dataclass, fields, replace

import torch

from graphpdl.formats.fp8 import Fp8
from graphpdl.ops.attention.call import MOST_CONTEXT, Call, Shape
from graphpdl.ops.attention.write import Planning, write_cache
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import Gpu, clusters_held
from graphpdl.runtime.jit.program import Argument, Geometry
from graphpdl.runtime.tensor_map import BOX_BYTES, PagedMap

_THREADS, _HOPPER_THREADS, _MERGE_THREADS = 256, 384, 1024
_CTA_QUERIES = 128
_CUT_WORDS, _TILE_WORDS = 4, 8
_PARTIAL_EXTRA = 8
"""The floats of a partial after its values: the peak, the total and padding."""
_BOOKKEEPING_BYTES = 2048
"""Barriers, masks and RoPE's frequencies."""
_WIDEST_HELD = 192
"""Hopper keeps the queries of wider heads in shared memory."""
_LEAST_MULTICAST_KEYS = 64
"""Smaller boxes load more slowly by multicast, though a head of two parts gains at half as many."""
_QUERIES_TO_HIDE_A_DECODE = 4096
"""A pair of CTAs saves a prompt a twentieth of its time, but one of them idles through a decode."""


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; attention/prefill/tiles.cuh explains them."""

    keys: int
    cluster: int
    windowed: bool
    shared_bytes: int


@dataclass(frozen=True)
class HopperConfig(Config):
    box_keys: int
    stages: int
    stores_queries: bool


@dataclass(frozen=True)
class MergeConfig:
    size: int
    kv_heads: int
    group: int
    cluster: int
    has_sinks: bool
    wide_sinks: bool
    gated: bool


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    shape = _attending(Shape(**call.shape))
    # Hopper's kernel has no room to widen an FP8 head of two parts.
    takes_wgmma = gpu.is_hopper and not (shape.parts > 1 and shape.format is Fp8)
    config = _for_hopper(call, shape) if takes_wgmma else _portable(call, shape)
    cluster, workers = config.cluster, clusters_held(config.cluster, gpu.sm_count, gpu)
    tile_queries = _CTA_QUERIES // config.parts * cluster
    most_tiles = len(y) * config.group // tile_queries + len(call.block_tables)
    plan = y.new_empty((workers + 1) * _CUT_WORDS + most_tiles * _TILE_WORDS, dtype=torch.int32)
    positions = y.new_empty(len(y), dtype=torch.int32)
    partials = y.new_empty(
        (2 * workers, tile_queries, config.size + _PARTIAL_EXTRA), dtype=torch.float32
    )
    write_cache(call, scheduling, gpu, Planning(plan, workers, cluster, config.keys, positions, y))

    softmax = call.softmax_arguments()
    common: dict[str, Argument] = {
        "plan": plan,
        "positions": positions,
        "partials": partials,
        "y": y,
        "y_stride": y.stride(0),
        "triggers": scheduling.triggers,
        "sinks": softmax["sinks"],
        "gates": call.qkv if call.gated else None,
        "gate_stride": call.qkv.stride(0),
    }
    offered = {**call.head_arguments(), **call.page_arguments(), **softmax, **common}
    if config.parts > 1:
        offered |= {"qkv": y, "qkv_stride": y.stride(0)}
    header, threads = "attention/prefill/attention.cuh", _THREADS
    if isinstance(config, HopperConfig):
        header, threads = "attention/sm90/prefill.cuh", _HOPPER_THREADS
        offered["k_cache"] = PagedMap(call.k_cache, config.box_keys)
        offered["v_cache"] = PagedMap(call.v_cache, config.box_keys)
    attend = specialised("attention_prefill", header, config)
    geometry = Geometry(
        (workers * cluster, 1, 1),
        (threads, 1, 1),
        config.shared_bytes,
        (cluster, 1, 1) if cluster > 1 else None,
    )
    arguments = {name: offered[name] for name in attend.parameter_names}
    attend.launch(y.device, geometry, arguments, scheduling.pdl)

    merge = MergeConfig(**{each.name: getattr(config, each.name) for each in fields(MergeConfig)})
    specialised("attention_merge", "attention/prefill/merge.cuh", merge).launch(
        y.device, Geometry((workers, cluster, 1), (_MERGE_THREADS, 1, 1)), common, scheduling.pdl
    )


def _attending(shape: Shape) -> Shape:
    """The first launch makes the keys and values, and queries that have two parts too."""
    shape = replace(shape, v_norm=False, k_equals_v=False)
    return shape if shape.parts == 1 else replace(shape, q_norm=False, k_norm=False, rotates=False)


def _portable(call: Call, shape: Shape) -> Config:
    """A step takes 32 KB at most, so that the three of `Shared` fit every card."""
    keys = 128 if shape.size <= 64 else 64 if shape.size <= 128 else 32 // shape.parts
    wide, narrow = (max(32, next_power_of_two(shape.size * width)) for width in (2, 1))
    key_bytes = 2 * (wide + narrow) if shape.format is Fp8 else 3 * wide
    return Config(
        **vars(shape),
        keys=keys,
        cluster=1,
        windowed=call.window < MOST_CONTEXT,
        shared_bytes=2 * keys * key_bytes + _BOOKKEEPING_BYTES,
    )


def _for_hopper(call: Call, shape: Shape) -> HopperConfig:
    keys, stages = _ring(shape)
    box_keys = math.gcd(shape.page, keys)
    config = HopperConfig(
        **vars(shape),
        keys=keys,
        box_keys=box_keys,
        cluster=_cluster(shape, len(call.qkv), len(call.block_tables), box_keys),
        windowed=call.window < MOST_CONTEXT,
        stages=stages,
        stores_queries=shape.size > _WIDEST_HELD,
        shared_bytes=0,
    )
    return replace(config, shared_bytes=_shared_bytes(config))


def _ring(shape: Shape) -> tuple[int, int]:
    """The keys of a step, and the steps that the operands hold.

    Wider heads leave fewer registers for scores, and the widest less shared memory.
    """
    if shape.size <= _WIDEST_HELD:
        return 128 if shape.size <= 128 else 64, 2 if shape.format is Fp8 else 3
    return 32 if shape.format is Fp8 or shape.parts > 1 else 64, 2


def _cluster(shape: Shape, rows: int, sequences: int, box_keys: int) -> int:
    """Two CTAs share their loads if that pays even should all sequences but one be decodes."""
    enough = rows * shape.group > _CTA_QUERIES + (sequences - 1) * _QUERIES_TO_HIDE_A_DECODE
    return 2 if enough and box_keys * shape.parts >= _LEAST_MULTICAST_KEYS else 1


def _shared_bytes(config: HopperConfig) -> int:
    """Room for `Shared` in attention/sm90/shape.cuh, which the kernel asserts."""
    wide, narrow = (ceil_div(config.size * width, BOX_BYTES) for width in (2, 1))
    panels = config.stages * wide + 3 * narrow * (config.format is Fp8)
    queries = config.stores_queries * _CTA_QUERIES // config.parts * wide * BOX_BYTES
    meetings = (config.parts > 1) * (_CTA_QUERIES * config.keys * 4 + _BOOKKEEPING_BYTES)
    return 2 * panels * config.keys * BOX_BYTES + queries + meetings + _BOOKKEEPING_BYTES
