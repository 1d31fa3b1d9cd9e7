"""A kernel's source, and what can be had from it without a GPU."""

import functools

import torch

from graphpdl.errors import CompileError
from graphpdl.runtime.device import gpu_of
from graphpdl.runtime.jit.compiler import (
    HOPPER,
    Binary,
    architecture_of,
    compile_kernel,
    included_by,
)
from graphpdl.runtime.jit.signature import parameter_names
from graphpdl.runtime.locks import new_lock


class KernelSource:
    """`entry` is the C++ expression for the kernel, and `name` what graphs and messages call it.

    `waits` declares that every thread waits before it touches anything but a `Weight`.
    """

    def __init__(self, source: str, entry: str, name: str, waits: bool) -> None:
        self.source, self.entry, self.name, self.waits = source, entry, name, waits
        self._binaries: dict[str, Binary] = {}
        self._lock = new_lock()

    def binary(self, device: torch.device | None = None) -> Binary:
        """The machine code for a GPU, or else for Hopper."""
        architecture = HOPPER
        if device is not None and device.type == "cuda":
            architecture = architecture_of(gpu_of(device))
        with self._lock:
            if architecture not in self._binaries:
                self._binaries[architecture] = self._compile(architecture)
            return self._binaries[architecture]

    @functools.cached_property
    def parameter_names(self) -> tuple[str, ...]:
        kernel = self.entry.partition("<")[0].rpartition("::")[2]
        for text in (self.source, *included_by(self.source).values()):
            if kernel in (found := parameter_names(text)):
                return found[kernel]
        raise CompileError(
            f"{self.name}: its source has no `__global__ void {kernel}(...)` to read names from; "
            "give that kernel plain, named parameters"
        )

    def _compile(self, architecture: str) -> Binary:
        return compile_kernel(self.source, self.entry, architecture)
