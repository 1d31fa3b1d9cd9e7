"""The bytes that launches read: of `Weight`s, and of the KV cache."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from graphpdl.runtime.device import is_capturing
from graphpdl.runtime.launches import Chosen, Launch, current_record


@dataclass(frozen=True)
class CacheShape:
    """What decides an attention call's reads, besides its rows."""

    token_bytes: int
    """Of one token's keys and values."""
    reach: int
    """The tokens that a block table can address. A position past them is padding."""
    window: int

    def nbytes(self, positions: torch.Tensor, query_starts: torch.Tensor | None = None) -> int:
        """A sequence's rows share their reads. Without `query_starts` each row has its own."""
        last = positions.cpu().long()
        real = (last >= 0) & (last < self.reach)
        first = (last + 1 - self.window).clamp(min=0)
        if query_starts is None:
            return self.token_bytes * int((last + 1 - first)[real].sum())
        starts = query_starts.cpu().long().clamp(0, len(last)).tolist()
        own = (real[rows].nonzero() + rows.start for rows in map(slice, starts, starts[1:]))
        spans = (last[rows].max() + 1 - first[rows].min() for rows in own if len(rows))
        return self.token_bytes * int(sum(spans))


@dataclass(frozen=True, eq=False)
class Attended:
    """One call of `attention`."""

    cache: CacheShape
    positions: torch.Tensor
    query_starts: torch.Tensor | None
    launch: int | None
    """The index in the current record of the launch that reads the cache, if there is one."""

    def nbytes(self) -> int:
        """It synchronises."""
        return self.cache.nbytes(self.positions, self.query_starts)


_attended: ContextVar[list[Attended] | None] = ContextVar("attended", default=None)


@contextmanager
def noting_attention() -> Iterator[list[Attended]]:
    """Collect this thread's calls of `attention`. A capture's tensors are those of its replays."""
    calls: list[Attended] = []
    token = _attended.set(calls)
    try:
        yield calls
    finally:
        _attended.reset(token)


def note_attention(
    cache: torch.Tensor,
    positions: torch.Tensor,
    block_tables: torch.Tensor,
    query_starts: torch.Tensor | None,
    window: int,
    parameters: Sequence[str] = ("k_cache", "v_cache"),
) -> None:
    """The op calls it after its launches, of which the last that takes the cache reads it.

    `parameters` are the kernels' names for the caches, which all have the shape of `cache`.
    """
    if (calls := _attended.get()) is None or positions.is_meta or not len(positions):
        return
    if not is_capturing():
        positions = positions.clone()
        query_starts = None if query_starts is None else query_starts.clone()
    reach = block_tables.shape[1] * cache.shape[1]
    shape = CacheShape(len(parameters) * cache[0, 0].nbytes, reach, min(window, reach))
    latest_first = reversed(list(enumerate(current_record() or ())))
    readers = (i for i, one in latest_first if parameters[0] in one.program.parameter_names)
    calls.append(Attended(shape, positions, query_starts, next(readers, None)))


def cache_bytes_at(calls: Sequence[Attended], positions: torch.Tensor) -> int:
    """What those calls would read with a row, and a block table, for each of `positions`."""
    counts = Counter(call.cache for call in calls)
    return sum(count * cache.nbytes(positions) for cache, count in counts.items())


def weight_bytes(launches: Sequence[Launch], choices: Sequence[Chosen] = ()) -> list[int]:
    """For each launch. Of a stack of experts, it reads only those that its call chose."""
    pending = defaultdict(list)
    counts = torch.stack([choice.distinct() for choice in choices]).tolist() if choices else []
    for choice, count in zip(choices, counts, strict=True):  # All for one synchronisation.
        pending[choice.stack].append(choice.stack.nbytes * count // choice.stack.shape[0])

    def read_by(launch: Launch) -> int:
        chosen = [pending[weight].pop(0) for weight in launch.weights if pending.get(weight)]
        return sum(chosen) if chosen else launch.weight_bytes

    return list(map(read_by, launches))
