"""How prompts are cut into chunks, and what a chunk holds. All pure."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from graphpdl.pipeline.plan import Plan

PADDING = -1

_DENSE_RIDGE = 256  # The rows that take as long to multiply by a matrix as it takes to read.


class Chunk(NamedTuple):
    """Views of one tensor, so that one copy brings a chunk to the device."""

    ids: torch.Tensor
    positions: torch.Tensor
    owners: torch.Tensor
    """The sequence of each row."""
    query_starts: torch.Tensor

    @classmethod
    def of(cls, packed: torch.Tensor, rows: int) -> "Chunk":
        return cls(*packed.tensor_split([rows, 2 * rows, 3 * rows]))


def packed_chunks(
    prompts: Sequence[Sequence[int]], sequences: int, sizes: Iterable[int]
) -> Iterator[torch.Tensor]:
    """The prompts end to end, on the host. Rows and sequences beyond them are padding."""
    lengths = [*map(len, prompts), *[0] * (sequences - len(prompts))]
    bounds, tokens, first = np.cumsum([0, *lengths]), itertools.chain(*prompts), 0
    for size in sizes:
        rows = min(size, bounds[-1] - first)
        places = np.arange(first, first + rows)
        owners = np.searchsorted(bounds, places, side="right") - 1
        lines = np.zeros((3, size), dtype=np.int64)
        lines[:, :rows] = np.fromiter(tokens, np.int64, rows), places - bounds[owners], owners
        lines[1, rows:] = PADDING
        yield torch.from_numpy(np.append(lines, (bounds - first).clip(0, rows)))
        first += rows


def exact_sizes(tokens: int, most: int) -> list[int]:
    return [min(most, tokens - first) for first in range(0, tokens, most)]


def padded_sizes(tokens: int, sizes: Sequence[int], ridge: float) -> list[int]:
    """The quickest chunks of those `sizes` to hold the tokens. `sizes` double from the first.

    Padding costs rows, and one more chunk costs one more read of the weights.
    """
    whole, rest = divmod(tokens, sizes[-1])
    if whole or not rest:
        return [sizes[-1]] * whole + (padded_sizes(rest, sizes, ridge) if rest else [])
    above = next(size for size in sizes if size >= rest)
    options = [[above]]
    if above > max(rest, sizes[0]):
        options.append([above // 2, *padded_sizes(rest - above // 2, sizes, ridge)])
    return min(options, key=lambda option: sum(math.hypot(size, ridge) for size in option))


def ridge_rows(plan: Plan) -> float:
    """The rows at which a chunk's arithmetic catches up with its reads.

    Experts raise it, since a row uses few of those that are read. The root allows for small
    experts being multiplied less efficiently, as Qwen3-30B-A3B's were measured to be.
    """
    held = used = 1.0
    for call in plan.calls:
        names = () if call.step.op.name == "embedding" else call.tensors.values()
        for weight in (plan.weights[name] for name in names if name in plan.weights):
            top_k, count = call.step.scalars.get("top_k"), math.prod(weight.own_shape)
            held += count
            if len(weight.shape) == 3 and isinstance(top_k, int):
                count = count * top_k // weight.shape[0]
            used += count
    return _DENSE_RIDGE * math.sqrt(held / used)
