"""Replay latency with plain edges beside programmatic ones."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from graphpdl.errors import require_callback
from graphpdl.graph.capture import Captured
from graphpdl.graph.wrap import prepare
from graphpdl.measure import rounds
from graphpdl.measure.ceiling import evictor, read_ceiling
from graphpdl.measure.routing import Variants
from graphpdl.measure.target import resolve
from graphpdl.measure.timing import Stopwatch
from graphpdl.runtime.device import gpu_of
from graphpdl.runtime.flag import pdl
from graphpdl.runtime.jit import compiler


@dataclass(frozen=True)
class Latency(rounds.Summary):
    """One mode's replays. Its rates are None for a step that reads no `Weight` or KV cache."""

    bytes_per_second: float | None
    ceiling_share: float | None

    @classmethod
    def _of(cls, times: list[list[float]], nbytes: int, ceiling: float) -> Latency:
        summary = rounds.summarise(times)
        rate = nbytes / summary.median_us * 1e6 if nbytes else None
        share = None if rate is None else rate / ceiling
        return cls(**asdict(summary), bytes_per_second=rate, ceiling_share=share)


@dataclass(frozen=True)
class Measurement:
    """What `measure` found; docs/measuring.md explains each field."""

    gpu: str
    plain: Latency
    programmatic: Latency
    speedup: float
    speedup_interval: tuple[float, float]
    rounds: int
    kernels: int
    foreign_kernels: int
    edges: int
    programmatic_edges: int
    weight_bytes: int
    ceiling_bytes_per_second: float
    eviction_bytes: int
    l2: str
    compile_seconds: float
    cache_bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        low, high = self.speedup_interval
        doubt = ", so no measurable difference" if low <= 1 <= high else ""
        table = [
            ["", "median µs", "p99 µs", "spread µs", "GB/s", "of ceiling"],
            ["plain", *_cells(self.plain)],
            ["programmatic", *_cells(self.programmatic)],
        ]
        facts = {
            "speed-up": f"{self.speedup:.3f}× ({low:.3f} to {high:.3f} at {rounds.CONFIDENCE:.0%} "
            f"confidence, from {self.rounds} rounds){doubt}",
            "graph": f"{self.kernels} kernels; {self.programmatic_edges} of {self.edges} edges "
            "are programmatic",
            "reads": self._reads_in_words(),
            "from memory": self.l2,
            "read ceiling": f"{self.ceiling_bytes_per_second / 1e9:.0f} GB/s on {self.gpu}",
            "compiling": f"{self.compile_seconds:.1f} s, not counted above",
        }
        rows = [f"{name:<12}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in table]
        return "\n".join([*rows, "", *(f"{name:<14}{fact}" for name, fact in facts.items())])

    def _reads_in_words(self) -> str:
        if not self.weight_bytes + self.cache_bytes:
            return "no kernel takes a Weight, so the bytes read are unknown"
        cache = f" and {self.cache_bytes / 1e6:.1f} MB of KV cache" if self.cache_bytes else ""
        size = f"{self.weight_bytes / 1e6:.1f} MB of weights{cache} a replay"
        if not self.foreign_kernels:
            return size
        return (
            f"{size}; what {self.foreign_kernels} kernels from other libraries read is unknown, "
            "so GB/s is a lower bound"
        )


def measure(
    target: object, /, *args: Any, reset: Callable[[], object] | None = None, **kwargs: Any
) -> Measurement:
    """Time replays of a wrapped step or a pipeline, with plain edges and with programmatic ones.

    The step runs for real, up to about a thousand times. `reset` is called before each run,
    outside the timing. The PDL flag is flipped meanwhile, and restored. Off a GPU it raises
    `DeviceError`.
    """
    require_callback("measure: reset", reset)
    reset = reset or (lambda: None)
    compiled_before = compiler.statistics().seconds
    step, args, kwargs = resolve(target, args, kwargs)
    reset()
    prepared = prepare(step, *args, **kwargs)
    captured, variants = prepared.captured, Variants(prepared, reset)
    gpu, traffic = gpu_of(captured.device), variants.traffic()
    eviction_bytes = traffic.eviction_bytes(gpu.l2_bytes)
    with torch.cuda.device(captured.device):
        plain, programmatic = _time_both_modes(captured, variants, eviction_bytes)
    ceiling = read_ceiling(captured.device)
    with pdl(True):
        graph = captured.view()
    kernels = sum(node.kind == "kernel" for node in graph.nodes)
    speedup, interval = rounds.speedup(plain, programmatic)
    nbytes = traffic.weight_bytes + traffic.cache_bytes
    return Measurement(
        gpu=gpu.title,
        plain=Latency._of(plain, nbytes, ceiling),
        programmatic=Latency._of(programmatic, nbytes, ceiling),
        speedup=speedup,
        speedup_interval=interval,
        rounds=len(plain),
        kernels=kernels,
        foreign_kernels=kernels - len(captured.launches),
        edges=len(graph.edges),
        programmatic_edges=sum(edge.kind == "programmatic" for edge in graph.edges),
        weight_bytes=traffic.weight_bytes,
        ceiling_bytes_per_second=ceiling,
        eviction_bytes=eviction_bytes,
        l2=traffic.l2_in_words(gpu.l2_bytes),
        compile_seconds=compiler.statistics().seconds - compiled_before,
        cache_bytes=traffic.cache_bytes,
    )


def _time_both_modes(
    captured: Captured, variants: Variants, eviction_bytes: int
) -> tuple[list[list[float]], list[list[float]]]:
    """Microseconds for each replay of each round: plain, and programmatic."""
    stopwatch = Stopwatch(captured.ranks)
    evict = evictor(captured.device, eviction_bytes)
    turns = {False: itertools.count(), True: itertools.count()}

    def set_up(enabled: bool) -> None:
        variants.load(next(turns[enabled]))
        evict()

    def replays(enabled: bool, count: int) -> list[float]:
        with pdl(enabled):
            set_up(enabled)
            captured.replay()  # The first after a flip instantiates the graph and uploads it.
            before = functools.partial(set_up, enabled)
            return [stopwatch.time_us(captured.replay, before) for _ in range(count)]

    replays(False, 1)
    began = time.perf_counter()
    replays(False, 2)
    schedule = rounds.schedule(captured.ranks.largest(time.perf_counter() - began) / 3)
    times: dict[bool, list[list[float]]] = {False: [], True: []}
    for enabled in schedule.flags():
        times[enabled].append(replays(enabled, schedule.replays))
    return times[False], times[True]


def _cells(latency: Latency) -> list[str]:
    times = [f"{value:.1f}" for value in (latency.median_us, latency.p99_us, latency.spread_us)]
    if latency.bytes_per_second is None:
        return [*times, "-", "-"]
    return [*times, f"{latency.bytes_per_second / 1e9:.0f}", f"{latency.ceiling_share:.1%}"]
