"""Which pages of the KV cache each sequence of a batch gets. All pure.

A windowed layer's cache is smaller than the context. Each sequence has a ring of pages for its
window, and the earlier pages of all prompts pass through one more ring, which holds a chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.sequences import TABLES, is_attention
from graphpdl.runtime.arithmetic import ceil_div

WINDOW_TABLES, WINDOW_BLOCKS = "window_tables", "window_blocks"

SAFE_ROWS = 256  # The chunk that any pipeline gets, and that needs little memory.
_USUAL_CHUNK = 4096  # Larger chunks gain a little speed, and cost cache in every windowed layer.


@dataclass(frozen=True)
class Pages:
    sequences: int
    table: int
    """The pages of a whole context."""
    block_size: int
    blocks: int
    window: int | None = None
    """The widest that reads these pages, or None if some step may read them all."""

    @classmethod
    def of(cls, plan: Plan, tables: str) -> "Pages":
        dims, windowed = plan.spec.dims.fixed, tables == WINDOW_TABLES
        return cls(
            plan.spec.dims.buckets[-1],
            dims["table"],
            dims["block_size"],
            dims[WINDOW_BLOCKS if windowed else "blocks"],
            _widest_window(plan) if windowed else None,
        )

    def blocks_for(self, chunk: int = _USUAL_CHUNK) -> int:
        """The fewest with which prefill can take that many rows at once."""
        whole = self.sequences * self.table
        if self.window is None:
            return whole
        own, passing = self._touched(self.window), self._touched(self.window + chunk - 1)
        return min(whole, self.sequences * own + passing)

    @property
    def most_chunk(self) -> int | None:
        """The most rows that prefill can take at once, if there is a limit."""
        if self.window is None or self.blocks >= self.sequences * self.table:
            return None
        passing = self.blocks - self.sequences * self._touched(self.window)
        return (passing - 1) * self.block_size + 2 - self.window

    def tables(self, lengths: Sequence[int] = ()) -> torch.Tensor:
        """On the host, for prompts that prefill takes end to end, and for all that follows them."""
        rows, pages = (torch.arange(n, device="cpu") for n in (self.sequences, self.table))
        if self.window is None or self.most_chunk is None:
            return rows[:, None] * self.table + pages
        ring = self._touched(self.window)
        tables, first, passed = rows[:, None] * ring + pages % ring, self.sequences * ring, 0
        for table, length in zip(tables, lengths, strict=False):
            count = max(0, length - self.window) // self.block_size
            table[:count] = first + (passed + pages[:count]) % (self.blocks - first)
            passed += count
        return tables

    def _touched(self, tokens: int) -> int:
        """The most pages that so many consecutive tokens lie in."""
        return ceil_div(tokens - 1, self.block_size) + 1


def _widest_window(plan: Plan) -> int | None:
    """None unless only windowed attention takes the tables, and no other step has its caches."""
    readers = [call for call in plan.calls if WINDOW_TABLES in call.tensors.values()]
    windows = [call.step.scalars.get("window") if is_attention(call) else None for call in readers]
    caches = {name for call in readers for name in call.tensors.values() if name in plan.state}
    others = (call for call in plan.calls if call.tensors.get(TABLES) != WINDOW_TABLES)
    if any(caches & {*call.tensors.values()} for call in others):
        return None
    widths = [window for window in windows if isinstance(window, int) and window > 0]
    return max(widths, default=1) if len(widths) == len(windows) else None
