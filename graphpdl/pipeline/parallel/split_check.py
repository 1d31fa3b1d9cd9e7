"""Refuses a split pipeline whose results would be wrong without any sign of it.

It goes by the file's marks, so it finds most such mistakes with one rank too. It also finds the
sums that are safe in place.
"""

import itertools
from dataclasses import replace

from graphpdl.ops.collectives import Collectives
from graphpdl.ops.epilogue import ACTIVATIONS
from graphpdl.ops.linear import COLUMN_MULTIPLE
from graphpdl.pipeline.execute import step_error, with_steps
from graphpdl.pipeline.parallel.split import Shard
from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.registry import is_built_in

_EXPERT_BIASES = ("gate_up_bias", "down_bias")
# The arguments that may be sharded, of which the first makes the product; and those added to it.
_SHARDABLE = {
    "linear": ("weight", "bias"),
    "moe": ("down", "gate_up", "shared_down", "shared_gate_up", *_EXPERT_BIASES),
}
_PRODUCT_AXES = {"linear": ("rows", "columns"), "moe": ("experts", "columns", "rows")}
_ADDENDS = {"linear": ("bias", "residual"), "moe": ("shared_down", "shared_gate_up", "residual")}
# The weights whose products meet the activation, and the activation of a step that names none.
_ACTIVATED = {"linear": (("weight",), None), "moe": (("gate_up", "shared_gate_up"), "swiglu")}


def check_split(plan: Plan) -> None:
    if not plan.spec.dims.shares:
        return
    checker = _Checker(plan)
    for call in plan.calls:
        checker.visit(call)
        _require_aligned(plan, call)
    if unsummed := [name for name in plan.spec.outputs if name in checker.partial]:
        raise step_error(checker.makers[unsummed[0]], _unsummed(f"the output {unsummed[0]!r}"))


def _require_aligned(plan: Plan, call: Call) -> None:
    """The op would refuse it too, but after the download, and with no word of ranks."""
    for key in _SHARDABLE.get(call.step.op.name, ()):
        weight = plan.weights.get(call.tensors.get(key, ""))
        if weight is None or weight.shard is None or weight.shard.along != "columns":
            continue
        (whole, own), count = (weight.shape[-1], weight.own_shape[-1]), plan.spec.ranks.count
        if own % COLUMN_MULTIPLE and not whole % COLUMN_MULTIPLE:
            raise step_error(
                call,
                f"{count} ranks would each get {own} of the {whole} columns of {weight.name!r}, "
                f"and need a multiple of {COLUMN_MULTIPLE}; use a number of ranks that divides "
                f"{whole // COLUMN_MULTIPLE}",
            )


def with_sums_in_place(plan: Plan) -> Plan:
    """An all_reduce needs no copy if, in every round, it replaces a result that was just made."""
    sums = {call.step for call in plan.calls if call.step.op.name == "all_reduce"}
    for before, call in itertools.pairwise([None, *plan.calls]):
        if call is not None and not _replaces_product(call, before):
            sums.discard(call.step)
    function = Collectives(plan.spec.ranks).all_reduce_in_place
    return with_steps(plan, {s: replace(s, op=replace(s.op, function=function)) for s in sums})


def _replaces_product(call: Call, before: Call | None) -> bool:
    if before is None or before.step.op.name not in _ADDENDS or before.states:
        return False
    return (call.tensors.get("x"),) == call.outs == before.outs


