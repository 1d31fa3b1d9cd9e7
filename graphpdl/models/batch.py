"""The sequences being decoded, kept on the device so that a step needs nothing from the host."""

import functools
from collections.abc import Sequence

import torch

from graphpdl.models.chunks import PADDING
from graphpdl.models.forward import Forward
from graphpdl.models.sampling import Sampling
from graphpdl.pipeline.registry import is_built_in


class Batch:
    """Each row's token, position and block table. Row i owns the i-th share of the pages."""

    def __init__(self, forward: Forward) -> None:
        self._forward, dims = forward, forward.plan.spec.dims
        self.rows = rows = dims.buckets[-1]
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=forward.device)
        with torch.inference_mode(False):
            self.ids, self._seed = zeros(rows), zeros(1)
            # Each row's position and then the step's number, so that one kernel advances them all.
            self._counters, self.strides = zeros(rows + 1), zeros(rows + 1)
            self.history = zeros(dims.fixed["context"], rows)
            """The ids that each step since `place` sampled."""
            pages = torch.arange(rows * dims.fixed["table"], device=forward.device)
            self.tables = pages.view(rows, -1)
        self._has_users_ops = not all(is_built_in(call.step.op) for call in forward.plan.calls)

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
        logits = forward(ids, positions, self.tables[:bucket])
        sampling.draw(logits, self._seed, positions, out=ids)
        self.history.index_copy_(0, self._counters[-1:], self.ids[None])
        self._counters.add_(self.strides)
        if self._has_users_ops:  # Our embedding takes NO_TOKEN, and torch's would assert.
            ids.clamp_(min=0)
        return logits
