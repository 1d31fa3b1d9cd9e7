"""CUDA C++ to machine code, with NVRTC."""

import functools
from dataclasses import dataclass

from cuda.bindings import nvrtc

from graphpdl.errors import CompileError
from graphpdl.runtime.shipped import KERNELS


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str


@functools.cache
def headers() -> dict[str, str]:
    return {f"graphpdl/{path.name}": path.read_text() for path in sorted(KERNELS.glob("*.cuh"))}


def compile_kernel(source: str, name: str, architecture: str = "sm_90a") -> Binary:
    """`name` is a C++ expression for the kernel, such as `linear<Shape>`."""
    found = headers()
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(), b"kernel.cu", len(found),
        [text.encode() for text in found.values()], [key.encode() for key in found],
    )  # fmt: skip
    nvrtc.nvrtcAddNameExpression(program, name.encode())
    options = [f"-arch={architecture}".encode(), b"-std=c++20", b"-lineinfo"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        raise CompileError(log.decode().rstrip("\0"))
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    symbol = nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode()
    nvrtc.nvrtcDestroyProgram(program)
    return Binary(cubin, symbol)
