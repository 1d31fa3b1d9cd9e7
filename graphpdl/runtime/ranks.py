"""The processes that hold one model between them, and what they exchange."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.runtime.device import is_capturing

# torch 2.13 renames it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count`. All of them must call a method, and in the same order.

    With one rank, no method does any work.
    """

    rank: int = 0
    count: int = 1
    group: dist.ProcessGroup | None = None
    device: torch.device | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.count}"

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up the ranks' contiguous tensors, in place. Every rank gets the same bits."""
        if self.count > 1 and tensor.numel():
            with self._exchanging():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """The ranks' tensors, along a new first dimension."""
        if self.count == 1 or not tensor.numel():
            return tensor.expand(self.count, *tensor.shape)
        stacked, own = tensor.new_empty(self.count, *tensor.shape), tensor.contiguous()
        with self._exchanging():
            _all_gather(stacked.view(-1), own.view(-1), group=self.group)
        return stacked

    def meet(self) -> None:
        """Hold up the stream, but not the host, until every rank's has come this far."""
        if self.count > 1:
            self.sum_(torch.zeros(1, device=self.device))

    def largest(self, value: float) -> float:
        """The same on every rank, so a loop that it steers keeps them in step."""
        return max(self._of_each(value, torch.float64))

    def first(self, value: int) -> int:
        """Rank 0's."""
        return int(self._of_each(value, torch.int64)[0])

    def require_same(self, what: str, *values: object) -> None:
        """Compares the values' text. Ranks that went on with different ones would hang, or err."""
        if self.count == 1:
            return
        digest = int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7], "little")
        digests = self._of_each(digest, torch.int64)
        if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
            raise ArgumentError(
                f"rank {others[0]} was given other {what} than rank 0; pass the same on every rank"
            )

    def _of_each(self, value: float, dtype: torch.dtype) -> list[float]:
        if self.count == 1:
            return [value]
        return self.stack(torch.tensor(value, dtype=dtype, device=self.device)).tolist()

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_capturing():
                raise
            cause = str(error).strip().partition("\n")[0]
            raise DeviceError(
                f"{self} lost touch with the others. One has probably died, so look for the cause "
                f"in its output; torch.distributed said: {cause}"
            ) from error


ALONE = Ranks()


def ranks_of(group: object, device: torch.device) -> Ranks:
    """For a user's `group`, whose collectives will be on `device`."""
    if group is None:
        return ALONE
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"group is {group!r:.80}; expected a torch.distributed process group that this "
            "process belongs to, such as torch.distributed.group.WORLD"
        )
    if group.size() == 1:
        return ALONE
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device.type == "cuda" and backends.get("cuda", "gloo") == "gloo":
        raise ArgumentError(
            f"group has no NCCL backend, which a graph on {device} needs; "
            "call init_process_group('nccl'), or pass device='cpu'"
        )
    if device.type not in backends:
        raise ArgumentError("group has no backend for the CPU; call init_process_group('gloo')")
    return Ranks(group.rank(), group.size(), group, device)
