"""Records where each kernel of a replay starts, waits, triggers and ends."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from graphpdl.errors import CaptureError, DeviceError, require_callback
from graphpdl.graph.capture import Captured, capture
from graphpdl.graph.wrap import Prepared, Step, prepare
from graphpdl.measure.ceiling import evictor, read_ceiling
from graphpdl.measure.target import resolve
from graphpdl.measure.timing import Stopwatch
from graphpdl.measure.trace.profiler import Event, foreign_spans, launched_in, profiling
from graphpdl.measure.trace.report import Trace
from graphpdl.measure.trace.stamps import first_stamp, from_zero, span_of
from graphpdl.measure.trace.timeline import Span, Timeline
from graphpdl.measure.traffic import Traffic
from graphpdl.pipeline import Pipeline
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import gpu_of
from graphpdl.runtime.flag import pdl
from graphpdl.runtime.jit.program import Call, Geometry, Program, intercepting
from graphpdl.runtime.jit.stamps import SLOT_WORDS, Stamped
from graphpdl.runtime.launches import Launch, noting_choices, recording
from graphpdl.runtime.reads import noting_attention, weight_bytes

_CLOCK_STEP = Program(
    "#include <graphpdl/measure/clock.cuh>\n", "graphpdl::clock_step", "clock", False
)
_REPLAYS = (5, 41)  # Of each graph in each mode: the least, and the most if time allows.
_SECONDS_EACH = 0.2
_MODES = (False, True)


def trace(
    target: object, /, *args: Any, reset: Callable[[], object] | None = None, **kwargs: Any
) -> Trace:
    """Trace a wrapped step or a pipeline, with plain edges and with programmatic ones.

    The step runs for real, up to about two hundred times, and `reset` is called before each run.
    The PDL flag is flipped meanwhile, and restored. Off a GPU it raises `DeviceError`.
    """
    require_callback("trace: reset", reset)
    reset = reset or (lambda: None)
    step, step_args, step_kwargs = resolve(target, args, kwargs)
    reset()
    prepared = prepare(step, *step_args, **step_kwargs)
    device = prepared.captured.device
    with torch.cuda.device(device):
        (plain, programmatic), nodes = _record(prepared, reset)
    return Trace(
        name=_name_of(target, step),
        dims=_dims_of(target, kwargs),
        gpu=gpu_of(device).title,
        ceiling_bytes_per_second=read_ceiling(device),
        clock_resolution_ns=_clock_resolution_ns(device),
        missing_nodes=max(0, nodes - min(len(plain.spans), len(programmatic.spans))),
        plain=plain,
        programmatic=programmatic,
        notes=prepared.captured.notes,
    )


@dataclass(frozen=True)
class _Replay:
    us: float
    mark: str
    """Its name in the profiler's events."""
    stamps: np.ndarray | None


class _Stamper:
    """Swaps each launch for its traced build: in a rehearsal, and then in a capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes: list[tuple[int, int, int]] = []
        self.buffer = torch.empty(0)

    def rehearse(self, run: Callable[[], object]) -> None:
        """Loads the traced builds and sizes the buffer, neither of which a capture could."""

        def launch(call: Call) -> None:
            shape = _slots_shape(call.geometry)
            _stamped(call.program, shape[1]).load(call.device)
            self._shapes.append(shape)
            call.launch()

        with intercepting(launch):
            run()
        words = sum(map(math.prod, self._shapes))
        try:
            self.buffer = torch.zeros(words, dtype=torch.int32, device=self._device)
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"tracing needs {words >> 18} MiB of free memory on {self._device}; free that much"
            ) from None

    def capture(self, prepared: Prepared) -> Captured:
        pending = self.slots_in(self.buffer)[::-1]

        def launch(call: Call) -> None:
            shape = _slots_shape(call.geometry)
            if not pending or pending[-1].shape != shape:
                raise _unsteady()
            arguments = [*call.arguments, pending.pop(), shape[1]]
            _stamped(call.program, shape[1]).launch(call.device, call.geometry, arguments, call.pdl)

        with intercepting(launch):
            return capture(prepared.run, self._device, generators=prepared.generators)[0]

    def slots_in(self, buffer: Any) -> list[Any]:
        """Each launch's part of the buffer, or of a copy of it."""
        ends = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        return [
            buffer[end - math.prod(shape) : end].reshape(shape)
            for shape, end in zip(self._shapes, ends, strict=True)
        ]


