"""CUDA C++ to machine code, with NVRTC. No GPU is needed."""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from cuda.bindings import nvrtc

from graphpdl.errors import CompileError
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit import cache, signature, toolchain
from graphpdl.runtime.jit.signature import Parameter
from graphpdl.runtime.locks import new_lock
from graphpdl.runtime.shipped import KERNELS

HOPPER = "sm_90a"
SOURCE_FILE = "kernel.cu"
"""What messages call the source that was given."""

_OPTIONS = ("-std=c++20", f"-include={signature.PROBE_FILE}")
_VERSIONED_HEADERS = ("cuda_runtime_api.h", "cuda/std/__cccl/version.h", "crt/host_defines.h")
_INCLUDE = re.compile(r'#\s*include\s*[<"]([^>"\n]+)')
_PTX_PREAMBLE = re.compile(r"^\.(version|target|address_size)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    """Or PTX, for a virtual architecture."""
    symbol: str
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class Statistics:
    """Totals for this process. `seconds` is the time spent compiling, summed over threads."""

    compiled: int = 0
    cache_hits: int = 0
    seconds: float = 0.0


_statistics = Statistics()
_statistics_lock = new_lock()


def statistics() -> Statistics:
    return _statistics


def architecture_of(gpu: Gpu) -> str:
    """The target for one kind of card. From Hopper on, `a` adds that generation's instructions.

    A card that stands in for an older one gets PTX, which its driver compiles.
    """
    major, minor = gpu.capability
    return f"{'compute' if gpu.stands_in else 'sm'}_{major}{minor}{'a' if major >= 9 else ''}"


@functools.cache
def headers() -> dict[str, str]:
    """Our headers, by the names under which a source includes them."""
    paths = sorted(KERNELS.rglob("*.cuh"))
    shipped = {f"graphpdl/{p.relative_to(KERNELS)}": p.read_text(encoding="utf-8") for p in paths}
    return {**shipped, signature.PROBE_FILE: signature.PROBE}


def included_by(source: str) -> dict[str, str]:
    """Those of `headers` that a source includes, itself or through another."""
    found, unread = {}, [source, f"#include <{signature.PROBE_FILE}>"]
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name in headers() and name not in found:
                found[name] = headers()[name]
                unread.append(found[name])
    return found


def compile_kernel(source: str, name: str, architecture: str = HOPPER) -> Binary:
    """From the disk cache if it is there. `name` is a C++ expression, such as `linear<Shape>`."""
    # Line information costs no speed, and lets sass.py tell where an access was inlined from.
    return _compile(source, name, (f"-arch={architecture}", "-lineinfo", *_OPTIONS))


def compile_ptx(source: str, name: str, architecture: str) -> str:
    """The PTX from which `compile_kernel` makes its machine code, without line information."""
    options = (f"-arch={architecture.replace('sm_', 'compute_')}", *_OPTIONS)
    return _compile(source, name, options).cubin.decode().rstrip("\0")


def assemble(ptx: str, architecture: str) -> bytes:
    """The cubin for a module of PTX.

    nvJitLink would make relocatable code, which differs from `compile_kernel`'s. NVRTC takes only
    C++, so the module goes in as inline assembly that closes one empty kernel and opens another.
    """
    text = f"}}\n{_PTX_PREAMBLE.sub('', ptx)}\n.entry graphpdl_after() {{"
    source = (
        "struct Carrier {};\n"
        f"__global__ void graphpdl_before(Carrier) {{ asm volatile({json.dumps(text)}); }}"
    )
    return compile_kernel(source, "graphpdl_before", architecture).cubin


def _compile(source: str, name: str, options: tuple[str, ...]) -> Binary:
    inputs = [source, name, options, included_by(source), _toolchain_identity()]
    key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    # The key would not follow changes to a header of the user's own.
    cached = not any(os.path.isfile(path) for path in _INCLUDE.findall(source))
    if cached and (entry := cache.read(key)) is not None:
        _count(cache_hits=1)
        return _unpack(entry)
    started = time.perf_counter()
    binary = _run_nvrtc(source, name, options)
    _count(compiled=1, seconds=time.perf_counter() - started)
    if cached:
        cache.write(key, _pack(binary))
    return binary


@functools.cache
def _toolchain_identity() -> list[object]:
    """Tells versions apart but not places, so that a cache can move with its environment."""
    compiler = toolchain.find_nvrtc()
    paths = [d / name for d in toolchain.include_directories() for name in _VERSIONED_HEADERS]
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.is_file()]
    return [compiler.version, compiler.size, digests]


def _run_nvrtc(source: str, name: str, options: tuple[str, ...]) -> Binary:
    expressions = [name.encode(), signature.probe_of(name).encode()]
    flags = [*options, *(f"-I{directory}" for directory in toolchain.include_directories())]
    program = _call(
        nvrtc.nvrtcCreateProgram,
        source.encode(),
        SOURCE_FILE.encode(),
        len(headers()),
        [text.encode() for text in headers().values()],
        [path.encode() for path in headers()],
    )
    try:
        for expression in expressions:
            _call(nvrtc.nvrtcAddNameExpression, program, expression)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise CompileError(_explain(name, log.decode(errors="replace") or status.name))
        symbol, probe = (_call(nvrtc.nvrtcGetLoweredName, program, e).decode() for e in expressions)
        # A virtual architecture has no machine code, and gives its PTX.
        code = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program) or _fetch(
            nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program
        )
        return Binary(code, symbol, signature.parameters_in(probe))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _explain(name: str, log: str) -> str:
    """The compiler's messages about the source; those about our name expressions are reworded."""
    messages = log.rstrip("\0\n").split("\n\n")
    kept = [m for m in messages if not re.search(r"__nv_name_map|errors? detected in", m)]
    if len(kept) < len(messages) and not any("error" in message for message in kept):
        return (
            f"the source has no single __global__ function called {name!r}; give a kernel's name "
            "with its namespace and template arguments, such as 'ops::copy<float>'"
        )
    if "open source file" in log:
        kept.append(
            "A kernel can include <graphpdl/pdl.cuh> and CUDA's device headers, but no host "
            "header: for <cstdint> use <cuda/std/cstdint>. `graphpdl doctor` shows what was found."
        )
    return "\n".join([f"kernel {name!r} does not compile:", *kept])


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return next(iter(results), None)


def _fetch(get_size: Callable[..., Any], get: Callable[..., Any], program: Any) -> bytes:
    buffer = b" " * _call(get_size, program)
    if len(buffer) <= 1:  # Only a terminator; and Python shares its one-byte objects.
        return b""
    _call(get, program, buffer)
    return buffer


def _pack(binary: Binary) -> bytes:
    description = json.dumps([binary.symbol, [astuple(p) for p in binary.parameters]])
    return description.encode() + b"\n" + binary.cubin


def _unpack(entry: bytes) -> Binary:
    description, _, cubin = entry.partition(b"\n")
    symbol, parameters = json.loads(description)
    return Binary(cubin, symbol, tuple(Parameter(*fields) for fields in parameters))


def _count(compiled: int = 0, cache_hits: int = 0, seconds: float = 0.0) -> None:
    global _statistics
    with _statistics_lock:
        _statistics = Statistics(
            _statistics.compiled + compiled,
            _statistics.cache_hits + cache_hits,
            _statistics.seconds + seconds,
        )
