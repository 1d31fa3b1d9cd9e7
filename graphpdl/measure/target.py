"""What the measuring functions accept: a wrapped step or a pipeline."""

from os import PathLike
from typing import Any

from graphpdl.errors import ArgumentError
from graphpdl.graph.wrap import Step
from graphpdl.pipeline import Pipeline, as_step


def resolve(
    target: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Step, tuple[Any, ...], dict[str, Any]]:
    """A wrapped step and its arguments. A pipeline takes inputs, or a bucketed dim, by name."""
    if isinstance(target, Step):
        return target, args, kwargs
    if not isinstance(target, Pipeline):
        cure = "gp.load(path)" if isinstance(target, str | PathLike) else "gp.wrap(function)"
        raise ArgumentError(
            f"got a {type(target).__name__}; expected a wrapped step or a pipeline: pass {cure}"
        )
    if args:
        raise ArgumentError(
            f"pipeline {target.name!r} was given positional arguments; "
            "pass its inputs or dims by name, as in x=x or tokens=4"
        )
    return as_step(target, **kwargs)
