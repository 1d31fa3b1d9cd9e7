"""Loading and launching a kernel."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from cuda.bindings import driver

from graphpdl import _core
from graphpdl.errors import ArgumentError, CaptureError, DeviceError
from graphpdl.runtime import launches
from graphpdl.runtime.device import Gpu, gpu_of, is_capturing, require_cuda_13
from graphpdl.runtime.driver import call, on_gpu, primary_context
from graphpdl.runtime.environment import CAPABILITY
from graphpdl.runtime.jit.compiler import Binary
from graphpdl.runtime.jit.source import KernelSource
from graphpdl.runtime.read_only import ReadOnly, data_of
from graphpdl.runtime.tensor_map import TensorMap
from graphpdl.runtime.torch_private import current_stream_handle

Extent = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class PartOf:
    """A kernel argument: the address of a tensor that belongs to a weight, such as its scales."""

    source: ReadOnly | torch.Tensor
    part: torch.Tensor | None


Argument = torch.Tensor | ReadOnly | TensorMap | PartOf | int | float | bytes | None
"""Tensors and weights become addresses, None a null one, and bytes are passed as they are."""


class Slot(NamedTuple):
    """A kernel's parameter that takes one of a call's addresses, both by their numbers."""

    parameter: int
    address: int
    is_tensor_map: bool


@dataclass(frozen=True)
class Geometry:
    grid: Extent
    block: Extent
    shared_bytes: int = 0
    cluster: Extent | None = None
    cooperative: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """A launch that is about to be made."""

    program: Program
    device: torch.device
    geometry: Geometry
    arguments: Sequence[Argument]
    pdl: bool
    weight_bytes: int | None

    def launch(self) -> None:
        self.program.launch(self.device, self.geometry, self.arguments, self.pdl, self.weight_bytes)


_interceptor: ContextVar[Callable[[Call], None] | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting(interceptor: Callable[[Call], None] | None) -> Iterator[None]:
    """Hand this thread's launches to `interceptor`, whose own launches go through."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def is_intercepted() -> bool:
    return _interceptor.get() is not None


@dataclass(frozen=True)
class _Loaded:
    function: int
    binary: Binary
    has_pdl: bool


