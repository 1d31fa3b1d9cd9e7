"""The launches of `moe`: the router's, and the two that stream a few tokens' experts."""

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.dispatch import specialised, takes_wgmma
from graphpdl.ops.epilogue import result_arguments
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.moe import gemv, grouped, heuristics, shared
from graphpdl.ops.moe.block import Block, Scored, Stack, stacks_of
from graphpdl.ops.moe.heuristics import CHUNK_ROWS, Routing
from graphpdl.ops.moe.routing import Choices, Router
from graphpdl.ops.rmsnorm import rmsnorm
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument
from graphpdl.runtime.launches import note_choice
from graphpdl.runtime.read_only import data_of
from graphpdl.runtime.tensor_map import TensorMap


def launch(
    out: torch.Tensor, scheduling: Scheduling, gpu: Gpu, x: torch.Tensor, block: Block
) -> None:
    stacks, routing = stacks_of(block), _routing_of(block)
    products = gemv.plan(block, stacks, routing, gpu)
    residual = block.residual
    if block.shared is not None and products is None:
        residual = shared.launch(block, block.shared, scheduling, gpu)
    if isinstance(block.routing, Router):
        scored = _score(block, block.routing, routing, scheduling, gpu)
    else:
        scored = _take_choices(block, block.routing, routing, scheduling)
    expert_bytes = sum(stack.matrices.nbytes for stack in stacks)
    if products is not None:
        gemv.launch(scored, block, products, out, scheduling)
    elif takes_wgmma(gpu, block.gate_up, block.down) and heuristics.streams(
        len(block.x), routing, expert_bytes
    ):
        _stream(scored, stacks, residual, out, scheduling, gpu)
    else:
        grouped.launch(scored, stacks, residual, out, scheduling, gpu)
    for stack in (block.gate_up, block.down, block.gate_up_bias, block.down_bias):
        if stack is not None:
            note_choice(stack, scored.choices.ids)


def _routing_of(block: Block) -> Routing:
    experts, given = block.down.shape[0], block.routing
    if isinstance(given, Choices):
        wide_ids = given.ids.dtype == torch.int64
        return Routing(experts=experts, ranked=experts, top_k=given.ids.shape[1], wide_ids=wide_ids)
    rule = given.rule
    return Routing(
        experts=experts,
        ranked=given.matrix.shape[0],
        top_k=rule.top_k,
        first_expert=given.first_expert,
        routed=True,
        sigmoid=rule.sigmoid,
        renormalize=rule.renormalize,
        bias=given.bias is not None,
        groups=rule.groups,
        top_groups=rule.top_groups,
        scales_experts=given.expert_scales is not None,
    )


def _score(
    block: Block, router: Router, routing: Routing, scheduling: Scheduling, gpu: Gpu
) -> Scored:
    x, matrix = as_rows(block.x, vectors=True), as_dense(router.matrix)
    gains = [as_dense(each) for each in (router.norm, block.norm) if each is not None]
    gain, experts_gain = (*gains, None, None)[:2]
    (tokens, hidden), experts, rule = x.shape, matrix.shape[0], router.rule
    normed = None if gain is None else x.new_empty(x.shape)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    bias, logit_bias, expert_scales = map(
        _as_float32, (router.bias, router.logit_bias, router.expert_scales)
    )
    early = scheduling.prefetches and not any(
        isinstance(weight, torch.Tensor) for weight in (matrix, *gains, logit_bias)
    )
    problem = heuristics.Logits(
        hidden=hidden,
        experts=experts,
        norm=gain is not None,
        own_norm=experts_gain is not None,
        scaled=router.logit_scale != 1,
        bias=logit_bias is not None,
    )
    config, geometry = heuristics.plan_router(tokens, problem, gpu.sm_count)
    specialised(f"moe_{config.kernel}", f"moe/{config.kernel}.cuh", config).launch(
        x.device,
        geometry,
        {
            "x": x,
            "x_stride": x.stride(0),
            **({"tokens": tokens} if config.kernel == "logits" else {}),
            "router": matrix,
            "gain": gain,
            "eps": block.eps,
            "normed": normed,
            "logits": logits,
            "early": early,
            "triggers": scheduling.triggers,
            "experts_gain": experts_gain,
            "scale": router.logit_scale,
            "bias": logit_bias,
        },
        scheduling.pdl,
    )
    ids = x.new_empty(tokens, rule.top_k, dtype=torch.int32)
    choices = Choices(ids, torch.empty_like(ids, dtype=torch.float32))
    rows = x if normed is None or block.norm is None else normed
    return Scored(rows, choices, routing, logits, bias, rule.scale, expert_scales)


def _take_choices(block: Block, given: Choices, routing: Routing, scheduling: Scheduling) -> Scored:
    choices = Choices(given.ids.contiguous(), given.weights.float().contiguous())
    rows = block.x
    if block.norm is not None:
        rows = rmsnorm(
            rows, block.norm, block.eps, pdl=scheduling.pdl, overlap_ratio=scheduling.overlap_ratio
        )
    return Scored(as_rows(rows, vectors=True), choices, routing)


def _stream(
    scored: Scored,
    stacks: tuple[Stack, Stack],
    residual: torch.Tensor | None,
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
) -> None:
    rows, routing, (gate_up, down) = scored.rows, scored.routing, stacks
    ids, weights, tokens = scored.choices.ids, scored.choices.weights, len(rows)
    residual = None if residual is None else as_rows(residual, vectors=False)
    inner = rows.new_empty(ids.numel(), down.matrices.columns)

    config = heuristics.plan_stream(gate_up.matrices, routing, tokens, gpu.sm_count)
    arguments: dict[str, Argument] = {
        "gate_up": TensorMap(gate_up.weight, CHUNK_ROWS // config.activation.halves),
        "scales": gate_up.scales,
        "x": rows,
        "x_stride": rows.stride(0),
        "tokens": tokens,
        **scored.routing_arguments,
        "inner": inner,
        "pacing": heuristics.pace(config, scheduling, early_weight=False),
        "biases": gate_up.bias,
    }
    specialised("moe_gate_up", "moe/gate_up.cuh", config).launch(
        rows.device, config.geometry, arguments, scheduling.pdl, gate_up.most_bytes(ids)
    )

    early_weight = isinstance(down.weight, Weight)
    config = heuristics.plan_stream(down.matrices, routing.given(), tokens, gpu.sm_count)
    with rows_to_write(out, False, [down.weight, down.bias, ids, weights], in_place=residual) as y:
        arguments = {
            "down": TensorMap(down.weight, CHUNK_ROWS),
            "scales": down.scales,
            "inner": inner,
            "tokens": tokens,
            "ids": ids,
            "weights": weights,
            **result_arguments(y, residual),
            "pacing": heuristics.pace(config, scheduling, early_weight),
            "biases": down.bias,
        }
        specialised("moe_down", "moe/down.cuh", config).launch(
            rows.device, config.geometry, arguments, scheduling.pdl, down.most_bytes(ids)
        )


def _as_float32(vector: Weight | torch.Tensor | None) -> Weight | torch.Tensor | None:
    if vector is None:
        return None
    return as_dense(vector if vector.dtype == torch.float32 else data_of(vector).float())
