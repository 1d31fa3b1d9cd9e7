"""Prompts into the KV cache a chunk at a time, with one CUDA graph for each size of chunk.

Eager ops would leave the GPU idle: a layer's take the host a millisecond.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from graphpdl.errors import PipelineError
from graphpdl.graph.capture import Captured, capture
from graphpdl.models.chunks import Chunk, exact_sizes, packed_chunks, padded_sizes, ridge_rows
from graphpdl.models.forward import Forward
from graphpdl.pipeline.memory import free_bytes
from graphpdl.pipeline.rehearse import rehearse

_LEAST_ROWS = 64  # One tile of the GEMM's.
_SAFE_ROWS = 256  # Which any pipeline gets, and which need little memory.
_MOST_ROWS = 8192  # More gain nothing, even with experts.
_WORKING_SPACE = 8  # An op's temporaries may be several times the results between steps.


class Prefill:
    def __init__(self, forward: Forward, tables: torch.Tensor) -> None:
        self._forward, self._tables = forward, tables
        self._ridge = ridge_rows(forward.fill_plan)
        self._graphs: dict[int, tuple[Captured, torch.Tensor]] = {}
        """By their rows, each with the chunk that it reads."""

    def prepare(self) -> None:
        """Capture every size, so that no later prompt waits. It runs chunks of padding."""
        forward = self._forward
        if self._graphs or not forward.on_gpu or not forward.fill_plan.calls:
            return
        sizes = self._sizes()
        forward.precompile((forward.fill_plan, rows) for rows in sizes)
        with torch.inference_mode(False):
            blank = packed_chunks([], forward.sequences, sizes)
            chunks = {rows: next(blank).to(forward.device) for rows in sizes}
        fills = {rows: functools.partial(self._fill, chunks[rows], rows) for rows in sizes[::-1]}
        for fill in fills.values():
            fill()
        # The largest comes first, so that the others fit in its memory.
        self._graphs = {
            rows: (capture(fill, forward.device, forward.pool)[0], chunks[rows])
            for rows, fill in fills.items()
        }

    def run(self, prompts: Sequence[Sequence[int]], report: Callable[[int], object]) -> None:
        """Sequence i gets `prompts[i]`. `report(tokens done)` comes between chunks."""
        tokens, done = sum(map(len, prompts)), 0
        if self._graphs:
            sizes = padded_sizes(tokens, sorted(self._graphs), self._ridge)
        else:
            sizes = exact_sizes(tokens, _SAFE_ROWS)
        chunks = packed_chunks(prompts, self._forward.sequences, sizes)
        for rows, packed in zip(sizes, chunks, strict=True):
            if self._graphs:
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
        forward, sizes = self._forward, exact_sizes(len(prompt), most_rows)
        packed = (each.to(forward.device) for each in packed_chunks([prompt], 1, sizes))
        chunks = map(Chunk.of, packed, sizes)
        return torch.cat([forward.chunk_logits(chunk, self._tables[:1]) for chunk in chunks])

    def close(self) -> None:
        self._graphs = {}

    def _fill(self, packed: torch.Tensor, rows: int) -> None:
        self._forward.fill(Chunk.of(packed, rows), self._tables)

    def _sizes(self) -> list[int]:
        """Powers of two, up to the first that holds every prompt. All ranks get the same."""
        forward, spec = self._forward, self._forward.plan.spec
        most = _MOST_ROWS if forward.shares_reads else _SAFE_ROWS
        most = _LEAST_ROWS if forward.has_slow_attention else most
        sizes = [_LEAST_ROWS]
        while sizes[-1] < min(most, forward.sequences * spec.dims.fixed["context"]):
            sizes.append(2 * sizes[-1])
        while sizes[-1] > _SAFE_ROWS and spec.ranks.any(not self._can_take(sizes[-1])):
            sizes.pop()
        return sizes

    def _can_take(self, rows: int) -> bool:
        """Whether every op is seen to accept that many, and there is memory for them."""
        forward = self._forward
        try:
            found = rehearse(forward.fill_plan, forward.meta_weights, rows)
        except PipelineError:
            return False
        return found.is_whole and _WORKING_SPACE * found.held_bytes <= free_bytes(forward.device)
