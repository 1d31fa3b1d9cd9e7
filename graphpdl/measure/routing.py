"""Varies a step's routing from replay to replay, and finds what it then reads."""

import statistics
from collections.abc import Callable
from dataclasses import replace

import torch

from graphpdl.graph.wrap import Prepared
from graphpdl.measure.traffic import Traffic
from graphpdl.runtime.launches import has_experts, noting_choices
from graphpdl.runtime.reads import noting_attention

_VARIANTS = 8


class Variants:
    """A call's arguments, and for a step with experts, others like them that route differently.

    Rotating the columns of the activations keeps their sizes and changes every router's logits.
    """

    def __init__(self, prepared: Prepared, reset: Callable[[], object]) -> None:
        self._prepared, self._reset = prepared, reset
        self._count = _VARIANTS if has_experts(prepared.captured.launches) else 1

    def load(self, turn: int) -> None:
        self._reset()
        self._prepared.load()
        if shift := turn % self._count:
            with torch.inference_mode():  # Which may write to tensors made in any mode.
                for buffer in self._prepared.inputs:
                    if buffer.dtype == torch.bfloat16 and buffer.dim() > 1:
                        buffer.copy_(buffer.roll(shift, dims=-1))

    def traffic(self) -> Traffic:
        """The mean over the variants. To see their routing and positions, the step runs eagerly."""
        launches = self._prepared.captured.launches
        if not launches:
            return Traffic.of(launches)
        found = []
        for turn in range(self._count):
            self.load(turn)
            with noting_choices() as choices, noting_attention() as attended:
                self._prepared.run()
            found.append(Traffic.of(launches, choices, attended))
        return replace(found[0], weight_bytes=round(statistics.mean(t.weight_bytes for t in found)))
