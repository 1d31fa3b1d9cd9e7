"""An op, said once. Its torch schema, its tracing and its YAML keys come from its signature."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from graphpdl.ops.dispatch import deliver, target_of
from graphpdl.ops.kept import call_or_repeat
from graphpdl.ops.library import TorchOp
from graphpdl.ops.scheduling import Scheduling

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Arguments = dict[str, Any]

DECLARED: dict[str, Callable[..., Any]] = {}
"""Every op of ours by name, as its callers see it."""
KERNEL_OPS: dict[str, "KernelOp"] = {}
"""The declarations of those that launch kernels."""


def declare(function: F) -> F:
    """An op that is plain torch code. A pipeline supplies its parameter `ranks`, if it has one."""
    DECLARED[function.__name__] = function
    return function


class KernelOp:
    """An op that launches kernels. Each method but `run` and `example_calls` decorates a part.

    The parts take their arguments by name. `writes` names those that the op changes, besides `out`.
    `matrices` names those that may be a `Weight` in the lossless format, or also in others.
    With `keeps_launches` eager calls are cheap; `call_or_repeat` says what that asks of an op.
    """

    def __init__(
        self,
        writes: Sequence[str] = (),
        *,
        matrices: Sequence[str] = (),
        keeps_launches: bool = False,
    ) -> None:
        if writes and keeps_launches:
            raise TypeError("an op that writes its arguments cannot keep its launches")
        self.writes, self.keeps_launches = tuple(writes), keeps_launches
        self.matrices = tuple(matrices)
        self._parts: dict[str, Callable[..., Any]] = {}

    def function(self, function: Callable[P, T]) -> Callable[P, T]:
        """What users call. It checks its arguments, and ends in `run`.

        For two results it is annotated `-> tuple[torch.Tensor, torch.Tensor]`, and its `out`
        is a tuple with a tensor or None for each.
        """
        torch_op = TorchOp(function, self.writes, self.matrices, self._parts)

        def op(*args: P.args, **kwargs: P.kwargs) -> T:
            if torch.compiler.is_dynamo_compiling():
                return torch_op.trace(args, kwargs)
            if self.keeps_launches:
                return call_or_repeat(function, args, kwargs)
            return function(*args, **kwargs)

        # torch.compile keeps its cache, and its limit on recompiling, with a function's code.
        op.__code__ = op.__code__.replace(co_name=function.__name__)
        self.name = function.__name__
        KERNEL_OPS[self.name] = self
        return declare(functools.wraps(function)(op))

    def result(self, empty: F) -> F:
        """Allocates the results, from `run`'s operands or from a traced call's unchecked arguments.

        Sizes may be symbolic, and of a weight it may use only `shape`.
        """
        return self._add("result", empty)

    def reference(self, reference: F) -> F:
        """Computes the results from `run`'s operands in torch, rounding where the kernels do."""
        return self._add("reference", reference)

    def portable(self, launch: F) -> F:
        """`launch(out, scheduling, gpu, **operands)` fills `out`, which is never empty."""
        return self._add("portable", launch)

    def hopper(self, launch: F) -> F:
        """As `portable`, with kernels that only Hopper runs. There they are preferred."""
        return self._add("hopper", launch)

    def before_tracing(self, prepare: F) -> F:
        """Gives arguments in place of a traced call's own: a compiler takes the op to be pure."""
        return self._add("before_tracing", prepare)

    def examples(self, examples: Callable[[], Iterable[Arguments]]) -> None:
        """Yields small calls, with tensors on the default device, that reach each kernel variant.

        The tests compile, trace, inspect and sanitize every one.
        """
        self._add("examples", examples)

    def example_calls(self, device: torch.device | str) -> list[Arguments]:
        with torch.device(device):
            return list(self._parts["examples"]())

    def run(self, device: torch.device, out: Any, scheduling: Scheduling, **operands: Any) -> Any:
        """Hand a checked call to the implementation for its device."""
        parts = self._parts
        gpu = target_of(device)
        own = parts.get("hopper") if gpu and gpu.is_hopper else None
        launch = own or parts.get("portable")
        if gpu is None or launch is None:
            return deliver(parts["reference"](**operands), out)
        if out is None:
            out = parts["result"](**operands)
        elif not isinstance(out, torch.Tensor):
            pairs = zip(out, parts["result"](**operands), strict=True)
            out = tuple(fresh if given is None else given for given, fresh in pairs)
        if out.numel() if isinstance(out, torch.Tensor) else any(each.numel() for each in out):
            launch(out, scheduling, gpu, **operands)
            if self.writes:  # How `wrap` and autograd see a kernel's writes.
                written = (operands[name] for name in self.writes)
                torch.autograd.graph.increment_version([t for t in written if t is not None])
        return out

    def _add(self, role: str, part: F) -> F:
        self._parts[role] = part
        return part


def noise(*shape: int) -> torch.Tensor:
    """For examples: normal bf16 values."""
    return torch.randn(shape, dtype=torch.bfloat16)
