"""Refuses a split pipeline whose sums over the ranks would be wrong without any sign of it.

It goes by the file's marks, so it finds these mistakes with one rank too.
"""

from graphpdl.pipeline.execute import step_error
from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.registry import is_built_in

_SUMMED_OVER = ("columns", "experts")
# For each op: the weight whose shard makes its result partial, and what is added to the product.
_PRODUCTS = {
    "linear": ("weight", ("bias", "residual")),
    "moe": ("down", ("shared_down", "residual")),
}
_NEED_WHOLE_ROWS = {"linear": ("norm", "activation")}


def check_sums(plan: Plan) -> None:
    """A result is *partial* if it is this rank's part of a sum. A user's op may make it whole."""
    partial = {
        name
        for name, weight in plan.weights.items()
        if weight.shard is not None and weight.shard.along in _SUMMED_OVER
    }
    makers: dict[str | None, Call] = {}
    for call in plan.calls:
        makes_partial = is_built_in(call.step.op) and _check_call(call, plan, partial, makers)
        if call.out is not None:
            (partial.add if makes_partial else partial.discard)(call.out)
            makers[call.out] = call
    for name in partial.intersection(plan.spec.outputs):
        raise step_error(makers[name], _unsummed(f"the output {name!r}"))


def _check_call(call: Call, plan: Plan, partial: set[str], makers: dict[str | None, Call]) -> bool:
    """Returns whether its result is partial."""
    step, op = call.step, call.step.op.name
    if op == "all_reduce":
        maker = makers.get(name := call.tensors.get("x"))
        whole = maker is not None and maker.step.op.name in (*_PRODUCTS, op)
        if whole and name not in partial and plan.spec.dims.shares:
            raise step_error(
                call,
                f"every rank has all of {name!r}, so the sum would multiply it; shard the weight "
                "that makes it by columns or by experts, or leave this step out",
            )
        return False
    weight, addends = _PRODUCTS.get(op, (None, ()))
    is_partial = weight is not None and call.tensors.get(weight) in partial
    for key, name in call.tensors.items():
        if is_partial and key in addends:
            if name not in partial and key not in step.once:
                given = step.tensors[key].name
                raise step_error(call, f"every rank would add {key}; write {key}: once({given})")
        elif key in step.once and key in addends:
            raise step_error(call, f"only rank 0 would add {key}, as no sum follows; remove once()")
        elif name in partial and name not in plan.weights:
            raise step_error(call, _unsummed(f"{key} ({name!r})"))
    for key in _NEED_WHOLE_ROWS.get(op, ()) if is_partial else ():
        if key in call.tensors or step.scalars.get(key) is not None:
            raise step_error(call, f"{key} needs all the columns; shard the weight by rows")
    return is_partial


def _unsummed(what: str) -> str:
    return f"{what} is only one rank's part of a sum; add an all_reduce where it is made"
