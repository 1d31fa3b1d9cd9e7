"""The sequences being decoded, kept on the device so that a step needs nothing from the host."""

import functools
from collections.abc import Sequence

import torch

from graphpdl.models.chunks import PADDING
from graphpdl.models.forward import Forward, Inputs
from graphpdl.models.pages import WINDOW_TABLES, Pages
from graphpdl.models.sampling import Sampling
from graphpdl.pipeline.registry import is_built_in
from graphpdl.pipeline.sequences import SLOTS, TABLES


class Batch:
    """Each row's token, position, block tables and slot."""

    def __init__(self, forward: Forward) -> None:
        self._forward, dims = forward, forward.plan.spec.dims
        self.rows = rows = dims.buckets[-1]
        inputs = forward.plan.spec.inputs
        self._windows = Pages.of(forward.plan, WINDOW_TABLES) if WINDOW_TABLES in inputs else None
        self.most_chunk = self._windows.most_chunk if self._windows else None
        """The rows that the windowed layers' cache holds beside the windows, if it has a limit."""
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=forward.device)
        with torch.inference_mode(False):
            self.ids, self._seed = zeros(rows), zeros(1)
            # Each row's position and then the step's number, so that one kernel advances them all.
            self._counters, self.strides = zeros(rows + 1), zeros(rows + 1)
            self.history = zeros(dims.fixed["context"], rows)
            """The ids that each step since `place` sampled."""
            places = {TABLES: Pages.of(forward.plan, TABLES).tables()}
            if self._windows:
                places[WINDOW_TABLES] = self._windows.tables()
            if SLOTS in inputs:
                places[SLOTS] = torch.arange(rows)
            self._places = {name: entries.to(forward.device) for name, entries in places.items()}
        self._has_users_ops = not all(is_built_in(call.step.op) for call in forward.plan.calls)

    def places(self, rows: int) -> Inputs:
        """The tables and slots of the first rows, which graphs may hold."""
        return {name: entries[:rows] for name, entries in self._places.items()}

    def make_room(self, lengths: Sequence[int]) -> None:
        """Give pages to prompts of those lengths, and to the tokens that follow them."""
        if self._windows and self.most_chunk:
            self._places[WINDOW_TABLES].copy_(self._windows.tables(lengths))

    def place(self, ids: Sequence[int], positions: Sequence[int], seed: int = 0) -> None:
        """Set the token that each row reads next. Rows beyond these are padding."""
        spare = self.rows - len(ids)
        self.ids.copy_(torch.tensor([*ids, *[0] * spare], device="cpu"))
        self._counters.copy_(torch.tensor([*positions, *[PADDING] * spare, 0], device="cpu"))
        self.strides.copy_(torch.tensor([*[1] * len(ids), *[0] * spare, 1], device="cpu"))
        self._seed.fill_(seed)

    def advance(self, bucket: int, sampling: Sampling, resumed: bool = False) -> torch.Tensor:
        """Take one decode step, or the rest of the one that prefill began. Returns its logits."""
        ids, positions = self.ids[:bucket], self._counters[:bucket]
        forward = self._forward.resumed_logits if resumed else self._forward.logits
        logits = forward(ids, positions, self.places(bucket))
        sampling.draw(logits, self._seed, positions, out=ids)
        self.history.index_copy_(0, self._counters[-1:], self.ids[None])
        self._counters.add_(self.strides)
        if self._has_users_ops:  # Our embedding takes NO_TOKEN, and torch's would assert.
            ids.clamp_(min=0)
        return logits
