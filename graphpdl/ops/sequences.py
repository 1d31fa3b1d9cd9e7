"""What the ops that keep a cache or a state for each sequence share. Nothing here synchronises."""

import torch

from graphpdl.ops.checks import INDICES, Checks


def count_sequences(check: Checks, query_starts: torch.Tensor) -> int:
    if check.tensor("query_starts", query_starts, INDICES).dim() != 1 or len(query_starts) < 2:
        raise check.error(
            f"query_starts has shape {list(query_starts.shape)}; expected [sequences + 1], with "
            "each sequence's first row and then the end of the last"
        )
    return len(query_starts) - 1


def owners_of(
    positions: torch.Tensor, query_starts: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's sequence, and whether it has one. The sequences end at the first descent."""
    rows = torch.arange(len(positions), device=positions.device)
    if query_starts is None:
        return rows, torch.ones_like(rows, dtype=torch.bool)
    begins, ends = query_starts[:-1], query_starts[1:]
    in_order = (ends < begins).cumsum(0) == 0
    holds = in_order & (begins <= rows[:, None]) & (rows[:, None] < ends)
    return holds.int().argmax(1), holds.any(1)


def write_rows(
    cache: torch.Tensor, place: tuple[torch.Tensor, ...], fresh: torch.Tensor, writes: torch.Tensor
) -> None:
    """`cache[place] = fresh` where `writes`. The other rows repeat the first one that writes."""
    row = torch.arange(len(writes), device=writes.device).where(writes, writes.int().argmax())
    place = tuple(index[row] for index in place)
    cache[place] = fresh[row].where(writes.any(), cache[place])