class Program(KernelSource):
    """A kernel that is compiled and loaded at its first launch on each GPU."""

    def __init__(self, source: str, entry: str, name: str, waits: bool) -> None:
        super().__init__(source, entry, name, waits)
        self._loaded: dict[int, _Loaded] = {}

    def launch(
        self,
        device: torch.device,
        geometry: Geometry,
        arguments: dict[str, Argument] | Sequence[Argument],
        pdl: bool = True,
        weight_bytes: int | None = None,
    ) -> None:
        """Launch on the device's current stream. On the meta device, only record the launch.

        `arguments` go by the names of the kernel's parameters, or else in their order.
        `weight_bytes` is for a kernel that does not read all of its weights.
        """
        if isinstance(arguments, dict):
            arguments = self._in_order(arguments)
        if (interceptor := _interceptor.get()) is not None:
            with intercepting(None):
                return interceptor(Call(self, device, geometry, arguments, pdl, weight_bytes))
        record = launches.current_record()
        node = 0
        if device.type != "meta":
            request = self.packed(device, geometry, arguments, pdl and record is None)
            node = request.launch(current_stream_handle(device.index))
        if record is not None:
            weights = tuple(
                dict.fromkeys(w for w in memory_of(arguments) if isinstance(w, ReadOnly))
            )
            read = sum(w.nbytes for w in weights) if weight_bytes is None else weight_bytes
            record.append(launches.Launch(self, launches.current_label(), pdl, weights, read, node))

    def load(self, device: torch.device) -> _Loaded:
        """Compile and load ahead of the first launch, which may then be inside a capture."""
        if device.index in self._loaded:
            return self._loaded[device.index]
        if is_capturing():
            raise CaptureError(
                f"kernel {self.name!r} would have to be compiled or loaded during a capture; "
                "run the step once with the same shapes before capturing it"
            )
        require_cuda_13()
        with self._lock, on_gpu(device.index):
            if device.index not in self._loaded:
                binary, gpu = self.binary(device), gpu_of(device)
                module = _module_of(binary, gpu)
                function = call(driver.cuModuleGetFunction, module, binary.symbol.encode())
                _allow_all_shared_memory(function, gpu)
                self._loaded[device.index] = _Loaded(int(function), binary, gpu.has_pdl)
            return self._loaded[device.index]

    def packed(
        self,
        device: torch.device,
        geometry: Geometry,
        arguments: Sequence[Argument],
        pdl: bool,
        slots: Sequence[Slot] = (),
    ) -> _core.Launch:
        """A launch as bytes. It holds no tensor, and reads the flag each time that it is made."""
        loaded = self.load(device)
        pairs = zip(arguments, loaded.binary.parameters, strict=True)
        return _core.Launch(
            primary_context(device.index),
            loaded.function,
            geometry.grid,
            geometry.block,
            geometry.shared_bytes,
            geometry.cluster,
            geometry.cooperative,
            pdl and self.waits and loaded.has_pdl,
            [_pack(argument, parameter.size) for argument, parameter in pairs],
            slots,
        )

    def _in_order(self, arguments: dict[str, Argument]) -> list[Argument]:
        names = self.parameter_names
        ordered = [arguments[name] for name in names if name in arguments]
        if len(ordered) == len(names) == len(arguments):
            return ordered
        faults = [f"lacks {name!r}" for name in names if name not in arguments]
        faults += [f"has a surplus {name!r}" for name in arguments if name not in names]
        raise ArgumentError(
            f"{self.name}: the launch {' and '.join(faults)}; expected {', '.join(names)}"
        )


def memory_of(arguments: Sequence[Argument]) -> list[torch.Tensor | ReadOnly]:
    """The tensors and weights that the arguments give a kernel access to."""
    sources = (a.source if isinstance(a, TensorMap | PartOf) else a for a in arguments)
    return [source for source in sources if isinstance(source, torch.Tensor | ReadOnly)]


def pointee_of(argument: Argument) -> torch.Tensor | None:
    """The tensor whose address an argument passes, bare or in a tensor map."""
    if isinstance(argument, PartOf):
        return argument.part
    source = argument.source if isinstance(argument, TensorMap) else argument
    return data_of(source) if isinstance(source, torch.Tensor | ReadOnly) else None


def _module_of(binary: Binary, gpu: Gpu) -> driver.CUmodule:
    try:
        return call(driver.cuModuleLoadData, binary.cubin)
    except DeviceError as error:
        if not gpu.stands_in:
            raise
        raise DeviceError(
            f"{error}: under {CAPABILITY} the driver compiles NVRTC's PTX, so it must be for a "
            "CUDA as late as NVRTC's. `graphpdl doctor` shows both"
        ) from None


def _allow_all_shared_memory(function: driver.CUfunction, gpu: Gpu) -> None:
    """Kernels can share an SM only if they agree on its split between L1 and shared memory."""
    attribute = driver.CUfunction_attribute
    static = call(
        driver.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
    )
    for name, value in [
        (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes - static),
        (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
    ]:
        call(driver.cuFuncSetAttribute, function, name, value)


def _pack(argument: Argument, size: int) -> bytes:
    match argument:
        case torch.Tensor():
            return struct.pack("Q", argument.data_ptr())
        case int():
            return argument.to_bytes(size, "little", signed=argument < 0)
        case None:
            return bytes(size)
        case float():
            return struct.pack("f" if size == 4 else "d", argument)
        case ReadOnly():
            return _pack(argument.data, size)
        case PartOf():
            return _pack(argument.part, size)
        case TensorMap():
            return argument.encode()
    return argument
