"""Checks of `wrap`'s options, made before the step is ever called."""

import difflib
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl.errors import ArgumentError
from graphpdl.graph.buckets import Padding
from graphpdl.graph.pool import Pool

_pools_by_handle: weakref.WeakValueDictionary[tuple[int, ...], Pool] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Options:
    padding: Padding
    static: frozenset[str]
    watch: tuple[Any, ...]
    pool: Pool | None
    copy_outputs: bool
    fallback: bool
    max_signatures: int


def parse(
    *,
    buckets: Any,
    batched: Any,
    pad: Any,
    pad_to: Any,
    static: Any,
    watch: Any,
    pool: Any,
    copy_outputs: Any,
    fallback: Any,
    max_signatures: Any,
) -> Options:
    pad, pad_to = {} if pad is None else pad, {} if pad_to is None else pad_to
    sizes = list(buckets) if isinstance(buckets, Iterable) else []
    fine = buckets is None or (bool(sizes) and all(map(_is_count, sizes)))
    _require("buckets", buckets, fine, "positive integers, such as [1, 2, 4]")
    _require("pad", pad, _maps(pad, str, _is_number), "numbers by name, such as {'positions': -1}")
    fine = _maps(pad_to, str, lambda dims: _maps(dims, int, _is_count))
    _require("pad_to", pad_to, fine, "sizes by name and dimension, such as {'tables': {1: 128}}")
    _require("watch", watch, isinstance(watch, list | tuple), "a list of objects")
    _require("copy_outputs", copy_outputs, isinstance(copy_outputs, bool), "True or False")
    _require("fallback", fallback, fallback in (None, "eager"), "None or 'eager'")
    _require("max_signatures", max_signatures, _is_count(max_signatures), "a positive integer")
    padding = Padding(
        tuple(sorted(set(sizes))),
        None if batched is None else _names("batched", batched),
        dict(pad),
        {name: dict(dims) for name, dims in pad_to.items()},
    )
    static = _names("static", static)
    if both := sorted(static & {*(padding.batched or ()), *pad, *pad_to}):
        raise ArgumentError(
            f"wrap: {both[0]!r} is static, so it is used in place and cannot be padded; "
            "drop it from static, or from batched, pad and pad_to"
        )
    return Options(
        padding, static, tuple(watch), _pool(pool), copy_outputs, bool(fallback), max_signatures
    )


def parameters_of(function: Any, options: Options) -> list[inspect.Parameter]:
    """The function's parameters, among which every name in the options must be."""
    if not callable(function):
        raise ArgumentError(
            f"wrap: fn is a {type(function).__name__}; expected a function or an nn.Module"
        )
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # A built-in.
        return []
    if all(each.kind != each.VAR_KEYWORD for each in parameters):
        known, padding = [each.name for each in parameters], options.padding
        named = {*options.static, *(padding.batched or ()), *padding.pad, *padding.pad_to}
        if unknown := sorted(named.difference(known)):
            near = difflib.get_close_matches(unknown[0], known, 1)
            raise ArgumentError(
                f"wrap: the step has no argument {unknown[0]!r}; expected one of {known}"
                + (f". Did you mean {near[0]!r}?" if near else "")
            )
    return parameters


def _pool(pool: Any) -> Pool | None:
    """A handle of torch's only names a pool: calls of the user's own graphs cannot be ordered."""
    if isinstance(pool, tuple) and all(isinstance(part, int) for part in pool):
        return _pools_by_handle.setdefault(pool, Pool())
    _require("pool", pool, isinstance(pool, Pool | None), "a gp.Pool(), or another step's .pool")
    return pool


def _names(option: str, value: Any) -> frozenset[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    _require(option, value, all(isinstance(name, str) for name in names), "names of arguments")
    return frozenset(names)


def _maps(value: Any, key_type: type, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, key_type) and is_valid(item) for key, item in value.items()
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _require(option: str, value: Any, fine: bool, expected: str) -> None:
    if not fine:
        raise ArgumentError(f"wrap: {option} is {value!r:.80}; expected {expected}")
