"""Prompts into the KV cache a chunk at a time, with one CUDA graph for each size of chunk.

Eager ops would leave the GPU idle: a layer's take the host a millisecond.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from graphpdl.errors import PipelineError
from graphpdl.graph.capture import Captured, capture
from graphpdl.models.batch import Batch
from graphpdl.models.chunks import Chunk, exact_sizes, packed_chunks, padded_sizes, ridge_rows
from graphpdl.models.forward import Forward
from graphpdl.models.pages import SAFE_ROWS
from graphpdl.pipeline.memory import free_bytes
from graphpdl.pipeline.rehearse import rehearse

_LEAST_ROWS = 64  # One tile of the GEMM's.
_MOST_ROWS = 8192  # The GEMMs are at full speed from 2,048, but long contexts still gain.
_WORKING_SPACE = 8  # An op's temporaries may be several times the results between steps.


class Prefill:
    def __init__(self, forward: Forward, batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        self._ridge = ridge_rows(forward.fill_plan)
        self._graphs: dict[int, tuple[Captured, torch.Tensor]] = {}
        """By their rows, each with the chunk that it reads."""
        self._sizes: list[int] = []
        """Those that have a graph, or may get one. None do off a GPU."""
        self.captures_all = True
        """Every size at the first prompt, so that no later one waits; or else only its own."""

    def prepare(self, tokens: int) -> None:
        """Capture what `run` needs for that many. It runs chunks of padding."""
        forward = self._forward
        if not forward.on_gpu or not forward.fill_plan.calls:
            return
        self._sizes = self._sizes or chunk_sizes(forward, self._batch.most_chunk)
        wanted = self._sizes if self.captures_all else self._split(tokens)
        # The largest comes first, so that the others fit in its memory.
        if sizes := sorted({*wanted} - {*self._graphs}, reverse=True):
            self._capture(sizes)

    def run(self, prompts: Sequence[Sequence[int]], report: Callable[[int], object]) -> None:
        """Sequence i gets `prompts[i]`. `report(tokens done)` comes between chunks."""
        tokens, done = sum(map(len, prompts)), 0
        sizes = self._split(tokens)
        chunks = packed_chunks(prompts, self._forward.sequences, sizes)
        for rows, packed in zip(sizes, chunks, strict=True):
            if self._sizes:
                graph, chunk = self._graphs[rows]
                chunk.copy_(packed)  # Which waits for the chunk before.
                graph.replay()
                report(done)
            else:
                report(done)
                self._fill(packed.to(self._forward.device), rows)
            done += rows

    def logits(self, prompt: Sequence[int], most_rows: int) -> torch.Tensor:
        """Of every token, eagerly."""
        forward, places = self._forward, self._batch.places(1)
        sizes = exact_sizes(len(prompt), min(most_rows, self._batch.most_chunk or most_rows))
        packed = (each.to(forward.device) for each in packed_chunks([prompt], 1, sizes))
        chunks = map(Chunk.of, packed, sizes)
        return torch.cat([forward.chunk_logits(chunk, places) for chunk in chunks])

    def close(self) -> None:
        self._graphs, self._sizes = {}, []

    def _split(self, tokens: int) -> list[int]:
        if self._sizes:
            return padded_sizes(tokens, self._sizes, self._ridge)
        return exact_sizes(tokens, SAFE_ROWS)

    def _capture(self, sizes: list[int]) -> None:
        forward = self._forward
        forward.precompile((forward.fill_plan, rows) for rows in sizes)
        with torch.inference_mode(False):
            blanks = [c.to(forward.device) for c in packed_chunks([], forward.sequences, sizes)]
        for packed, rows in zip(blanks, sizes, strict=True):
            self._fill(packed, rows)
        for packed, rows in zip(blanks, sizes, strict=True):
            fill = functools.partial(self._fill, packed, rows)
            self._graphs[rows] = capture(fill, forward.device, forward.pool)[0], packed

    def _fill(self, packed: torch.Tensor, rows: int) -> None:
        self._forward.fill(Chunk.of(packed, rows), self._batch.places(self._batch.rows))


def chunk_sizes(forward: Forward, limit: int | None = None) -> list[int]:
    """Powers of two, up to the first that holds every prompt. All ranks get the same."""
    spec, sizes = forward.plan.spec, [_LEAST_ROWS]
    most = _MOST_ROWS if forward.shares_reads else SAFE_ROWS
    most = _LEAST_ROWS if forward.has_slow_attention else most
    while sizes[-1] < min(most, forward.sequences * spec.dims.fixed["context"]):
        sizes.append(2 * sizes[-1])
    sizes = [size for size in sizes if limit is None or size <= limit]
    while sizes[-1] > SAFE_ROWS and spec.ranks.any(not _can_take(forward, sizes[-1])):
        sizes.pop()
    return sizes


def _can_take(forward: Forward, rows: int) -> bool:
    """Whether every op is seen to accept that many, and there is memory for them."""
    try:
        found = rehearse(forward.fill_plan, forward.meta_weights, rows)
    except PipelineError:
        return False
    return found.is_whole and _WORKING_SPACE * found.held_bytes <= free_bytes(forward.device)
