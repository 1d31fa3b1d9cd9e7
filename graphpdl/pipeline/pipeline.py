"""A loaded pipeline: a function made from a plan, and wrapped like any other step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from graphpdl.errors import ArgumentError
from graphpdl.formats.weight import Weight
from graphpdl.graph.pool import Pool
from graphpdl.graph.view import GraphView, planned
from graphpdl.graph.wrap import Step, has_graph, wrap
from graphpdl.pipeline.execute import at_bucket, execute
from graphpdl.pipeline.loading.seeded import seeded_input
from graphpdl.pipeline.plan import Plan, unbatched_outputs
from graphpdl.pipeline.rehearse import planned_launches
from graphpdl.pipeline.sequences import (
    STARTS,
    of_sequences,
    per_sequence,
    why_no_query_starts,
    with_query_starts,
)
from graphpdl.pipeline.spec.dtypes import name_of
from graphpdl.pipeline.spec.schema import Declared
from graphpdl.pipeline.spec.sizes import is_size
from graphpdl.pipeline.words import choices
from graphpdl.runtime.arithmetic import next_power_of_two

Inputs = dict[str, torch.Tensor]


class _Form(NamedTuple):
    """The pipeline as it is written, or with `query_starts`."""

    plan: Plan
    function: Callable[..., dict[str, torch.Tensor]]
    step: Step


class Pipeline:
    """What `gp.load` returns. Call it with its inputs by name, for a dict of its outputs."""

    def __init__(
        self,
        plan: Plan,
        weights: dict[str, Weight],
        state: dict[str, torch.Tensor],
        device: torch.device,
        seed: int,
        unread: Sequence[str] = (),
    ) -> None:
        self._plan, self._weights, self._state = plan, weights, state
        self._device, self._seed, self._unread = device, seed, tuple(unread)
        self._dims, self._inputs = plan.spec.dims, plan.spec.inputs
        has_rows = any(declared.batched for declared in self._inputs.values())
        self._shielded = unbatched_outputs(plan) if has_rows else frozenset()
        self._pool, self._no_query_starts = Pool(), why_no_query_starts(plan)
        self._per_sequence = per_sequence(plan)
        self._forms = {0: self._new_form(plan)}
        """By the sequences that `query_starts` is padded to; 0 is the form without it."""

    @property
    def name(self) -> str:
        return self._plan.spec.name

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dims(self) -> dict[str, int | list[int]]:
        """Each dim's size, or its buckets."""
        bucketed = self._dims.bucketed
        return {**({bucketed: list(self._dims.buckets)} if bucketed else {}), **self._dims.fixed}

    @property
    def inputs(self) -> dict[str, torch.dtype]:
        """Those that a call needs. `query_starts`, which it may add, is not among them."""
        return {name: declared.dtype for name, declared in self._inputs.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._plan.spec.outputs

    @property
    def weights(self) -> Mapping[str, Weight]:
        """Graphs hold their addresses, so change one with its `copy_`."""
        return MappingProxyType(self._weights)

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """The tensors themselves, to read or to change in place."""
        return MappingProxyType(self._state)

    def __call__(self, /, *unnamed: object, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if unnamed:
            usage = ", ".join(f"{name}=..." for name in self._inputs)
            raise ArgumentError(f"{self.name} takes its inputs by name: call it with ({usage})")
        rows = self._rows_of(inputs)
        for name in self._inputs:
            if name not in inputs:
                raise ArgumentError(f"{self.name} needs the input {name!r}; pass {name}=...")
        form, inputs = self._form_for(inputs)
        outputs = (form.function if rows == 0 else form.step)(**inputs)  # No rows need no bucket.
        return outputs | {name: outputs[name][0] for name in self._shielded}

    def graph(self, /, **inputs_or_dims: torch.Tensor | int) -> GraphView:
        """The graph of one bucket, as in `graph(tokens=4)`; by default the smallest.

        On a CPU it is the one that Hopper would get. The state is left as it was.
        """
        inputs, rows = self._complete(inputs_or_dims)
        bucket, (form, inputs) = self._bucket_for(rows), self._form_for(inputs)
        if self._device.type != "cuda":
            return planned(planned_launches(at_bucket(form.plan, bucket), self._weights, bucket))
        if has_graph(form.step, **inputs):
            return form.step.graph(**inputs)
        saved = [(tensor, tensor.cpu()) for tensor in self._state.values()]
        try:
            return form.step.graph(**inputs)
        finally:
            with torch.inference_mode():  # Which may write to tensors made in any mode.
                for tensor, before in saved:
                    tensor.copy_(before)

    def close(self) -> None:
        """Free the captured graphs."""
        for form in list(self._forms.values()):
            form.step.close()

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, dims={self.dims}, device='{self._device}')"

    def _new_form(self, plan: Plan) -> _Form:
        function = _function_of(plan, {**self._weights, **self._state}, self._shielded)
        inputs = plan.spec.inputs
        batched = [name for name, declared in inputs.items() if declared.batched]
        step = wrap(
            function,
            buckets=self._dims.buckets if batched else None,
            batched=batched or None,
            pad={name: one.pad for name, one in inputs.items() if one.pad is not None},
            watch=[self._state] if self._state else [],
            pool=self._pool,
        )
        return _Form(plan, function, step)

    def _form_for(self, inputs: Inputs) -> tuple[_Form, Inputs]:
        """With empty sequences up to a power of two, so that few graphs serve every batch."""
        ordered = {name: inputs[name] for name in self._inputs}
        if not (given := self._sequences_in(inputs)):
            return self._forms[0], ordered
        count, starts = next_power_of_two(given), inputs[STARTS].long()
        if spare := count - given:
            starts = torch.cat([starts, starts[-1:].expand(spare)])
            for name in self._per_sequence:
                blank = ordered[name].new_full((spare, *ordered[name].shape[1:]), -1)
                ordered[name] = torch.cat([ordered[name], blank])
        if count not in self._forms:
            self._forms.setdefault(count, self._new_form(with_query_starts(self._plan, count)))
        return self._forms[count], ordered | {STARTS: starts}

    def _sequences_in(self, inputs: Mapping[str, Any]) -> int:
        """Check the optional `query_starts`. 0 without it."""
        if STARTS not in inputs or STARTS in self._inputs:
            return 0
        if self._no_query_starts:
            raise ArgumentError(f"{self.name} takes no {STARTS}, since {self._no_query_starts}")
        starts, place = inputs[STARTS], self._inputs[self._per_sequence[0]].place
        narrow = getattr(starts, "dtype", None) == torch.int32
        declared = Declared(STARTS, place, (), torch.int32 if narrow else torch.int64, batched=True)
        check_tensor("input", declared, starts, self._device)
        if len(starts) < 2:
            raise ArgumentError(
                f"input {STARTS!r} has shape {list(starts.shape)}; expected [sequences + 1], with "
                "at least one sequence"
            )
        return len(starts) - 1

    def _declared_for(self, inputs: Mapping[str, Any]) -> Mapping[str, Declared]:
        """The inputs that a call needs. With `query_starts`, tables and slots are by sequence."""
        if count := self._sequences_in(inputs):
            own = {name: of_sequences(self._inputs[name], count) for name in self._per_sequence}
            return self._inputs | own
        return self._inputs

    def _complete(self, given: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], int]:
        """Every input, seeded where it is not given, and their rows."""
        inputs = dict(given)
        dim = self._dims.bucketed
        asked = inputs.pop(dim, None) if dim else None
        for name in [name for name in inputs if name not in self._inputs]:
            size = self._dims.fixed.get(name)
            if size is not None and not (is_size(value := inputs.pop(name)) and value == size):
                raise ArgumentError(
                    f"dim {name!r} is fixed at {size}; load with dims={{{name!r}: {value!r}}}"
                )
        rows = self._rows_of(inputs)
        if asked is not None:
            if not is_size(asked) or asked == 0 or rows not in (None, asked):
                expected = "a whole number from 1 up" if rows is None else f"{rows}, as the inputs"
                raise ArgumentError(f"{dim} is {asked!r}; expected {expected}")
            rows = int(asked)
            self._bucket_for(rows)
        rows = min(self._dims.buckets, default=1) if rows is None else rows
        return inputs | {
            name: seeded_input(one, rows, self._seed, self.device)
            for name, one in self._declared_for(inputs).items()
            if name not in inputs
        }, rows

    def _bucket_for(self, rows: int) -> int:
        buckets = self._dims.buckets or (rows,)
        if rows > buckets[-1]:
            raise ArgumentError(
                f"{self._dims.bucketed} is {rows}, past the largest bucket, {buckets[-1]}, so no "
                f"graph serves it; load with dims={{{self._dims.bucketed!r}: {rows}}}"
            )
        return next(bucket for bucket in buckets if bucket >= rows)

    def _rows_of(self, inputs: Mapping[str, Any]) -> int | None:
        """Check the inputs, and find the size that they give the bucketed dim."""
        rows, known = None, self._declared_for(inputs)
        for name, value in inputs.items():
            if (declared := known.get(name)) is None:
                if name == STARTS:
                    continue
                raise ArgumentError(
                    f"{self.name} has no input {name!r}; {choices(name, self._inputs)}"
                )
            check_tensor("input", declared, value, self._device, rows, self._hint(name, inputs))
            rows = value.shape[0] if declared.batched else rows
        return rows

    def _hint(self, name: str, inputs: Mapping[str, Any]) -> str:
        """For an input of the wrong shape: the tables' two forms are easily mixed up."""
        if name not in self._per_sequence or self._no_query_starts:
            return ""
        entry = "a table" if self._inputs[name].shape else "a slot"
        if STARTS in inputs:
            return f", {entry} for each sequence of {STARTS}"
        return f", {entry} for each row; with {STARTS} it takes one for each sequence"


