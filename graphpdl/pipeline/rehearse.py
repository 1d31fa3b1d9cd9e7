"""Running a plan on meta tensors, where ops check their arguments and allocate nothing."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphpdl.errors import GraphPDLError
from graphpdl.formats.weight import Weight, format_of, packed_of, weight_of
from graphpdl.pipeline.execute import owned_outputs, perform, step_error
from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.registry import is_built_in
from graphpdl.runtime.jit.source import KernelSource
from graphpdl.runtime.launches import Launch, current_record, recording
from graphpdl.runtime.planning import plan_foreign, planning
from graphpdl.runtime.read_only import data_of

_UNKNOWN = object()
"""The result of a user's op that cannot run on meta tensors, and of every step that uses it."""


@dataclass(frozen=True)
class Rehearsal:
    results: dict[str, torch.Tensor]
    """The last of each name, where it is known."""
    held_bytes: int
    """Of the results that are held at once."""
    programs: set[KernelSource]
    is_whole: bool
    """False if a user's op could not run on meta tensors."""


def rehearse(plan: Plan, weights: Mapping[str, Weight], rows: int) -> Rehearsal:
    """Raises for the first step that its op refuses. `weights` are on the meta device.

    A call like an earlier one is not made again, so further rounds cost little.
    """
    values = _meta_values(plan, weights, rows)
    made: dict[Hashable, list[Any] | None] = {}
    held: dict[str, int] = {}
    with recording() as launches:
        for call in plan.calls:
            if (likeness := _likeness(call, values)) not in made:
                made[likeness] = _attempt(call, values)
            results = made[likeness] or [_UNKNOWN] * len(call.outs)
            for name, result in zip(call.outs, results, strict=True):
                if name not in call.states:
                    values[name] = result
                    nbytes = 0 if result is _UNKNOWN else result.nbytes
                    held[name] = max(nbytes, held.get(name, 0))
    return Rehearsal(
        {name: values[name] for name in held if values[name] is not _UNKNOWN},
        sum(held.values()),
        {launch.program for launch in launches if launch.program.source},
        all(results is not None for results in made.values()),
    )


def check_steps(plan: Plan, weights: Mapping[str, Weight]) -> int:
    """Raise for the first step that its op refuses. Returns the bytes of results held at once.

    A size that wrongly follows the bucket, or fails to, cannot fit both the smallest and the
    largest.
    """
    buckets = plan.spec.dims.buckets or (1,)
    return max(rehearse(plan, weights, n).held_bytes for n in sorted({buckets[0], buckets[-1]}))


def planned_launches(plan: Plan, weights: Mapping[str, Weight], rows: int) -> list[Launch]:
    """The kernels and copies that Hopper would get for one bucket."""
    given = _meta_values(plan, {name: meta_like(w) for name, w in weights.items()}, rows)
    values = dict(given)
    with torch.no_grad(), planning() as launches:
        for call in plan.calls:
            results = _attempt(call, values)
            if results is None:
                raise step_error(
                    call,
                    "cannot run on meta tensors, so no graph can be planned without a GPU; "
                    "pass gp.register_op a `meta` function that returns an empty result",
                )
            values.update(zip(call.outs, results, strict=True))
        owned_outputs(plan, given, values)
    return launches


def meta_like(weight: Weight) -> Weight:
    return weight_of(packed_of(weight).map(lambda tensor: tensor.to("meta")))


def _meta_values(plan: Plan, weights: Mapping[str, Weight], rows: int) -> dict[str, Any]:
    tensors = {
        name: torch.empty(declared.shape_at(rows), dtype=declared.dtype, device="meta")
        for name, declared in (plan.state | plan.spec.inputs).items()
    }
    return {**weights, **tensors}


def _likeness(call: Call, values: dict[str, Any]) -> Hashable:
    """All that an op's checks and its result's layout can depend on."""
    step = call.step
    targets = tuple(_layout(values[name]) if name in call.states else None for name in call.outs)
    tensors = tuple((key, _layout(values[name])) for key, name in call.tensors.items())
    return step.op, repr(step.scalars), tensors, targets


def _layout(value: Any) -> Hashable:
    if value is _UNKNOWN:
        return None
    tensor = data_of(value)
    return (
        isinstance(value, Weight) and format_of(value).name,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
    )


def _attempt(call: Call, values: dict[str, Any]) -> list[torch.Tensor] | None:
    """The call's results, or None if they cannot be known."""
    op = call.step.op
    if any(values[name] is _UNKNOWN for name in call.tensors.values()):
        return None
    if is_built_in(op):
        return perform(call, op.function, values)

    def guarded(**arguments: Any) -> Any:
        earlier = len(current_record() or ())
        try:
            with _NoAddresses():
                result = (op.meta or op.function)(**arguments)
        except Exception as error:
            if op.meta is None:
                raise _NeedsData from error
            if isinstance(error, GraphPDLError):
                raise
            raise step_error(call, f"{type(error).__name__}: {error}") from error
        if op.meta not in (None, op.function) and len(current_record() or ()) == earlier:
            plan_foreign(op.name)  # `meta` stands for work that cannot be seen from here.
        return result

    try:
        return perform(call, guarded, values)
    except _NeedsData:
        return None


class _NeedsData(Exception):
    pass


class _NoAddresses(TorchFunctionMode):
    """A meta tensor's address is 0, and Triton would launch a kernel on it.

    graphpdl's own code knows of meta tensors, and asks for addresses only to test alignment.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.data_ptr:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith("graphpdl."):
                raise RuntimeError("a meta tensor has no address")
        return func(*args, **(kwargs or {}))