class _Checker:
    """A result is *partial* if it is this rank's part of a sum. A user's op may make anything."""

    def __init__(self, plan: Plan) -> None:
        self._shards = {name: w.shard for name, w in plan.weights.items() if w.shard is not None}
        self.partial: set[str] = set()
        self._perhaps_partial: set[str] = set()
        self.makers: dict[str, Call] = {}
        """The call that computed each result. Inputs and the results of users' ops have none."""

    def visit(self, call: Call) -> None:
        op, x = call.step.op, call.tensors.get("x", "")
        is_partial, maker = False, None
        if op.name == "slice":
            is_partial, maker = x in self.partial, self.makers.get(x)
        elif op.name == "all_reduce":
            self._check_sum(call, x)
            maker = call
        elif is_built_in(op):
            is_partial, maker = self._check_call(call), call
        for out in call.outs:
            self.partial.discard(out)
            self._perhaps_partial.discard(out)
            self.makers.pop(out, None)
            if maker is not None:
                self.makers[out] = maker
            if is_partial:
                self.partial.add(out)
            elif not is_built_in(op) and not self._shards.keys().isdisjoint(call.tensors.values()):
                self._perhaps_partial.add(out)

    def _check_sum(self, call: Call, x: str) -> None:
        if x in self.makers and x not in self.partial:
            raise step_error(
                call,
                f"{x!r} is no part of a sum, so adding the ranks' would spoil it; shard the weight "
                "that makes it by columns or by experts, or leave this step out",
            )

    def _check_call(self, call: Call) -> bool:
        """Returns whether its result is partial."""
        step, op = call.step, call.step.op.name
        shard = self._product_shard(call)
        if shard is not None and shard.along not in _PRODUCT_AXES[op]:
            expected = " or ".join(_PRODUCT_AXES[op])
            problem = f"{_SHARDABLE[op][0]} is sharded by {shard.along}; expected {expected}"
            raise step_error(call, problem)
        is_partial = shard is not None and shard.is_summed
        addends = _ADDENDS[op] if is_partial else ()
        for key, name in call.tensors.items():
            if key in addends:
                self._check_addend(call, key, name)
            elif key in step.once:
                raise step_error(call, f"only rank 0 would have {key}; remove once()")
            elif name in self.partial:
                raise step_error(call, _unsummed(f"{key} ({name!r})"))
            elif name in self._shards and not _may_be_sharded(call, key, shard):
                raise step_error(call, f"{key} must be whole here; remove its `shard`")
        is_nonlinear = call.tensors.get("norm") or step.scalars.get("activation")
        if is_partial and op == "linear" and is_nonlinear:
            raise step_error(call, "a norm or an activation needs all the columns; shard by rows")
        if shard is not None and shard.along == "experts":
            first = shard.spans[0].start if shard.spans else 0
            if step.scalars.get("first_expert") != first:
                raise step_error(call, f"it needs first_expert: first({shard.dims[0]})")
        if shard is not None:
            self._check_biases(call, shard)
        if op == "rmsnorm" and step.scalars.get("start") is not None:
            self._require_all_columns(call)
        self._check_stretches(call)
        return is_partial

    def _check_biases(self, call: Call, shard: Shard) -> None:
        for key in ("bias", *_EXPERT_BIASES):
            bias = self._shards.get(call.tensors.get(key, ""))
            if bias is not None and bias.dims != shard.dims:
                raise step_error(call, f"shard {key} as its weight is, by {list(shard.dims)}")
            if bias is not None and key in _EXPERT_BIASES and bias.along != "experts":
                raise step_error(call, f"{key} can be sharded only by experts")

    def _require_all_columns(self, call: Call) -> None:
        """No shape would show that a norm of some columns took the wrong ones."""
        maker = self.makers.get(call.tensors["x"])
        if (shard := maker and self._product_shard(maker)) and shard.spans:
            raise step_error(call, "each rank has only some columns of x; use one rank")

    def _check_addend(self, call: Call, key: str, name: str) -> None:
        """Exactly one rank must add it, or each its own part."""
        once = key in call.step.once
        if name in self.partial or name in self._shards:
            if once:
                raise step_error(call, f"each rank has its own part of {key}; remove once()")
        elif not once and name not in self._perhaps_partial:
            cure = f"write {key}: once({call.step.tensors[key].name})"
            raise step_error(call, f"every rank would add what {key} gives; {cure}")

    def _check_stretches(self, call: Call) -> None:
        """Rows that an op reads as several matrices must be shared out matrix by matrix."""
        needs = [(self._shards.get(name), 2, "gate and up") for name in _gated_weights(call)]
        if maker := self.makers.get(call.tensors.get("qkv", "")):
            is_shared = call.step.scalars.get("k_equals_v")
            count, parts = (2, "q and k") if is_shared else (3, "q, k and v")
            needs.append((self._product_shard(maker), count, parts))
        for shard, count, parts in needs:
            if shard is not None and shard.along == "rows" and len(shard.dims) < count:
                raise step_error(
                    call,
                    f"a rank needs its share of each of {parts}, but their weight is sharded by "
                    f"the rows {list(shard.dims)}; list {count} dims there",
                )

    def _product_shard(self, call: Call) -> Shard | None:
        keys = _SHARDABLE.get(call.step.op.name)
        return self._shards.get(call.tensors.get(keys[0], "")) if keys else None


def _may_be_sharded(call: Call, key: str, product: Shard | None) -> bool:
    """An op over sequences works head by head, and checks that its operands have as many."""
    if "positions" in call.tensors:
        return True
    return product is not None and key in _SHARDABLE[call.step.op.name]


def _gated_weights(call: Call) -> list[str]:
    keys, default = _ACTIVATED.get(call.step.op.name, ((), None))
    activation = ACTIVATIONS.get(str(call.step.scalars.get("activation", default)))
    is_gated = activation is not None and activation.gated
    return [call.tensors[key] for key in keys if is_gated and key in call.tensors]


def _unsummed(what: str) -> str:
    return f"{what} is only one rank's part of a sum; add an all_reduce where it is made"
