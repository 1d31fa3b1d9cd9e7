"""The launches of `moe` that sort choices by expert: for many tokens, or on portable kernels."""

from dataclasses import dataclass

import torch

from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops import gemm
from graphpdl.ops.dispatch import specialised, takes_wgmma
from graphpdl.ops.epilogue import Epilogue, result_arguments
from graphpdl.ops.gemm.quantize import quantize_rows
from graphpdl.ops.layout import as_rows, rows_to_write
from graphpdl.ops.linear import portable, unpack
from graphpdl.ops.moe import heuristics
from graphpdl.ops.moe.block import Scored, Stack
from graphpdl.ops.moe.heuristics import RUN_ROWS, TILE_OUTPUTS
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry
from graphpdl.runtime.tensor_map import TensorMap

_CHOOSE_WARPS = 4
_COMBINE_THREADS = 256


@dataclass(frozen=True)
class _SortConfig:
    experts: int
    top_k: int
    wide_ids: bool
    alignment: int
    warps: int


@dataclass(frozen=True)
class _CombineConfig:
    hidden: int
    top_k: int


@dataclass(frozen=True, eq=False)
class _Sorted:
    """What moe/sort.cuh writes."""

    alignment: int
    groups: torch.Tensor
    sources: torch.Tensor
    places: torch.Tensor
    progress: torch.Tensor


def launch(
    scored: Scored,
    stacks: tuple[Stack, Stack],
    residual: torch.Tensor | None,
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
) -> None:
    if scored.logits is not None:
        _choose(scored, scheduling)
    is_portable = not all(_meets_wgmma(stack, scored, gpu) for stack in stacks)
    plan = heuristics.plan_portable_rows if is_portable else heuristics.plan_rows
    layout = _sort(scored, *plan(len(scored.rows), scored.routing), scheduling)
    if is_portable:
        results = _portable_products(scored, layout, stacks, scheduling, gpu)
    elif layout.alignment == RUN_ROWS:
        results = _fused_products(scored, layout, *stacks, scheduling, gpu)
    else:
        results = _grouped_gemms(scored, layout, stacks, scheduling)
    _combine(scored, results, layout, residual, out, scheduling)


def _meets_wgmma(stack: Stack, scored: Scored, gpu: Gpu) -> bool:
    """As it lies, or as a copy in bf16."""
    packed = packed_of(stack.weight)
    if gpu.is_hopper and isinstance(packed, Nibbles) and packed.order is None:
        return heuristics.unpacks(len(scored.rows), scored.routing, stack.matrices)
    return takes_wgmma(gpu, packed)


def _choose(scored: Scored, scheduling: Scheduling) -> None:
    tokens = len(scored.rows)
    specialised("moe_choose", "moe/choose.cuh", scored.routing).launch(
        scored.rows.device,
        Geometry((ceil_div(tokens, _CHOOSE_WARPS), 1, 1), (32 * _CHOOSE_WARPS, 1, 1)),
        {**scored.routing_arguments, "tokens": tokens, "triggers": scheduling.triggers},
        scheduling.pdl,
    )


