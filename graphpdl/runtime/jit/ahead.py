"""Compiling kernels side by side, ahead of their first launch."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from graphpdl.runtime.jit.source import KernelSource

_MOST_THREADS = 16  # NVRTC takes a few hundred MB in each.


@contextmanager
def compiling_ahead(programs: Iterable[KernelSource], device: torch.device) -> Iterator[None]:
    """They compile while the block runs, and its end waits for them."""
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        binaries = threads.map(lambda program: program.binary(device), programs)
        yield
        list(binaries)
    finally:
        threads.shutdown(cancel_futures=True)