def as_step(
    pipe: Pipeline, /, **inputs_or_dims: torch.Tensor | int
) -> tuple[Step, tuple[()], dict[str, torch.Tensor]]:
    """The pipeline's wrapped step, with args and kwargs for it. Missing inputs are seeded."""
    form, inputs = pipe._form_for(pipe._complete(inputs_or_dims)[0])
    return form.step, (), inputs


def plan_of(pipe: Pipeline) -> Plan:
    """For those who run its steps inside a graph of their own."""
    return pipe._plan


def unread_tensors(pipe: Pipeline) -> list[str]:
    """The keys of its checkpoint that no weight reads, less those known to be harmless."""
    return list(pipe._unread)


def run_once(
    pipe: Pipeline, given: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], GraphView | None]:
    """One step's outputs, from a replay on a GPU, and its graph if a bucket holds the inputs."""
    inputs, rows = pipe._complete(given)
    view = pipe.graph(**inputs) if 0 < rows <= max(pipe._dims.buckets, default=rows) else None
    torch.manual_seed(pipe._seed % 2**64)
    return pipe(**inputs), view


def check_tensor(
    role: str,
    declared: Declared,
    value: object,
    device: torch.device,
    rows: int | None = None,
    hint: str = "",
) -> None:
    """`rows` is what other inputs have made of the bucketed dim, if any has."""
    if not isinstance(value, torch.Tensor):
        problem = f"is a {type(value).__name__}; expected a torch.Tensor"
    elif value.layout != torch.strided or value.is_nested:
        problem = "is sparse or nested; expected a dense tensor"
    elif value.dtype != declared.dtype:
        problem = (
            f"is {value.dtype}; expected {name_of(declared.dtype)}, so add .to({declared.dtype})"
        )
    elif value.device != device:
        problem = f"is on {value.device} but the pipeline is on {device}; add .to('{device}')"
    elif value.shape != declared.shape_at(
        len(value) if rows is None and value.dim() else rows or 0
    ):
        first = ["any" if rows is None else rows] if declared.batched else []
        expected = ", ".join(map(str, [*first, *declared.shape]))
        problem = f"has shape {list(value.shape)}; expected [{expected}]{hint}"
    else:
        return
    raise ArgumentError(f"{role} {declared.name!r} {problem}")


def _function_of(
    plan: Plan, held: Mapping[str, torch.Tensor | Weight], shielded: frozenset[str]
) -> Callable[..., dict[str, torch.Tensor]]:
    """`wrap` trims any result as long as the bucket, so `shielded` ones get a leading 1."""

    def function(**inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = execute(plan, {**held, **inputs})
        return outputs | {name: outputs[name][None] for name in shielded}

    function.__name__ = function.__qualname__ = plan.spec.name
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in plan.spec.inputs]
    )
    return function
