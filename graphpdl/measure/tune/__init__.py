"""Tuning one bucket of a pipeline against the time of its whole graph."""

import functools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from graphpdl import __version__
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.graph.capture import capture
from graphpdl.graph.pool import Pool
from graphpdl.measure.ceiling import evictor
from graphpdl.measure.timing import Stopwatch
from graphpdl.measure.traffic import Traffic
from graphpdl.measure.tune.descent import Round, search
from graphpdl.measure.tune.space import Space
from graphpdl.pipeline.execute import Values, execute, with_steps
from graphpdl.pipeline.pipeline import Pipeline, as_step, plan_of
from graphpdl.pipeline.rehearse import meta_like
from graphpdl.pipeline.tuning import (
    Knob,
    Probe,
    Settings,
    Tuning,
    describe_weights,
    settings_of,
    tuned_steps,
)
from graphpdl.runtime.device import Gpu, gpu_of, runs_kernels
from graphpdl.runtime.flag import pdl
from graphpdl.runtime.jit.program import Program

_REPLAYS = 5  # In a round, after one that is discarded.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Result:
    tuning: Tuning
    before_us: float
    """With the file's earlier tuning, if it had one."""
    after_us: float
    tried: int
    converged: bool
    seconds: float

    def __str__(self) -> str:
        tuning, gain = self.tuning, self.before_us / self.after_us
        times = f"{self.before_us:.1f} µs, and nothing was faster beyond the noise"
        if gain != 1:
            times = f"from {self.before_us:.1f} to {self.after_us:.1f} µs ({gain:.3f}×)"
        end = "no single change helps further" if self.converged else "the budget ran out"
        lines = [f"bucket {tuning.bucket} on {tuning.gpu}: {times}"]
        for step in dict.fromkeys(knob.step for knob in tuning.settings):
            own = settings_of(step, tuning.settings).items()
            lines.append(f"  {step}: " + ", ".join(f"{name}={value}" for name, value in own))
        return "\n".join([*lines, f"  {self.tried} tried in {self.seconds:.1f} s; {end}"])


def require_tunable(device: torch.device, seconds: float) -> Gpu:
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"the budget is {seconds}; expected a number of seconds above 0")
    if device.type != "cuda" or not runs_kernels(device):
        name = gpu_of(device).title if device.type == "cuda" else device
        raise DeviceError(
            f"tuning times the kernels, which do not run on {name}; `graphpdl doctor` says why"
        )
    return gpu_of(device)


def tune(
    pipe: Pipeline,
    bucket: int,
    seconds: float,
    earlier: Iterable[Tuning] = (),
    progress: Callable[[float], object] = lambda share: None,
) -> Result:
    """Search from the `earlier` tuning of this bucket, or else from the defaults.

    The pipeline runs many times, which changes its state but not its settings.
    """
    began, gpu, plan = time.monotonic(), require_tunable(pipe.device, seconds), plan_of(pipe)

    def clock() -> float:
        """With the same clock and the same timings, all ranks search alike."""
        return plan.spec.ranks.largest(time.monotonic() - began)

    weights = {name: meta_like(weight) for name, weight in pipe.weights.items()}
    probe = Probe(plan, weights, bucket, gpu)
    blank = Tuning(gpu.title, bucket, describe_weights(plan, weights), {})
    start = probe.applicable(next(filter(blank.replaces, earlier), blank).settings)
    with plan.spec.ranks.together("earlier tunings") as same:
        same.append(start)
    space = Space(probe)
    threads = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        with pdl(True), torch.cuda.device(pipe.device):
            timer = _Timer(pipe, bucket, space, threads)
            timer.warm_up(start)
            left = max(seconds - clock(), 1e-3)
            found = search(start, timer.moves(), timer.build, left, progress, clock)
    finally:
        threads.shutdown(cancel_futures=True)
    notes = {"graphpdl": __version__, "median_us": round(found.after_us, 1)}
    dims = {name: bucket if isinstance(n, list) else n for name, n in pipe.dims.items()}
    tuning = Tuning(gpu.title, bucket, blank.weights, found.settings, {**notes, "dims": dims})
    return Result(tuning, found.before_us, found.after_us, found.tried, found.converged, clock())


class _Timer:
    """Captures a bucket under any settings, and times it as `measure` does."""

    def __init__(self, pipe: Pipeline, bucket: int, space: Space, threads: Executor) -> None:
        self._plan, self._device = plan_of(pipe), pipe.device
        self._space, self._threads = space, threads
        dim = self._plan.spec.dims.bucketed
        inputs = as_step(pipe, **({dim: bucket} if dim else {}))[2]
        self._values: Values = {**pipe.weights, **pipe.state, **inputs}
        self._pool, self._stopwatch = Pool(), Stopwatch(self._plan.spec.ranks)
        self._queued: set[Program] = set()
        self._rehearsed: set[Hashable] = set()
        self._evict: Callable[[], None] | None = None

    def warm_up(self, start: Settings) -> None:
        """Queue the kernels of `start` and of its rivals in the order of need, and run `start`."""
        for step in self._space.steps:
            self._compile(step, start)
        for knob in self._space.knobs():
            self._rivals(knob, start)
        self.build(start)()

    def moves(self) -> list[Callable[[Settings], list[Settings]]]:
        return [functools.partial(self._rivals, knob) for knob in self._space.knobs()]

    def build(self, settings: Settings) -> Round:
        plan = with_steps(self._plan, tuned_steps(self._plan, settings))

        def run() -> None:
            execute(plan, self._values)

        # A capture cannot load kernels, and a user's op may have one for each of its settings.
        space = self._space
        kernels = {space.programs(s, settings) or space.identity(s, settings) for s in space.steps}
        if not kernels <= self._rehearsed:
            run()
            self._rehearsed |= kernels
        captured, _ = capture(run, self._device, self._pool)
        evicted = Traffic.of(captured.launches).eviction_bytes(gpu_of(self._device).l2_bytes)
        if evicted and self._evict is None:
            self._evict = evictor(self._device, evicted)

        def round_() -> list[float]:
            captured.replay()
            return [self._stopwatch.time_us(captured.replay, self._evict) for _ in range(_REPLAYS)]

        return round_

    def _rivals(self, knob: Knob, settings: Settings) -> list[Settings]:
        rivals = self._space.rivals(knob, settings)
        for rival in rivals:
            self._compile(knob.step, rival)
        return rivals

    def _compile(self, step: str, settings: Settings) -> None:
        """A failure is raised later, when the launch compiles the kernel for itself."""
        for program in self._space.programs(step, settings) or ():
            if program not in self._queued:
                self._queued.add(program)
                self._threads.submit(program.binary, self._device)
