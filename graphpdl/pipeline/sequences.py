"""A pipeline with a block table or a slot for each row, as one with one for each sequence.

All pure.
"""

from dataclasses import replace

import torch

from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.spec.schema import Declared

TABLES, SLOTS, STARTS = "block_tables", "slots", "query_starts"


def is_attention(call: Call) -> bool:
    return call.step.op.name == "attention"


def takes_sequences(call: Call) -> bool:
    """Whether it is one of our ops that can be told which rows are one sequence's."""
    return call.step.op.built_in and STARTS in call.step.op.kinds


def per_sequence(plan: Plan) -> list[str]:
    """The inputs that say where a sequence's cache or state lies."""
    given = {call.tensors[key] for call in plan.calls for key in _places_of(call)}
    inputs = plan.spec.inputs.items()
    return [name for name, one in inputs if one.batched and name in given | {TABLES}]


def why_no_query_starts(plan: Plan) -> str | None:
    """None if only ops that take sequences read those inputs, so that both forms agree."""
    inputs, places = plan.spec.inputs, {*per_sequence(plan)}
    if STARTS in {*inputs, *plan.weights, *plan.state}:
        return f"it declares its own {STARTS!r}"
    if not places or not any(map(takes_sequences, plan.calls)):
        return f"it has no attention over an input {TABLES!r} with a table for each row"
    if shown := sorted(places & {*plan.spec.outputs}):
        return f"{shown[0]!r} is one of its outputs"
    batched = {name for name, declared in inputs.items() if declared.batched}
    for call in plan.calls:
        uses = {key for key, name in call.tensors.items() if name in places}
        if uses != _places_of(call) or {*places, STARTS} & {*call.outs}:
            kind = "slot" if SLOTS in {*call.tensors, *call.tensors.values()} else "block table"
            return f"step {call.label!r} needs a {kind} for each row"
        if takes_sequences(call):
            if STARTS in {*call.tensors, *call.step.scalars}:
                return f"step {call.label!r} has its own {STARTS}"
            if call.tensors["positions"] not in batched:
                return f"step {call.label!r} takes positions that are not an input"
        batched -= {*call.outs}
    return None


def of_sequences(declared: Declared, sequences: int) -> Declared:
    return replace(declared, shape=(sequences, *declared.shape), batched=False, pad=None)


def with_query_starts(plan: Plan, sequences: int) -> Plan:
    """For a plan that `why_no_query_starts` passes. Its steps, and so its tunings, are kept."""
    inputs = plan.spec.inputs
    places = {name: of_sequences(inputs[name], sequences) for name in per_sequence(plan)}
    starts = Declared(STARTS, next(iter(places.values())).place, (sequences + 1,), torch.int64)
    calls = [
        replace(call, tensors=call.tensors | {STARTS: STARTS}) if takes_sequences(call) else call
        for call in plan.calls
    ]
    spec = replace(plan.spec, inputs=inputs | places | {STARTS: starts})
    return replace(plan, spec=spec, calls=calls)


def _places_of(call: Call) -> set[str]:
    return {TABLES, SLOTS} & {*call.tensors} if takes_sequences(call) else set()