def _sort(scored: Scored, alignment: int, rows: int, scheduling: Scheduling) -> _Sorted:
    routing, ids = scored.routing, scored.choices.ids
    groups, sources, places, progress = (
        ids.new_empty(size, dtype=torch.int32)
        for size in (rows, rows, ids.numel(), 2 + rows // alignment)
    )
    warps = heuristics.sort_warps(len(ids), routing.top_k)
    config = _SortConfig(routing.experts, routing.top_k, routing.wide_ids, alignment, warps)
    specialised("moe_sort", "moe/sort.cuh", config).launch(
        ids.device,
        Geometry((routing.experts, 1, 1), (32 * config.warps, 1, 1)),
        {
            "ids": ids,
            "pairs": ids.numel(),
            "rows": rows,
            "groups": groups,
            "sources": sources,
            "places": places,
            "progress": progress,
            "triggers": scheduling.triggers,
        },
        scheduling.pdl,
    )
    return _Sorted(alignment, groups, sources, places, progress)


def _fused_products(
    scored: Scored, layout: _Sorted, gate_up: Stack, down: Stack, scheduling: Scheduling, gpu: Gpu
) -> torch.Tensor:
    device, ids, rows = scored.rows.device, scored.choices.ids, len(layout.groups)
    x, _ = quantize_rows(scored.rows, gate_up.matrices.format, scheduling=scheduling)
    inner = down.matrices.format.operand().empty_rows(rows, down.matrices.columns, device)
    results = scored.rows.new_empty(rows, down.matrices.rows)
    config = heuristics.TileConfig(gate_up.matrices, down.matrices)
    early_bytes = gate_up.matrices.nbytes * scored.routing.experts
    specialised("moe_experts", "moe/sm90/experts.cuh", config).launch(
        device,
        config.geometry(gpu.sm_count),
        {
            "gate_up": TensorMap(gate_up.weight, TILE_OUTPUTS),
            "gate_up_values": gate_up.weight,
            "gate_up_scales": gate_up.scales,
            "down": TensorMap(down.weight, TILE_OUTPUTS),
            "down_scales": down.scales,
            "x": x.values,
            "x_row_bytes": x.values.stride(0) * x.values.itemsize,
            "x_scales": x.scales,
            "x_scale_pitch": 0 if x.scales is None else x.scales.stride(1),
            "groups": layout.groups,
            "sources": layout.sources,
            "progress": layout.progress,
            "inner": inner.values,
            "inner_scales": inner.scales,
            "inner_scale_pitch": 0 if inner.scales is None else inner.scales.stride(1),
            "results": results,
            "pacing": heuristics.pace_tiles(early_bytes, scheduling, gpu.sm_count),
            "gate_up_bias": gate_up.bias,
            "down_bias": down.bias,
        },
        scheduling.pdl,
        gate_up.most_bytes(ids) + down.most_bytes(ids),
    )
    return results


def _grouped_gemms(
    scored: Scored, layout: _Sorted, stacks: tuple[Stack, Stack], scheduling: Scheduling
) -> torch.Tensor:
    rows = scored.rows
    typical = heuristics.typical_rows(len(rows), scored.routing)
    for stack, sources in zip(stacks, (layout.sources, None), strict=True):
        a, _ = quantize_rows(rows, stack.matrices.format, sources=sources, scheduling=scheduling)
        epilogue = Epilogue(stack.matrices.activation, stack.bias)
        rows = gemm.contiguous(
            a,
            _for_wgmma(stack.weight, scheduling),
            layout.groups,
            layout.alignment,
            epilogue,
            tiled_for=typical,
            scheduling=scheduling,
        )
    return rows


def _for_wgmma(weight: Weight | torch.Tensor, scheduling: Scheduling) -> Weight | torch.Tensor:
    if isinstance(weight, Weight) and not packed_of(weight).has_gemms:
        return unpack.unpacked(weight, scheduling)
    return weight


def _portable_products(
    scored: Scored, layout: _Sorted, stacks: tuple[Stack, Stack], scheduling: Scheduling, gpu: Gpu
) -> torch.Tensor:
    rows, load = scored.rows, heuristics.portable_load(len(scored.rows), scored.routing)
    for stack, sources in zip(stacks, (layout.sources, None), strict=True):
        packed, activation = packed_of(stack.weight), stack.matrices.activation
        if isinstance(packed, Nibbles) and packed.order is not None:
            rows, sources = _in_act_order(rows, sources, packed.order, layout), None
        size = stack.most_bytes(scored.choices.ids)
        grouped = portable.Grouped(load, layout.groups, sources, stack.matrices.is_down, size)
        y = rows.new_empty(len(layout.groups), stack.matrices.rows // activation.halves)
        epilogue = Epilogue(activation, stack.bias)
        portable.launch(y, scheduling, gpu, rows, stack.weight, epilogue, grouped=grouped)
        rows = y
    return rows


def _in_act_order(
    rows: torch.Tensor, sources: torch.Tensor | None, order: torch.Tensor, layout: _Sorted
) -> torch.Tensor:
    """The sorted rows, with their columns as each block's expert stores them."""
    rows = rows.detach() if sources is None else rows.detach()[sources.clamp(min=0)]
    blocks = rows.unflatten(0, (-1, layout.alignment))
    columns = order[layout.groups[:: layout.alignment].clamp(min=0)].long()
    return blocks.gather(2, columns[:, None].expand_as(blocks)).flatten(0, 1)


def _combine(
    scored: Scored,
    results: torch.Tensor,
    layout: _Sorted,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    scheduling: Scheduling,
) -> None:
    (tokens, hidden), weights = scored.rows.shape, scored.choices.weights
    residual = None if residual is None else as_rows(residual, vectors=True)
    config = _CombineConfig(hidden, scored.routing.top_k)
    with rows_to_write(out, True, [weights], in_place=residual) as y:
        specialised("moe_combine", "moe/combine.cuh", config).launch(
            results.device,
            Geometry((tokens, 1, 1), (_COMBINE_THREADS, 1, 1)),
            {
                "results": results,
                "places": layout.places,
                "weights": weights,
                **result_arguments(y, residual),
                "triggers": scheduling.triggers,
            },
            scheduling.pdl,
        )
