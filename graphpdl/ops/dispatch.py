"""What every op does between its checks and its launch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

import torch

from graphpdl.formats.packed import Packed
from graphpdl.formats.weight import Weight, format_of
from graphpdl.runtime.device import H100, Gpu, gpu_of, runs_kernels
from graphpdl.runtime.jit.program import Program

P = ParamSpec("P")
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Steering:
    settings: Mapping[str, object]
    gpu: Gpu
    offered: dict[str, list[Any]]


_steering: ContextVar[_Steering | None] = ContextVar("steering", default=None)


@contextmanager
def steered(
    settings: Mapping[str, object], gpu: Gpu | None = None
) -> Iterator[dict[str, list[Any]]]:
    """Give launch settings to the op called in the block, which on meta tensors plans for `gpu`.

    By default that is the GPU of the enclosing block, or else an H100.
    Yields the values that the op then offers for each of its knobs.
    """
    steering = _Steering(settings, gpu or _planned_gpu(), {})
    token = _steering.set(steering)
    try:
        yield steering.offered
    finally:
        _steering.reset(token)


def choose(knob: str, options: Mapping[Any, T]) -> T:
    """The option that a tuning names, or else the first. Give the most promising next.

    Tuned files hold `knob` and the keys, which are integers or text. So one that changes its
    meaning must change its name; the old name then falls back to the default.
    """
    default = next(iter(options.values()))
    if (steering := _steering.get()) is None:
        return default
    steering.offered[knob] = list(options)
    return options.get(steering.settings.get(knob), default)


def is_steered(*knobs: str) -> bool:
    """Whether a tuning sets any of these."""
    steering = _steering.get()
    return steering is not None and any(knob in steering.settings for knob in knobs)


def has_steering() -> bool:
    return _steering.get() is not None


def target_of(device: torch.device) -> Gpu | None:
    """The GPU to launch for (or, on meta tensors, to plan for); None where the reference runs."""
    if device.type == "meta":
        return _planned_gpu()
    return gpu_of(device) if runs_kernels(device) else None


def _planned_gpu() -> Gpu:
    return steering.gpu if (steering := _steering.get()) else H100


def takes_wgmma(gpu: Gpu | None, *matrices: Weight | Packed | torch.Tensor) -> bool:
    """Whether Hopper's own GEMMs serve, which need a format that is multiplied as it lies."""
    return gpu is not None and gpu.is_hopper and all(format_of(m).has_gemms for m in matrices)


def without_autocast(reference: Callable[P, T]) -> Callable[P, T]:
    """A reference rounds where its kernel does, whatever the caller's autocast would choose."""

    @functools.wraps(reference)
    def exact(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return reference(*args, **kwargs)

    return exact


def deliver(result: T, out: Any) -> T:
    """A reference's result, or its tuple of results, as the op returns it."""
    if isinstance(result, torch.Tensor):
        return cast(T, _delivered(result, out))
    results = cast(Sequence[torch.Tensor], result)
    outs = [None] * len(results) if out is None else out
    return cast(T, tuple(_delivered(*pair) for pair in zip(results, outs, strict=True)))


def _delivered(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result.detach()
    out.detach().copy_(result.detach())
    return out


@functools.cache
def specialised(kernel: str, header: str, config: Any) -> Program:
    """A kernel of a header in csrc/kernels, with a frozen dataclass of constants built in.

    The field `block_rows` becomes `Config::kBlockRows`. Fields are integers or booleans, or
    have a `kernel_type`: the field `format` becomes the type `Config::Format`.
    Launch it with a dict, whose keys are the names of its parameters in the header.
    """
    constants = "".join(f"  {_member(*field)};\n" for field in vars(config).items())
    source = f"#include <graphpdl/{header}>\nstruct Config {{\n{constants}}};\n"
    return Program(source, f"graphpdl::{kernel}<Config>", kernel, waits=True)


def _member(field: str, value: Any) -> str:
    name = field.title().replace("_", "")
    if hasattr(value, "kernel_type"):
        return f"using {name} = graphpdl::{value.kernel_type}"
    return f"static constexpr int k{name} = {int(value)}"
