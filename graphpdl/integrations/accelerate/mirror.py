"""A copy that stands for other memory, and tells its owner when it is written."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphpdl.errors import GraphPDLError
from graphpdl.runtime.torch_private import (
    admit_to_compiled_code,
    has_base,
    hidden_from_dynamo,
    is_dynamo_imported,
    trace_item_assignment,
    tree_leaves,
    version_of,
    without_subclasses,
)

_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod")
_IN_PLACE = frozenset(
    getattr(torch.Tensor, name)
    for name in dir(torch.Tensor)
    if name.strip("_") in _OPERATORS or (name.endswith("_") and not name.startswith("_"))
) - {torch.Tensor.requires_grad_, torch.Tensor.detach_, torch.Tensor.share_memory_}
"""For where torch counts no writes: in a trace, and in a tensor made in inference mode."""


class LostWriteError(GraphPDLError, RuntimeError):
    """A write would have changed only a copy. Like torch's refusals, it is a `RuntimeError`."""


def refuse() -> None:
    raise LostWriteError(
        "Inplace update to the weight of a layer that accelerate quantised, which is a "
        "copy. Merge adapters before accelerate, use precision='bf16', or assign all of it: "
        "layer.weight = values"
    )


class Mirror(torch.Tensor):
    """Its views are mirrors too. Whatever else is computed from it is a plain tensor."""

    written: Callable[[], None] = staticmethod(refuse)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        if not is_dynamo_imported():
            return _watched(func, args, kwargs or {})
        trace_item_assignment(Mirror)  # A trace looks at its arguments before it begins.
        return _hidden_watched(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # torch's own `data` would keep a count of its own.

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.copy_(self.new_empty(0).set_(*args, **kwargs))

    def numpy(self, *, force: bool = False) -> Any:
        array = _plain(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(self, nn.Parameter):  # Which has just marked it as another layer's own.
            vars(self).clear()
            self.__class__ = nn.Parameter  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


def mirror(tensor: torch.Tensor, written: Callable[[], None] = refuse) -> torch.Tensor:
    """Make `tensor` call `written` after each write to it."""
    if torch.compiler.is_dynamo_compiling():
        trace_item_assignment(Mirror)
        return tensor.as_subclass(Mirror)
    # `torch.utils.swap_tensors` refuses a tensor to which there is a weak reference.
    vars(tensor).update(written=written, pin=weakref.ref(tensor))
    tensor.__class__ = Mirror
    admit_to_compiled_code(Mirror)
    return tensor


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    with without_subclasses():
        return torch.Tensor.detach(tensor)


def _watched(func: Any, args: Any, kwargs: Any) -> Any:
    """A write is known by torch's own count of them, so no list of functions can fall behind."""
    mirrors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Mirror)]
    # Collectives write without counting, so there the values are compared.
    collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    admit_to_compiled_code(Mirror)
    with without_subclasses():
        before = [_writes(each) for each in mirrors]
        copies = [each.clone() if collective else None for each in mirrors]
        result = func(*args, **kwargs)
        for each, count, old in zip(mirrors, before, copies, strict=True):
            named = count is None and _is_write(func, args, kwargs)
            if named or _writes(each) != count or (old is not None and not old.equal(each)):
                each.written()
            for part in tree_leaves(result):
                if type(part) is torch.Tensor and _is_view(part, each):
                    mirror(part, each.written)
    return result


_hidden_watched = hidden_from_dynamo(_watched)


def _traced(func: Any, args: Any, kwargs: Any) -> Any:
    if _is_write(func, args, kwargs):
        refuse()  # Which ends the trace here, so the call is made eagerly.
    with without_subclasses():
        result = func(*args, **kwargs)
        if len(args) == 0 or not isinstance(args[0], Mirror):
            return result
        if isinstance(result, torch.Tensor):
            return mirror(result) if has_base(result) or func is torch.Tensor.detach else result
        if type(result) is tuple and all(isinstance(part, torch.Tensor) for part in result):
            return tuple([mirror(part) if has_base(part) else part for part in result])
        return result


def _is_write(func: Any, args: Any, kwargs: Any) -> bool:
    in_place = len(args) > 0 and isinstance(args[0], Mirror) and func in _IN_PLACE
    return in_place or isinstance(kwargs.get("out"), Mirror)


def _writes(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def _is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() is of.untyped_storage()