def _record(prepared: Prepared, reset: Callable[[], object]) -> tuple[list[Timeline], int]:
    """A timeline for each mode, and the number of spans that each should have."""
    ordinary, device = prepared.captured, prepared.captured.device
    stamper = _Stamper(device)
    reset()
    prepared.load()
    with recording(), noting_choices() as choices, noting_attention() as attended:
        stamper.rehearse(prepared.run)
    traffic = Traffic.of(ordinary.launches, choices)
    evict = evictor(device, traffic.eviction_bytes(gpu_of(device).l2_bytes))

    def set_up() -> None:
        reset()
        stamper.buffer.zero_()
        prepared.load()
        evict()

    nodes = sum(node.kind in ("kernel", "memcpy", "memset") for node in ordinary.view().nodes)
    with closing(stamper.capture(prepared)) as traced:
        launches = traced.launches
        if len(launches) != len(ordinary.launches):
            raise _unsteady()
        untraced = [_median_replay(ordinary, mode, set_up) for mode in _MODES]
        with ExitStack() as stack:
            events = stack.enter_context(profiling()) if nodes > len(launches) else []
            replays = [_median_replay(traced, mode, set_up, stamper.buffer) for mode in _MODES]
    read = weight_bytes(ordinary.launches, choices)
    cached = {call.launch: call.nbytes() for call in attended}
    timelines = []
    for baseline, replay in zip(untraced, replays, strict=True):
        ran = launched_in(events, replay.mark)
        spans = _spans(launches, read, cached, stamper.slots_in(replay.stamps), ran, device)
        timelines.append(Timeline(spans, baseline.us, replay.us))
    return timelines, nodes


def _median_replay(
    graph: Captured, mode: bool, set_up: Callable[[], None], stamps: torch.Tensor | None = None
) -> _Replay:
    stopwatch, replays = Stopwatch(graph.ranks), list[_Replay]()
    with pdl(mode):
        set_up()
        graph.replay()  # The first after a flip instantiates the graph and uploads it.
        began = time.perf_counter()
        for index in range(_REPLAYS[1]):
            seconds = graph.ranks.largest(time.perf_counter() - began)
            if index >= _REPLAYS[0] and seconds > _SECONDS_EACH:
                break
            with record_function(mark := f"graphpdl replay {index}, pdl={mode}"):
                us = stopwatch.time_us(graph.replay, set_up)
            replays.append(_Replay(us, mark, None if stamps is None else stamps.cpu().numpy()))
    median_us = statistics.median_low(replay.us for replay in replays)
    return next(replay for replay in replays if replay.us == median_us)


def _spans(
    launches: Sequence[Launch],
    read: Sequence[int],
    cached: Mapping[int | None, int],
    slots: Sequence[np.ndarray],
    ran: Sequence[Event],
    device: torch.device,
) -> tuple[Span, ...]:
    """`read` has each launch's bytes of weights, and `cached` those of KV cache by its index."""
    origin = first_stamp(slots)
    stamped = [
        replace(span, cache_bytes=cached.get(index, 0))
        for index, (launch, its_slots) in enumerate(zip(launches, slots, strict=True))
        if (span := span_of(launch.program.name, launch.label, read[index], its_slots, origin))
    ]
    symbols = {launch.program.binary(device).symbol for launch in launches}
    return from_zero([*stamped, *foreign_spans(ran, stamped, symbols)])


@functools.cache
def _stamped(program: Program, warps: int) -> Stamped:
    return Stamped(program, warps)


def _slots_shape(geometry: Geometry) -> tuple[int, int, int]:
    return math.prod(geometry.grid), ceil_div(math.prod(geometry.block), 32), SLOT_WORDS


def _unsteady() -> CaptureError:
    return CaptureError(
        "the step launches other kernels from one run to the next, so its trace would not show "
        "its graph; pass a reset that puts its Python state back"
    )


def _clock_resolution_ns(device: torch.device) -> int:
    step_ns = torch.empty(1, dtype=torch.int32, device=device)
    _CLOCK_STEP.launch(device, Geometry((1, 1, 1), (1, 1, 1)), {"smallest_ns": step_ns})
    return int(step_ns)


def _name_of(target: object, step: Step) -> str:
    return target.name if isinstance(target, Pipeline) else getattr(step, "__name__", "step")


def _dims_of(target: object, kwargs: dict[str, Any]) -> dict[str, int]:
    """A pipeline's sizes. Its bucket is left out where the caller's tensors chose it."""
    if not isinstance(target, Pipeline):
        return {}
    given = any(isinstance(value, torch.Tensor) for value in kwargs.values())
    return {
        name: size if isinstance(size, int) else kwargs.get(name, min(size))
        for name, size in target.dims.items()
        if isinstance(size, int) or name in kwargs or not given
    }
