"""What this machine has, and what graphpdl will do with it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from cuda.bindings import driver

from graphpdl import __version__
from graphpdl.errors import GraphPDLError
from graphpdl.runtime import cache, sass, toolchain
from graphpdl.runtime.compiler import compile_kernel
from graphpdl.runtime.device import Gpu, gpu_of
from graphpdl.runtime.driver import call
from graphpdl.runtime.flag import get_pdl
from graphpdl.runtime.program import Geometry, Program

Status = Literal["ok", "limited", "broken"]
_Answer = tuple[Status, str]

_PROBE = """#include <graphpdl/pdl.cuh>
__global__ void probe(int* y) { graphpdl::wait(); *y = 1; }
"""
_HEADERS_PROBE = """#include <cooperative_groups.h>
#include <cuda/std/cstdint>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
__global__ void probe() {}
"""


@dataclass(frozen=True)
class Fact:
    name: str
    status: Status
    """A machine that lacks something is limited; an installation to repair is broken."""
    detail: str


def diagnose() -> list[Fact]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    facts = [
        Fact("graphpdl", "ok", f"{__version__}, PDL flag {'on' if get_pdl() else 'off'}"),
        _ask("torch", _torch),
        _ask("driver", _driver),
        _ask("compiler", _compiler),
        _ask("disassembler", _disassembler),
        _ask("headers", _headers),
        _ask("cache", _cache),
    ]
    facts += [_ask(str(device), functools.partial(_gpu, device)) for device in gpus]
    no_gpu = "none: the torch references run eagerly on the CPU, and nothing is replayed"
    return facts if gpus else [*facts, Fact("gpu", "limited", no_gpu)]


def what_runs_on(gpu: Gpu) -> str:
    if gpu.is_hopper:
        return "the kernels run, in graphs with programmatic edges"
    if gpu.capability > (9, 0):
        return "the torch references run, and only your own kernels get programmatic edges"
    return "the torch references run, in graphs with plain edges"


def _ask(name: str, question: Callable[[], _Answer]) -> Fact:
    try:
        return Fact(name, *question())
    except (GraphPDLError, RuntimeError) as error:
        return Fact(name, "broken", str(error))


def _torch() -> _Answer:
    if torch.version.cuda is None:
        return "limited", f"{torch.__version__}, without CUDA; the kernels need a CUDA 13 build"
    if not torch.version.cuda.startswith("13."):
        return "limited", f"{torch.__version__}, for CUDA {torch.version.cuda}; the kernels need 13"
    return "ok", f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _driver() -> _Answer:
    try:
        version = call(driver.cuDriverGetVersion)
    except (RuntimeError, OSError):  # How cuda-python reports that there is no libcuda.
        return "limited", "no NVIDIA driver was found"
    found = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 13000:
        return "limited", f"{found}; the kernels need CUDA 13, from driver 580 on"
    return "ok", found


def _compiler() -> _Answer:
    found = toolchain.find_nvrtc()
    compile_kernel(_PROBE, "probe")
    return "ok", f"NVRTC {found.version} at {found.path}"


def _disassembler() -> _Answer:
    path = toolchain.find_nvdisasm()
    if not sass.inspect(compile_kernel(_PROBE, "probe")).waits:
        return "broken", f"{path} shows no wait in a kernel that has one"
    return "ok", path


def _headers() -> _Answer:
    try:
        compile_kernel(_HEADERS_PROBE, "probe")
    except GraphPDLError:
        return "limited", (
            "your own kernels cannot include CUDA's headers: pip install nvidia-cuda-runtime "
            "nvidia-cuda-cccl nvidia-cuda-crt, in versions that match NVRTC's"
        )
    return "ok", ", ".join(map(str, toolchain.include_directories()))


def _cache() -> _Answer:
    if not cache.is_writable():
        return "limited", f"{cache.directory()} is not writable; set GRAPHPDL_CACHE_DIR"
    return "ok", f"{cache.directory()}, with {len(cache.entries())} kernels"


def _gpu(device: torch.device) -> _Answer:
    """On Hopper a kernel is really launched, which tries the driver, torch and NVRTC together."""
    gpu = gpu_of(device)
    major, minor = gpu.capability
    detail = f"{gpu.name}, compute capability {major}.{minor}, {gpu.sm_count} SMs"
    if not gpu.is_hopper:
        return "limited", f"{detail}: {what_runs_on(gpu)}"
    mark = torch.zeros(1, dtype=torch.int32, device=device)
    probe = Program(_PROBE, "probe", "probe", waits=True)
    probe.launch(device, Geometry((1, 1, 1), (1, 1, 1)), [mark], pdl=False)
    if not mark.item():
        return "broken", f"{detail}: a test kernel ran without effect"
    return "ok", f"{detail}: {what_runs_on(gpu)}"
