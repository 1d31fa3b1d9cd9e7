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
from graphpdl.models.usage import routing_matters
from graphpdl.runtime.launches import Chosen, noting_choices
from graphpdl.runtime.reads import Attended, cache_bytes_at, noting_attention, weight_bytes

_MOST_GRAPHS = 64


@dataclass(frozen=True)
class DecodeStep:
    """Off a GPU it is an eager call, and has no graph."""

    run: Callable[[], torch.Tensor]
    """Returns the logits. They and `choices` are good until any graph of the pool replays."""
    captured: Captured | None = None
    choices: Sequence[Chosen] = ()
    """The graph's own tensors of expert ids, where the bytes that it reads depend on them."""
    attended: Sequence[Attended] = ()

    def weight_bytes(self) -> int:
        """What the last replay read. With `choices` it synchronises."""
        return sum(weight_bytes(self.captured.launches, self.choices)) if self.captured else 0

    def bytes_read(self, lengths: Sequence[int], steps: int = 1) -> int:
        """With the KV cache, if the first step attends to `lengths` tokens. 0 without kernels."""
        if not steps or not (weights := self.weight_bytes()):
            return 0
        last = torch.tensor(lengths, device="cpu") - 1
        positions = last + torch.arange(steps, device="cpu")[:, None]
        return steps * weights + cache_bytes_at(self.attended, positions)


class DecodeSteps:
    def __init__(self, forward: Forward, batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        self._steps: dict[tuple[int, Sampling, bool], DecodeStep] = {}

    def get(self, rows: int, sampling: Sampling, resumed: bool = False) -> DecodeStep:
        """For that many sequences, captured if it is new. Place the batch afterwards.

        A `resumed` one finishes the step that prefill began.
        """
        buckets = self._forward.plan.spec.dims.buckets
        key = next(bucket for bucket in buckets if bucket >= rows), sampling, resumed
        if not self._forward.on_gpu:
            return DecodeStep(functools.partial(self._batch.advance, *key))
        if key not in self._steps:
            if len(self._steps) >= _MOST_GRAPHS:
                del self._steps[next(iter(self._steps))]
            self._steps[key] = self._capture(*key)
        return self._steps[key]

    def close(self) -> None:
        self._steps.clear()

    def _capture(self, bucket: int, sampling: Sampling, resumed: bool) -> DecodeStep:
        forward = self._forward
        advance = functools.partial(self._batch.advance, bucket, sampling, resumed)
        forward.precompile([(forward.plan, bucket)])
        self._batch.place([], [])  # The warm-up is all padding, and so leaves the KV cache alone.
        advance()
        # Later steps overwrite a resumed one's choices, so it counts the most that it can read.
        routed = routing_matters(forward.plan, bucket) and not resumed
        with noting_choices() if routed else nullcontext() as noted, noting_attention() as attended:
            captured, logits = capture(advance, forward.device, forward.pool)

        def replay() -> torch.Tensor:
            captured.replay()
            return logits

        return DecodeStep(replay, captured, noted or (), attended)
