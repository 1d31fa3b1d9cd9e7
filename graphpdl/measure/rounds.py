"""The order in which two modes are timed, and the statistics of their times. All pure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95

_BUDGET_SECONDS = 0.6
_ROUNDS = (6, 20)  # With fewer than six, no interval reaches the confidence.
_REPLAYS = (3, 25)  # Short rounds, so that a drifting clock meets both modes alike.


@dataclass(frozen=True)
class Schedule:
    """Each round times `replays` replays of each mode, after one that is discarded."""

    rounds: int
    replays: int

    def flags(self) -> list[bool]:
        """The PDL flag for each half of each round. The modes take turns to go first."""
        return [bool((round_ + half) % 2) for round_ in range(self.rounds) for half in (0, 1)]


@dataclass(frozen=True)
class Summary:
    median_us: float
    p99_us: float
    spread_us: float
    """The interquartile range."""
    replays: int


def schedule(seconds_each: float) -> Schedule:
    """What fits the time budget, if a replay and its preparation take `seconds_each`."""
    per_mode = int(_BUDGET_SECONDS / 2 / seconds_each)
    rounds = _clamp(per_mode // (_REPLAYS[0] + 1) // 2 * 2, *_ROUNDS)
    return Schedule(rounds, _clamp(per_mode // rounds - 1, *_REPLAYS))


def summarise(rounds: Sequence[Sequence[float]]) -> Summary:
    times = np.concatenate(rounds)
    lower, median, upper, p99 = np.percentile(times, [25, 50, 75, 99]).tolist()
    return Summary(median, p99, upper - lower, len(times))


def speedup(
    slow: Sequence[Sequence[float]], fast: Sequence[Sequence[float]]
) -> tuple[float, tuple[float, float]]:
    """The median of the rounds' ratios, and its confidence interval.

    Replays within a round share its clocks and its instantiation, so a round is one observation.
    """
    ratios = [statistics.median(a) / statistics.median(b) for a, b in zip(slow, fast, strict=True)]
    return statistics.median(ratios), _median_interval(sorted(ratios))


def _median_interval(ordered: Sequence[float]) -> tuple[float, float]:
    """The sign test's interval, which assumes no distribution and ignores a few wild rounds."""
    count, dropped = len(ordered), 0
    while 2 * sum(math.comb(count, k) for k in range(dropped + 2)) / 2**count <= 1 - CONFIDENCE:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
