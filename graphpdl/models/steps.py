"""The decode step as one CUDA graph, for each bucket and way of sampling."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from graphpdl.graph.capture import Captured, capture
from graphpdl.models.batch import Batch
from graphpdl.models.forward import Forward
from graphpdl.models.sampling import Sampling
from graphpdl.models.usage import routing_matters, weight_bytes
from graphpdl.runtime.launches import Chosen, noting_choices

_MOST_GRAPHS = 32


@dataclass(frozen=True)
class DecodeStep:
    """Off a GPU it is an eager call, and has no graph."""

    run: Callable[[], torch.Tensor]
    """Returns the logits. They and `choices` are good until any graph of the pool replays."""
    captured: Captured | None = None
    choices: Sequence[Chosen] = ()
    """The graph's own tensors of expert ids, where the bytes that it reads depend on them."""

    def weight_bytes(self) -> int:
        """What the last replay read. With `choices` it synchronises."""
        return weight_bytes(self.captured.launches, self.choices) if self.captured else 0


class DecodeSteps:
    def __init__(self, forward: Forward, batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        self._steps: dict[tuple[int, Sampling], DecodeStep] = {}

    def get(self, rows: int, sampling: Sampling) -> DecodeStep:
        """For that many sequences, captured if it is new. Place the batch afterwards."""
        buckets = self._forward.plan.spec.dims.buckets
        key = next(bucket for bucket in buckets if bucket >= rows), sampling
        if not self._forward.on_gpu:
            return DecodeStep(functools.partial(self._batch.advance, *key))
        if key not in self._steps:
            if len(self._steps) >= _MOST_GRAPHS:
                del self._steps[next(iter(self._steps))]
            self._steps[key] = self._capture(*key)
        return self._steps[key]

    def close(self) -> None:
        self._steps.clear()

    def _capture(self, bucket: int, sampling: Sampling) -> DecodeStep:
        forward, advance = self._forward, functools.partial(self._batch.advance, bucket, sampling)
        forward.precompile([(forward.plan, bucket)])
        self._batch.place([], [])  # The warm-up is all padding, and so leaves the KV cache alone.
        advance()
        with noting_choices() if routing_matters(forward.plan, bucket) else nullcontext() as noted:
            captured, logits = capture(advance, forward.device, forward.pool)

        def replay() -> torch.Tensor:
            captured.replay()
            return logits

        return DecodeStep(replay, captured, noted or ())
