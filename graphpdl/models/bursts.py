"""Keeping the GPU ahead of the host that reads its tokens."""

from collections import deque
from collections.abc import Callable, Iterator

import torch

from graphpdl.ops.sample import NO_TOKEN

_BURST = 4  # Replays between two events. Fewer cost more events; more run further past a stop.
_BURSTS_QUEUED = 2


def bursts(
    opening: Callable[[], torch.Tensor],
    step: Callable[[], torch.Tensor],
    history: torch.Tensor,
    count: int,
) -> Iterator[list[list[int]]]:
    """Take `count` steps, and yield the ids that they write to `history`, a few steps at a time.

    The first is `opening`, and its ids come by themselves, as soon as they exist.
    One NaN among a row's first logits gives NO_TOKEN, since a fault in lm_head leaves just that.
    """

    def run(number: int) -> None:
        logits = step() if number else opening()
        if number == 0:
            history[0, : len(logits)].masked_fill_(logits.isnan().any(dim=-1), NO_TOKEN)

    if not history.is_cuda:
        for number in range(count):
            run(number)
            yield [history[number].tolist()]
        return
    main, side = torch.cuda.current_stream(history.device), torch.cuda.Stream(history.device)
    queued: deque[tuple[slice, torch.cuda.Event]] = deque()
    taken = 0
    while queued or taken < count:
        while len(queued) < _BURSTS_QUEUED and taken < count:
            first, taken = taken, min(taken + _BURST, count) if taken else 1
            for number in range(first, taken):
                run(number)
            queued.append((slice(first, taken), main.record_event()))
        steps, finished = queued.popleft()
        finished.synchronize()
        with torch.cuda.stream(side):
            chosen = history[steps].tolist()
        yield chosen
