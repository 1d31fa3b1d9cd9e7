"""A command as one rank of a job that torchrun started. Alone, it is the first and only rank."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from graphpdl.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_joined = False


def size() -> int:
    """Cluster schedulers set WORLD_SIZE for a whole pod, so it counts only beside LOCAL_RANK."""
    return _number("WORLD_SIZE") if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return _number("RANK") if size() > 1 else 0


def is_first() -> bool:
    """Only the first rank prints results and writes files."""
    return rank() == 0


def join(device: str | None) -> ProcessGroup | None:
    """The job's group. On GPUs, this rank's own becomes the current device."""
    global _joined
    if size() == 1:
        return None
    import torch.distributed as dist

    if not dist.is_initialized():
        backend = _prepare(device)
        try:
            dist.init_process_group(backend)
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise DeviceError(
                f"cannot join the job's {size()} ranks ({cause}); start it with torchrun, or unset "
                "LOCAL_RANK to run alone"
            ) from error
        _joined = True
    return dist.group.WORLD


def leave() -> None:
    """After a command that every rank has finished."""
    if _joined:
        import torch.distributed as dist

        from graphpdl.graph.capture import close_collective_graphs

        close_collective_graphs()
        dist.destroy_process_group()


def _prepare(device: str | None) -> str:
    """Returns the backend."""
    import torch

    from graphpdl.runtime.device import resolve

    if device is not None and ":" in device:
        raise ArgumentError(
            f"--device is {device!r}, but each rank takes its own; pass cuda or cpu"
        )
    own, gpus = _number("LOCAL_RANK"), torch.cuda.device_count()
    if device != "cpu" and gpus:
        if own >= gpus:
            raise DeviceError(
                f"this machine runs more ranks than its {gpus} GPUs; pass torchrun "
                f"--nproc-per-node {gpus}, or graphpdl --device cpu"
            )
        torch.cuda.set_device(own)
    return "nccl" if resolve(device).type == "cuda" else "gloo"


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise ArgumentError(
            f"{name} is {text!r} beside LOCAL_RANK; expected a whole number, as torchrun sets it"
        )
    return int(text)
