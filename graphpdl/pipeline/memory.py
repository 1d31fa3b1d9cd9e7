"""Refusing a pipeline that is too big, before it takes any memory."""

import math
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from graphpdl.errors import DeviceError
from graphpdl.formats.packed import Packed
from graphpdl.formats.weight import packed_of
from graphpdl.pipeline.loading.weights import Recipe
from graphpdl.pipeline.spec.schema import Declared
from graphpdl.pipeline.words import amount
from graphpdl.runtime.device import runs_kernels

_REFERENCE_BYTES = 12  # For each element of a matrix: its values, scales and product in float32.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def tensor_bytes(tensors: Iterable[Declared], rows: int) -> int:
    return sum(math.prod(one.shape_at(rows)) * one.dtype.itemsize for one in tensors)


def weight_needs(recipes: Iterable[Recipe], device: torch.device) -> dict[str, int]:
    distinct = set(recipes)
    scratch = [recipe.staging_bytes for recipe in distinct]
    has_kernels = device.type == "cuda" and runs_kernels(device)
    scratch += [_scratch_bytes(packed_of(recipe.meta), has_kernels) for recipe in distinct]
    return {"weights": sum(r.nbytes for r in distinct), "working space": max(scratch, default=0)}


def _scratch_bytes(weight: Packed, has_kernels: bool) -> int:
    """What a product with it takes for a moment."""
    size, is_stack = math.prod(weight.shape[-2:]), len(weight.shape) == 3
    if not has_kernels:
        return _REFERENCE_BYTES * size
    is_unpacked = not is_stack and weight.operand() is not weight.format  # For many rows.
    return weight.operand().row_bytes(size) if is_unpacked else 0


def require_memory(subject: str, needs: dict[str, int], device: torch.device) -> None:
    total, free = sum(needs.values()), free_bytes(device)
    if total > free:
        parts = ", ".join(f"{amount(size)} of {what}" for what, size in needs.items() if size)
        raise DeviceError(
            f"{subject}: needs {amount(total)} of memory ({parts}) but {device} has "
            f"{amount(free)} free; use smaller dims or a larger device"
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    bounds = [sys.maxsize]
    with suppress(OSError):
        available = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        bounds += [int(kibibytes) << 10 for kibibytes in available]
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            bounds.append(int(Path(limit).read_text()))
    return min(bounds)
