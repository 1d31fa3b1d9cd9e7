"""The record of launches: what a capture needs to know of the kernels in its graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from graphpdl.runtime.device import is_capturing
from graphpdl.runtime.jit.source import KernelSource
from graphpdl.runtime.read_only import ReadOnly


@dataclass(frozen=True)
class Launch:
    """One launch. It holds no activations, so that a capture can reuse their memory."""

    program: KernelSource
    label: str | None
    """The name of the pipeline step that made it, or the source line of compiled code."""
    pdl: bool
    """False if the call opted out of starting early."""
    weights: tuple[ReadOnly, ...]
    weight_bytes: int
    """What it reads of those weights; where the GPU chooses among experts, the most it can."""
    node: int
    """Its graph node; 0 if it was only planned, or ran outside a capture."""
    kind: str = "kernel"
    """A plan also lists torch's copies, as "memcpy"."""


@dataclass(frozen=True, eq=False)
class Chosen:
    """A stack of experts, of which a call reads only those that `ids` names."""

    stack: ReadOnly
    ids: torch.Tensor

    def distinct(self) -> torch.Tensor:
        """How many experts it names, found without a sync."""
        experts = torch.arange(self.stack.shape[0], device=self.ids.device)
        return (self.ids.reshape(-1, 1) == experts).any(0).sum()


_choices: ContextVar[list[Chosen] | None] = ContextVar("choices", default=None)
_record: ContextVar[list[Launch] | None] = ContextVar("record", default=None)
_remarks: ContextVar[dict[str, None] | None] = ContextVar("remarks", default=None)
_label: ContextVar[str | None] = ContextVar("label", default=None)


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect this thread's launches, and on meta tensors the launches that Hopper would get.

    Recorded launches are plain whatever the flag says: the capture chooses their edges later.
    """
    record: list[Launch] = []
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Name the launches made inside the block."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


@contextmanager
def noting_choices() -> Iterator[list[Chosen]]:
    """Collect the experts that this thread's calls choose. A capture's are those of its replays."""
    choices: list[Chosen] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def note_choice(stack: ReadOnly | torch.Tensor, ids: torch.Tensor) -> None:
    """An op calls it after the launch that reads `ids`."""
    if (choices := _choices.get()) is not None and isinstance(stack, ReadOnly):
        choices.append(Chosen(stack, ids if is_capturing() else ids.clone()))


@contextmanager
def noting_remarks() -> Iterator[dict[str, None]]:
    """Collect, as keys, what compiled code that runs in the block says of its unfused parts."""
    remarks: dict[str, None] = {}
    token = _remarks.set(remarks)
    try:
        yield remarks
    finally:
        _remarks.reset(token)


def note_remarks(lines: Iterable[str]) -> None:
    if (remarks := _remarks.get()) is not None:
        remarks.update(dict.fromkeys(lines))


def has_experts(launches: Iterable[Launch]) -> bool:
    return any(len(weight.shape) == 3 for launch in launches for weight in launch.weights)


def is_observed() -> bool:
    """Whether this thread's launches, or its choices of experts, are being collected."""
    return _record.get() is not None or _choices.get() is not None


def current_record() -> list[Launch] | None:
    return _record.get()


def current_label() -> str | None:
    return _label.get()
