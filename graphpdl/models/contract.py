"""What `Decoder` asks of a pipeline."""

import torch

from graphpdl.errors import PipelineError
from graphpdl.pipeline.plan import Plan

_DIMS = ("context", "block_size", "table", "blocks", "vocab")


def require_whole_logits(plan: Plan, logits: torch.Tensor) -> torch.Tensor:
    """Ranks that sampled from their own columns would each go their own way."""
    columns, vocab = logits.shape[-1], plan.spec.dims.fixed["vocab"]
    if columns < vocab and plan.spec.ranks.count > 1:
        raise PipelineError(
            f"{plan.spec.name} gives a rank {columns} of the {vocab} logits; end it with an "
            "all_gather step, as in llama.yaml"
        )
    return logits


def require_model(plan: Plan) -> None:
    spec, dims = plan.spec, plan.spec.dims.fixed

    def refuse(problem: str) -> PipelineError:
        return PipelineError(f"{spec.name} is no model for Decoder: {problem}, as in llama.yaml")

    if spec.dims.bucketed != "tokens":
        raise refuse("it needs buckets in the dim 'tokens'")
    if missing := [name for name in _DIMS if name not in dims]:
        raise refuse(f"it needs the dims {', '.join(missing)}")
    row_shapes = {"ids": (), "positions": (), "block_tables": (dims["table"],)}
    if row_shapes != {
        name: one.batched and one.dtype == torch.int64 and one.shape
        for name, one in spec.inputs.items()
    }:
        raise refuse(
            "its inputs must be ids [tokens], positions [tokens] and "
            "block_tables [tokens, table], all int64"
        )
    if "logits" not in spec.outputs:
        raise refuse("it needs the output 'logits'")
    if (room := dims["table"] * dims["block_size"]) < dims["context"]:
        raise refuse(f"table * block_size is {room}; it must cover the context, {dims['context']}")
    if dims["blocks"] < (least := spec.dims.buckets[-1] * dims["table"]):
        raise refuse(
            f"blocks is {dims['blocks']}; it must be max(tokens) * table, {least}, or more"
        )
