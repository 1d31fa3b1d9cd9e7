"""A pipeline with a block table for each row, as one with a table for each sequence. All pure."""

from dataclasses import replace

import torch

from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.spec.schema import Declared

TABLES, STARTS = "block_tables", "query_starts"


def is_attention(call: Call) -> bool:
    return call.step.op.name == "attention"


def why_no_query_starts(plan: Plan) -> str | None:
    """None if only `attention` reads the tables, so that both forms compute the same."""
    inputs = plan.spec.inputs
    if STARTS in {*inputs, *plan.weights, *plan.state}:
        return f"it declares its own {STARTS!r}"
    batched = {name for name, declared in inputs.items() if declared.batched}
    if TABLES not in batched or not any(map(is_attention, plan.calls)):
        return f"it has no attention over an input {TABLES!r} with a table for each row"
    if TABLES in plan.spec.outputs:
        return f"{TABLES!r} is one of its outputs"
    for call in plan.calls:
        uses = [key for key, name in call.tensors.items() if name == TABLES]
        if uses != [TABLES] * is_attention(call) or {TABLES, STARTS} & {*call.outs}:
            return f"step {call.label!r} needs a block table for each row"
        if is_attention(call):
            if STARTS in {*call.tensors, *call.step.scalars}:
                return f"step {call.label!r} has its own {STARTS}"
            if call.tensors["positions"] not in batched:
                return f"step {call.label!r} takes positions that are not an input"
        batched -= {*call.outs}
    return None


def tables_of(declared: Declared, sequences: int) -> Declared:
    return replace(declared, shape=(sequences, *declared.shape), batched=False, pad=None)


def with_query_starts(plan: Plan, sequences: int) -> Plan:
    """For a plan that `why_no_query_starts` passes. Its steps, and so its tunings, are kept."""
    tables = plan.spec.inputs[TABLES]
    inputs = plan.spec.inputs | {
        TABLES: tables_of(tables, sequences),
        STARTS: Declared(STARTS, tables.place, (sequences + 1,), torch.int64),
    }
    calls = [
        replace(call, tensors=call.tensors | {STARTS: STARTS}) if is_attention(call) else call
        for call in plan.calls
    ]
    return replace(plan, spec=replace(plan.spec, inputs=inputs), calls=calls)
