"""Finds NVRTC, the CUDA headers and nvdisasm, in wheels or else in a CUDA toolkit."""

import functools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc

from graphpdl.errors import CompileError


@dataclass(frozen=True)
class Nvrtc:
    version: str
    path: str
    size: int
    """Of the library, which tells apart patch releases that report the same version."""


@functools.cache
def find_nvrtc() -> Nvrtc:
    try:
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise CompileError(
            "NVRTC, which compiles the kernels, cannot be loaded: "
            "pip install 'nvidia-cuda-nvrtc>=13,<14'"
        ) from error
    return Nvrtc(f"{major}.{minor}", path, os.path.getsize(path) if os.path.isfile(path) else 0)


@functools.cache
def find_nvdisasm() -> str:
    path = _nvdisasm()
    if path is None:
        raise CompileError(
            "nvdisasm, which shows whether compiled code waits, was not found: "
            "pip install 'nvidia-cuda-nvdisasm>=13,<14'"
        )
    return path


@functools.cache
def include_directories() -> tuple[Path, ...]:
    """Where cuda_bf16.h and cuda/std/* lie. There may be none: our own kernels need neither."""
    found = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    directories = [Path(directory) for directory in found if directory]
    if tool := _nvdisasm():  # pathfinder overlooks a toolkit that is only on PATH.
        beside = Path(tool).resolve().parent.parent / "include"
        directories += [beside, beside / "cccl"] if (beside / "cuda.h").is_file() else []
    return tuple(dict.fromkeys(path.resolve() for path in directories if path.is_dir()))


def _nvdisasm() -> str | None:
    return pathfinder.find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")
