"""Finds NVRTC, the CUDA headers and nvdisasm, in wheels or else in a CUDA toolkit."""

import ctypes
import functools
import os
import shutil
import sys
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
        path = _load_nvrtc()
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise CompileError(
            "NVRTC, which compiles the kernels, cannot be loaded: "
            "pip install 'nvidia-cuda-nvrtc>=13,<14'"
        ) from error
    return Nvrtc(f"{major}.{minor}", path, os.path.getsize(path) if os.path.isfile(path) else 0)


@functools.cache
def known_capabilities() -> frozenset[tuple[int, int]]:
    """Those that this NVRTC compiles for."""
    find_nvrtc()
    _, numbers = nvrtc.nvrtcGetSupportedArchs()
    return frozenset(divmod(number, 10) for number in numbers)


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


def _load_nvrtc() -> str:
    try:
        return pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""
    except pathfinder.DynamicLibNotFoundError:
        if (path := in_wheel("lib/libnvrtc.so.13")) is None:
            raise
    # NVRTC asks for its builtins, and cuda-bindings for NVRTC, by name: each finds what is loaded.
    for library in (*Path(path).parent.glob("libnvrtc-builtins.so.*"), path):
        ctypes.CDLL(str(library))
    return path


def _nvdisasm() -> str | None:
    found = pathfinder.find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")
    return found or in_wheel("bin/nvdisasm")


def in_wheel(name: str) -> str | None:
    """pathfinder looks in site-packages, and not along PYTHONPATH or where a .pth file points."""
    paths = (os.path.join(folder, "nvidia", "cu13", name) for folder in sys.path)
    return next(filter(os.path.isfile, paths), None)
