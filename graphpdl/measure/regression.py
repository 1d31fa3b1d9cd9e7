"""Comparing what `graphpdl bench` found with what it saved earlier."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphpdl.errors import ArgumentError

MODES = ("plain", "programmatic")

Point = Mapping[str, Any]
"""The JSON document of one measurement."""


@dataclass(frozen=True)
class Change:
    dims: Mapping[str, int]
    mode: str
    saved_us: float
    median_us: float
    allowed_us: float
    """The slowdown that noise or the tolerance could explain."""
    regressed: bool

    def __str__(self) -> str:
        change, allowed = self.median_us / self.saved_us - 1, self.allowed_us / self.saved_us
        verdict = "REGRESSED" if self.regressed else "ok"
        return (
            f"{self.mode}: from {self.saved_us:.1f} to {self.median_us:.1f} µs "
            f"({change:+.1%}, with {allowed:+.1%} allowed): {verdict}"
        )


def read_baseline(path: Path) -> list[Point]:
    """The points of a saved sweep, or the one of a single measurement."""
    cure = "expected what `graphpdl bench --save` wrote on a GPU"
    try:
        saved = json.loads(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}; {cure}") from None
    except (ValueError, RecursionError):
        raise ArgumentError(f"{path}: is not JSON; {cure}") from None
    points = saved.get("points", [saved]) if isinstance(saved, dict) else None
    if not isinstance(points, list) or not points or not all(map(_is_measurement, points)):
        raise ArgumentError(f"{path}: holds no replay times; {cure}")
    return points


def compare(points: Sequence[Point], baseline: Sequence[Point], tolerance: float) -> list[Change]:
    """Both modes of each point that the baseline has too. `tolerance` is a share of its time.

    Names are not compared, so that a tuned or edited pipeline can stand against its original.
    """
    pairs = [(new, old) for new in points for old in baseline if not _differences(new, old)]
    if not pairs:
        differences = "; ".join(_differences(points[0], baseline[0]))
        raise ArgumentError(
            f"the baseline measured something else: {differences}. "
            "Repeat its options on its GPU, or save a new one"
        )
    return [_change(new, old, mode, tolerance) for new, old in pairs for mode in MODES]


def covers(points: Sequence[Point], baseline: Sequence[Point]) -> bool:
    """Whether each point of the baseline was measured again."""
    return all(any(not _differences(new, old) for new in points) for old in baseline)


def _change(new: Point, old: Point, mode: str, tolerance: float) -> Change:
    saved_us, median_us = old[mode]["median_us"], new[mode]["median_us"]
    allowed_us = max(tolerance * saved_us, old[mode]["spread_us"] + new[mode]["spread_us"])
    return Change(
        new["dims"], mode, saved_us, median_us, allowed_us, median_us - saved_us > allowed_us
    )


def _differences(new: Point, old: Point) -> list[str]:
    now, then = (
        {
            "the GPU": each["gpu"],
            "the number of ranks": each.get("ranks", 1),
            "the precision": each.get("precision", "auto"),
            "the KV cache": each.get("kv_cache", "auto"),
            **each["dims"],
        }
        for each in (new, old)
    )
    return [
        f"{key} was {then.get(key, 'absent')} and is {now.get(key, 'absent')}"
        for key in then | now
        if then.get(key) != now.get(key)
    ]


def _is_measurement(point: object) -> bool:
    match point:
        case {"gpu": str(), "dims": dict(), "plain": plain, "programmatic": programmatic}:
            return _is_latency(plain) and _is_latency(programmatic)
    return False


def _is_latency(latency: object) -> bool:
    match latency:
        case {"median_us": int() | float() as median, "spread_us": int() | float() as spread}:
            return 0 < median < math.inf and 0 <= spread < math.inf
    return False
