"""One replay, kernel by kernel, and the steps on which it loses time. All pure."""

import re
from collections import defaultdict
from dataclasses import dataclass

PHASES = ("prefetching", "waiting", "working")


@dataclass(frozen=True)
class Span:
    """One kernel, copy or fill, in nanoseconds from the start of the replay.

    Each tuple holds evenly spaced quantiles over the CTAs, from the earliest to the latest.
    """

    name: str
    step: str | None
    weight_bytes: int
    blocks: int
    """The CTAs that left stamps; 0 where the times are the profiler's, which knows no phases."""
    entry_ns: tuple[int, ...]
    prefetched_ns: tuple[int, ...]
    waited_ns: tuple[int, ...]
    exit_ns: tuple[int, ...]
    trigger_ns: int | None
    """When the last CTA let the next kernel start; None if no CTA did so before its exit."""
    cache_bytes: int = 0

    @property
    def start_ns(self) -> int:
        return self.entry_ns[0]

    @property
    def end_ns(self) -> int:
        return self.exit_ns[-1]

    def __str__(self) -> str:
        return title(self.step, self.name)


@dataclass(frozen=True)
class Timeline:
    """One mode: its median traced replay, and what replays take with and without tracing."""

    spans: tuple[Span, ...]
    replay_us: float
    traced_replay_us: float

    @property
    def cost(self) -> float:
        """The share by which tracing lengthens a replay."""
        return self.traced_replay_us / self.replay_us - 1


@dataclass(frozen=True)
class Loss:
    """One kernel of a step, summed over the rounds of a `repeat`."""

    step: str | None
    name: str
    count: int
    weight_bytes: int
    ideal_us: float
    """Its bytes over the read ceiling."""
    plain_us: float
    programmatic_us: float
    lost_us: float
    """Programmatic minus ideal; negative if it loaded enough in the time of the kernel before."""
    cache_bytes: int = 0


_Group = tuple[str | None, str, int]


def title(step: str | None, name: str) -> str:
    return one_line(name if step in (None, name) else f"{step} ({name})")


def one_line(text: str) -> str:
    """A user's text, safe for a terminal and for SVG."""
    return "".join(character if character.isprintable() else " " for character in text)


def losses(plain: Timeline, programmatic: Timeline, bytes_per_second: float) -> list[Loss]:
    """From the most time lost to the least."""
    before, found = _charges(plain), []
    for group, charges in _charges(programmatic).items():
        weight_bytes = sum(span.weight_bytes for span, _ in charges)
        cache_bytes = sum(span.cache_bytes for span, _ in charges)
        ideal_us = (weight_bytes + cache_bytes) / bytes_per_second * 1e6
        plain_us, taken_us = (sum(us for _, us in each) for each in (before[group], charges))
        times = ideal_us, plain_us, taken_us, taken_us - ideal_us
        found.append(Loss(group[0], group[1], len(charges), weight_bytes, *times, cache_bytes))
    return sorted(found, key=lambda loss: -loss.lost_us)


def _charges(timeline: Timeline) -> defaultdict[_Group, list[tuple[Span, float]]]:
    """Kernels overlap, so each is charged from the end before its own; that sums to the whole."""
    charges, reached_ns = defaultdict(list), 0
    for span in sorted(timeline.spans, key=lambda span: span.end_ns):
        charges[_group_of(span)].append((span, (span.end_ns - reached_ns) / 1e3))
        reached_ns = span.end_ns
    return charges


def _group_of(span: Span) -> _Group:
    """Without a step's name, only the size of its weights tells one `linear` from another."""
    if span.step is None:
        return None, span.name, span.weight_bytes
    return re.sub(r"(\.\d+)+$", "", span.step), span.name, 0
