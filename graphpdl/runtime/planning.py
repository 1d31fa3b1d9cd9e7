"""Plans a step on meta tensors: our launches, and torch's kernels and copies between them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from graphpdl.runtime.jit.source import KernelSource
from graphpdl.runtime.launches import Launch, current_label, current_record, recording
from graphpdl.runtime.torch_private import (
    DispatchMode,
    is_dynamo_imported,
    tree_leaves,
    writes_arguments,
)

ALLOCATIONS = frozenset(
    {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
)
_COPIES = frozenset({"clone", "copy_", "_to_copy"})


@contextmanager
def planning() -> Iterator[list[Launch]]:
    """As `recording`, with one entry more for each torch op that would put work on the GPU."""
    # Compiled code shows no kernels on meta tensors. Asking would import the compiler, in seconds.
    eagerly = torch.compiler.set_stance("force_eager") if is_dynamo_imported() else nullcontext()
    with eagerly, recording() as launches, _TorchOps():
        yield launches


def plan_foreign(name: str, kind: str = "kernel") -> None:
    """Record a node that is not ours, and so does not wait."""
    if (record := current_record()) is not None:
        program = KernelSource("", "", name, waits=False)
        record.append(Launch(program, current_label(), True, (), 0, 0, kind))


class _TorchOps(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "decompose"):  # A higher-order operator, such as `cond`.
            plan_foreign(func.__name__)
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # Where `linear`, `to` and their like come whole.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        given, made = _tensors((args, kwargs)), _tensors(result)
        if name not in ALLOCATIONS and _does_work(func, given, made):
            if name in _COPIES and _is_flat_copy(given[-1], made[0]):
                plan_foreign("memcpy", "memcpy")
            else:
                plan_foreign(name.strip("_"))
        return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _does_work(func: Any, given: list[torch.Tensor], made: list[torch.Tensor]) -> bool:
    """Views share an argument's storage, and nothing is launched for no elements."""
    if writes_arguments(func):
        written = [] if torch.Tag.inplace_view in func.tags else made or given
    else:
        old = [each.untyped_storage() for each in given]
        written = [each for each in made if all(each.untyped_storage() is not s for s in old)]
    return any(each.is_meta and each.numel() for each in written)


def _is_flat_copy(source: torch.Tensor, target: torch.Tensor) -> bool:
    """CUDA's copy engine serves where both sides are one run of the same bytes."""
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    if source.dtype != target.dtype or source.numel() != target.numel():
        return False
    sides = source.reshape(target.shape), target
    return all(side.permute(order).is_contiguous() for side in sides)
