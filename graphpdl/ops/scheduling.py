"""When an op's kernels start, prefetch and trigger. None of it changes a result."""

import math
from dataclasses import dataclass

from graphpdl.runtime.device import Gpu

NEVER = -1
"""The value of a ratio that turns its overlap or prefetch off."""

_CYCLES_PER_NS = 1.755  # An H100 under load.


@dataclass(frozen=True)
class Scheduling:
    """The arguments that every kernel op takes. A ratio of None leaves the choice to the op."""

    pdl: bool = True
    """Whether its kernels may start before the ones before them have ended."""
    overlap_ratio: float | None = None
    """The share of its work that a CTA has done when it triggers."""
    prefetch_ratio: float | None = None
    """The share of its weights that a CTA may prefetch before its wait."""
    sm_count: int | None = None
    """The most SMs to use."""

    @property
    def triggers(self) -> bool:
        """For a kernel so short that it triggers at entry, or else never."""
        return self.overlap_ratio != NEVER

    @property
    def trigger_phase(self) -> int:
        """For a row kernel: at entry (0), after its wait (1), halfway (2), last (3) or NEVER."""
        if not self.triggers:
            return NEVER
        return 1 + int(2 * self.overlap_ratio) if self.overlap_ratio else 0

    @property
    def prefetch_share(self) -> float:
        """From 0 to 1, so that NEVER and 0 mean the same."""
        return 1.0 if self.prefetch_ratio is None else max(0.0, self.prefetch_ratio)

    @property
    def prefetches(self) -> bool:
        """Whether any weight may be prefetched before the wait."""
        return self.prefetch_share > 0

    def early_stages(self, stages: int) -> int:
        """How many of a CTA's `stages` it may issue before its wait."""
        return math.ceil(self.prefetch_share * stages)


DEFAULT = Scheduling()


def cycles_to_read(size: int, h100_bytes_per_ns: int, gpu: Gpu) -> int:
    """For kernels that space their requests by an SM's clock, at a like share of any memory."""
    return int(size / (h100_bytes_per_ns * gpu.memory_speed) * _CYCLES_PER_NS * gpu.sm_speed)
