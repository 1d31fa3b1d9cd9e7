"""A user's own CUDA C++ kernel."""

import re
from collections.abc import Sequence

import torch

from graphpdl import _core
from graphpdl.errors import ArgumentError, CaptureError, CompileError, DeviceError
from graphpdl.runtime.device import H100, gpu_of, is_capturing, resolve
from graphpdl.runtime.inspect import sass
from graphpdl.runtime.jit.arguments import bind, geometry_of, writable
from graphpdl.runtime.jit.compiler import Binary
from graphpdl.runtime.jit.program import Argument, Geometry, Program, memory_of

Size = int | Sequence[int]

_INTRINSICS = {
    "cudaGridDependencySynchronize": "graphpdl::wait",
    "cudaTriggerProgrammaticLaunchCompletion": "graphpdl::trigger",
}
_UNDEFINED = re.compile(rf'(?:identifier|has no) "({"|".join(_INTRINSICS)})"')


class Kernel:
    """The `__global__` function `name` of `source`, compiled now and with no need of a GPU.

    `waits=True` promises that each thread calls `graphpdl::wait()` before it writes global memory
    or reads anything but a `Weight`, and gets the kernel programmatic edges. Compiled code without
    a wait is refused here. Whether an access before the wait is a fault can depend on the
    arguments, so that is left to `graphpdl.check`.
    """

    def __init__(self, source: str, name: str, waits: bool = False) -> None:
        if not isinstance(source, str) or "\0" in source:
            raise ArgumentError(
                f"Kernel: source is a {type(source).__name__}; expected CUDA C++ as a string "
                "with no NUL in it"
            )
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ArgumentError(f"Kernel: name is {name!r}; expected a __global__ function's name")
        _require_bool("Kernel", waits=waits)
        if is_capturing():
            raise CaptureError(
                f"kernel {name!r} would have to be compiled during a capture; "
                "make the Kernel once, outside the step"
            )
        self._program, binary = _compiled(source, name, waits)
        self._parameters = binary.parameters
        if waits and not sass.inspect(binary).waits:
            raise CompileError(
                f"kernel {name!r} has waits=True but its compiled code never waits; include "
                "<graphpdl/pdl.cuh> and call graphpdl::wait() first, or pass waits=False"
            )

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def waits(self) -> bool:
        return self._program.waits

    def launch(
        self,
        grid: Size,
        block: Size,
        *args: object,
        smem: int = 0,
        cluster: Size | None = None,
        cooperative: bool = False,
        pdl: bool = True,
    ) -> None:
        """Launch on the current stream of the tensors' GPU. An empty grid launches nothing.

        A pointer takes a tensor (its first element's address), a `Weight` or None; a scalar takes
        a number; a struct takes bytes or a `ctypes.Structure`. `smem` is in bytes. `pdl=False`
        keeps this launch from starting early. On meta tensors the launch is only checked.
        A tensor counts as written, for `wrap` and autograd, unless its pointer is to const.
        """
        _require_bool(self.name, cooperative=cooperative, pdl=pdl)
        geometry = geometry_of(self.name, grid, block, smem, cluster, cooperative)
        arguments = bind(self.name, self._parameters, args)
        device = self._device_of(arguments)
        self._require_fit(geometry, device)
        if 0 in geometry.grid:
            return
        if is_capturing():
            _show_to_torch(arguments)
        try:
            self._program.launch(device, geometry, arguments, pdl)
        except _core.DriverError as error:
            raise DeviceError(
                f"{self.name}: the GPU refused grid={grid}, block={block}, smem={smem}, "
                f"cluster={cluster}, cooperative={cooperative}: {error}. A block must fit an SM's "
                "registers and shared memory, and a cooperative grid must fit the GPU at once"
            ) from error
        torch.autograd.graph.increment_version(writable(self._parameters, arguments))

    def __repr__(self) -> str:
        types = ", ".join(parameter.type for parameter in self._parameters)
        return f"Kernel({self.name}({types}), waits={self.waits})"

    def _device_of(self, arguments: Sequence[Argument]) -> torch.device:
        devices = list(dict.fromkeys(memory.device for memory in memory_of(arguments)))
        if len(devices) > 1:
            raise ArgumentError(
                f"{self.name}: the tensors are on {' and '.join(map(str, devices))}; "
                "move them to one GPU"
            )
        device = devices[0] if devices else resolve(None)
        if device.type not in ("cuda", "meta"):
            raise DeviceError(
                f"{self.name}: a Kernel runs only on a CUDA GPU, not on {device}; move its tensors "
                "there, or pass meta tensors to check the launch without running it"
            )
        return device

    def _require_fit(self, geometry: Geometry, device: torch.device) -> None:
        gpu = gpu_of(device) if device.type == "cuda" else H100
        if geometry.cluster and gpu.capability < (9, 0):
            raise DeviceError(f"{self.name}: {gpu.title} has no clusters; leave cluster out")
        if geometry.shared_bytes > (most := gpu.shared_bytes):
            raise ArgumentError(
                f"{self.name}: smem is {geometry.shared_bytes}; expected at most {most} bytes"
            )


def _show_to_torch(arguments: Sequence[Argument]) -> None:
    """A graph keeps alive only the memory that its capture saw pass through torch's dispatcher."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            argument.detach()


def _compiled(source: str, name: str, waits: bool) -> tuple[Program, Binary]:
    """nvcc declares CUDA's PDL intrinsics and NVRTC does not, though a source may have its own."""
    program = Program(source, name, name, waits)
    try:
        return program, _first_binary(program)
    except CompileError as error:
        if not (missing := sorted({*_UNDEFINED.findall(str(error))})):
            raise
    macros = "".join(f"#define {each} {_INTRINSICS[each]}\n" for each in missing)
    program = Program(f"#include <graphpdl/pdl.cuh>\n{macros}#line 1\n{source}", name, name, waits)
    return program, _first_binary(program)


def _first_binary(program: Program) -> Binary:
    """Hopper's code, unless the source is only for the later GPU that this machine has."""
    try:
        return program.binary()
    except CompileError:
        device = resolve(None)
        if device.type == "cuda" and gpu_of(device).capability > (9, 0):
            return program.binary(device)
        raise


def _require_bool(subject: str, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise ArgumentError(f"{subject}: {name} is {value!r}; expected True or False")
