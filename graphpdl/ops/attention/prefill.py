"""The launches of a call with `query_starts`: write and plan, attend, and merge."""

import math
from dataclasses import dataclass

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
_LEAST_MULTICAST_KEYS = 64
"""Smaller boxes load more slowly by multicast."""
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


@dataclass(frozen=True)
class MergeConfig:
    size: int
    kv_heads: int
    group: int
    cluster: int


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    config = _for_hopper(call) if gpu.is_hopper else _portable(call)
    cluster, workers = config.cluster, clusters_held(config.cluster, gpu.sm_count, gpu)
    tile_queries = _CTA_QUERIES * cluster
    most_tiles = len(y) * config.group // tile_queries + len(call.block_tables)
    plan = y.new_empty((workers + 1) * _CUT_WORDS + most_tiles * _TILE_WORDS, dtype=torch.int32)
    positions = y.new_empty(len(y), dtype=torch.int32)
    partials = y.new_empty(
        (2 * workers, tile_queries, config.size + _PARTIAL_EXTRA), dtype=torch.float32
    )
    write_cache(call, scheduling, gpu, Planning(plan, workers, cluster, config.keys, positions, y))

    common: dict[str, Argument] = {
        "plan": plan,
        "positions": positions,
        "partials": partials,
        "y": y,
        "y_stride": y.stride(0),
        "triggers": scheduling.triggers,
    }
    offered = {
        **call.head_arguments(),
        **call.page_arguments(),
        **common,
        "window": call.window,
        "scale": call.score_scale,
    }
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

    merge = MergeConfig(config.size, config.kv_heads, config.group, cluster)
    specialised("attention_merge", "attention/prefill/merge.cuh", merge).launch(
        y.device, Geometry((workers, cluster, 1), (_MERGE_THREADS, 1, 1)), common, scheduling.pdl
    )


def _portable(call: Call) -> Config:
    """A step takes 32 KB at most, so that the three of `Shared` fit every card."""
    shape = Shape(**call.shape)
    keys = 128 if shape.size <= 64 else 64 if shape.size <= 128 else 32
    wide, narrow = (max(32, next_power_of_two(shape.size * width)) for width in (2, 1))
    key_bytes = 2 * (wide + narrow) if shape.format is Fp8 else 3 * wide
    return Config(
        **call.shape,
        keys=keys,
        cluster=1,
        windowed=call.window < MOST_CONTEXT,
        shared_bytes=2 * keys * key_bytes + _BOOKKEEPING_BYTES,
    )


def _for_hopper(call: Call) -> HopperConfig:
    shape = Shape(**call.shape)
    # Wider heads leave fewer registers for scores.
    keys = 128 if shape.size <= 128 else 64 if shape.size <= 192 else 32
    box_keys = math.gcd(shape.page, keys)
    return HopperConfig(
        **call.shape,
        keys=keys,
        box_keys=box_keys,
        cluster=_cluster(len(call.qkv) * shape.group, len(call.block_tables), box_keys),
        windowed=call.window < MOST_CONTEXT,
        shared_bytes=_shared_bytes(shape, keys),
    )


def _cluster(queries: int, sequences: int, box_keys: int) -> int:
    """Two CTAs share their loads if that pays even should all sequences but one be decodes."""
    enough = queries > _CTA_QUERIES + (sequences - 1) * _QUERIES_TO_HIDE_A_DECODE
    return 2 if enough and box_keys >= _LEAST_MULTICAST_KEYS else 1


def _shared_bytes(shape: Shape, keys: int) -> int:
    """Room for `Shared` in attention/sm90/shape.cuh, which the kernel asserts."""
    wide, narrow = (ceil_div(shape.size * width, BOX_BYTES) for width in (2, 1))
    panels = 2 * wide + 3 * narrow if shape.format is Fp8 else 3 * wide
    return 2 * panels * keys * BOX_BYTES + _BOOKKEEPING_BYTES
