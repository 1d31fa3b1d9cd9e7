"""The timer and the plain capture that the benchmarks share."""

import statistics
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_ROUNDS = 9
_ROUND_US = 10_000  # Long enough to hide the events, and the first launch's latency.
_MOST_REPLAYS = 500  # In a round; more would fill the driver's queue.


def replay_us(replay: Callable[[], object]) -> float:
    """Microseconds for each call of `replay` when they run back to back: the median of rounds."""
    _round_us(replay, 3)
    count = min(max(round(_ROUND_US / _round_us(replay, 3)), 3), _MOST_REPLAYS)
    return statistics.median(_round_us(replay, count) for _ in range(_ROUNDS))


def graph_us(launches: Callable[[], object]) -> float:
    """The same for a peer's launches, captured with `torch.cuda.graph`."""
    return replay_us(by_hand(launches, warm_ups=1)[0].replay)


def by_hand(launches: Callable[[], T], warm_ups: int = 2) -> tuple[torch.cuda.CUDAGraph, T]:
    """The graph that `torch.cuda.graph` captures, and the result that its replays write."""
    for _ in range(warm_ups):
        launches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = launches()
    return graph, result


def _round_us(replay: Callable[[], object], count: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()  # So that the GPU is at work when the clock starts.
    start.record()
    for _ in range(count):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / count
