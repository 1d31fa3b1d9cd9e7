"""What this machine has, and what graphpdl will do with it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from cuda.bindings import driver

from graphpdl import __version__
from graphpdl.errors import GraphPDLError, first_line
from graphpdl.runtime import environment, shipped
from graphpdl.runtime.device import H100, Gpu, as_chosen, dotted, gpu_of, is_cuda_13, why_references
from graphpdl.runtime.driver import call
from graphpdl.runtime.flag import get_pdl
from graphpdl.runtime.inspect import sass
from graphpdl.runtime.jit import cache, toolchain
from graphpdl.runtime.jit.compiler import compile_kernel
from graphpdl.runtime.jit.program import Geometry, Program

Status = Literal["ok", "limited", "broken"]
Answer = tuple[Status, str]

_TRIED_CARD, _TRIED_TORCH = "NVIDIA H100 80GB HBM3", "2.11"
"""The one pair that graphpdl has run on. docs/limits.md says the same."""
_TRIED_PTX = ((8, 0), (8, 6))
_INSPECTED = ((8, 0), (8, 6), (8, 9), (10, 0), (12, 0))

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


def diagnose(compare: Callable[[torch.device], Answer]) -> list[Fact]:
    """`compare` tries the ops on each GPU that runs the kernels."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    facts = [
        _ask("graphpdl", _graphpdl),
        _ask("torch", _torch),
        _ask("driver", _driver),
        _ask("compiler", _compiler),
        _ask("disassembler", _disassembler),
        _ask("headers", _headers),
        _ask("cache", _cache),
        Fact("pipelines", "ok", str(shipped.CONFIGS)),
    ]
    for device in gpus:
        facts.append(card := _ask(str(device), functools.partial(_gpu, device)))
        if card.status == "ok":
            facts.append(_ask(f"{device} ops", functools.partial(compare, device)))
    no_gpu = "torch sees none: the torch references run eagerly on the CPU; nothing is replayed"
    return facts if gpus else [*facts, Fact("gpu", "limited", no_gpu)]


def what_runs_on(gpu: Gpu, cuda: str | None) -> Answer:
    """The path that a card gets, beside a torch that was built for this version of CUDA."""
    if reason := why_references(gpu, cuda):
        return "limited", f"the torch references run, in graphs with plain edges: {reason}"
    if not is_cuda_13(cuda):
        return "broken", "every op is refused; install a CUDA 13 build of torch 2.11 or later"
    kernels = "Hopper's own kernels" if gpu.is_hopper else "the portable kernels"
    path = f"{kernels} run, in graphs with {'programmatic' if gpu.has_pdl else 'plain'} edges"
    if gpu.stands_in:
        path += f", from PTX for {dotted(gpu.capability)} as {environment.CAPABILITY} asks"
    return "ok", path


def what_has_run_on(gpu: Gpu, torch_version: str) -> str:
    tried_ptx = " and ".join(map(dotted, _TRIED_PTX))
    if gpu.name != _TRIED_CARD:
        untried = f"This card is untried: graphpdl has run only on an {_TRIED_CARD} (SXM)"
        if gpu.capability == (9, 0) or gpu.capability < (8, 0):
            return untried
        untried += f", where the portable kernels also ran from PTX for {tried_ptx}"
        if gpu.capability in _INSPECTED:
            untried += f". For {dotted(gpu.capability)} the tests compile and inspect them"
        return untried
    if gpu.stands_in and gpu.capability not in _TRIED_PTX:
        return f"This PTX is untried: graphpdl has run on this card only from that for {tried_ptx}"
    if not torch_version.startswith(f"{_TRIED_TORCH}."):
        return f"This torch is untried: graphpdl has run on this card only with {_TRIED_TORCH}"
    return "graphpdl is tested on this card, with this torch"


def _ask(name: str, question: Callable[[], Answer]) -> Fact:
    try:
        return Fact(name, *question())
    except (GraphPDLError, RuntimeError) as error:
        return Fact(name, "broken", str(error))


def _graphpdl() -> Answer:
    as_chosen(H100)  # Raises for a misspelt variable.
    flag, kernels = "on" if get_pdl() else "off", environment.chosen_kernels()
    return "ok", f"{__version__}, PDL flag {flag}, {environment.KERNELS}={kernels}"


def _torch() -> Answer:
    if torch.version.cuda is None:
        return "limited", f"{torch.__version__}, without CUDA; the kernels need a CUDA 13 build"
    if not is_cuda_13(torch.version.cuda):
        return "limited", f"{torch.__version__}, for CUDA {torch.version.cuda}; the kernels need 13"
    return "ok", f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _driver() -> Answer:
    try:
        version = call(driver.cuDriverGetVersion)
    except (RuntimeError, OSError):  # How cuda-python reports that there is no libcuda.
        return "limited", "no NVIDIA driver was found"
    found = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 13000:
        return "limited", f"{found}; the kernels need CUDA 13, from driver 580 on"
    return "ok", found


def _compiler() -> Answer:
    found = toolchain.find_nvrtc()
    compile_kernel(_PROBE, "probe")
    return "ok", f"NVRTC {found.version} at {found.path}"


def _disassembler() -> Answer:
    path = toolchain.find_nvdisasm()
    if not sass.inspect(compile_kernel(_PROBE, "probe")).waits:
        return "broken", f"{path} shows no wait in a kernel that has one"
    return "ok", path


def _headers() -> Answer:
    try:
        compile_kernel(_HEADERS_PROBE, "probe")
    except GraphPDLError:
        return "limited", (
            "your own kernels cannot include CUDA's headers: pip install nvidia-cuda-runtime "
            "nvidia-cuda-cccl nvidia-cuda-crt, in versions that match NVRTC's"
        )
    return "ok", ", ".join(map(str, toolchain.include_directories()))


def _cache() -> Answer:
    if not cache.is_writable():
        return "limited", f"{cache.directory()} is not writable; set GRAPHPDL_CACHE_DIR"
    return "ok", f"{cache.directory()}, with {len(cache.entries())} kernels"


def _gpu(device: torch.device) -> Answer:
    gpu = gpu_of(device)
    card = f"{gpu.title}, compute capability {dotted(gpu.capability)}, {gpu.sm_count} SMs"
    status, path = what_runs_on(gpu, torch.version.cuda)
    if status != "broken" and (fault := _fault_of(device, kernels=status == "ok")):
        status, path = "broken", fault
    return status, f"{card}: {path}. {what_has_run_on(gpu, torch.__version__)}"


def _fault_of(device: torch.device, kernels: bool) -> str | None:
    """Takes the card's path for real, which tries the driver, torch and NVRTC together."""
    try:
        result = _launch_a_kernel(device) if kernels else _compute_as_references_do(device)
    except (GraphPDLError, RuntimeError) as error:
        cause = first_line(error)
        return f"a test failed ({cause}); check that this torch and driver support the card"
    return None if result == 1 else f"a test gave {result} instead of 1"


def _launch_a_kernel(device: torch.device) -> float:
    mark = torch.zeros(1, dtype=torch.int32, device=device)
    probe = Program(_PROBE, "probe", "probe", waits=True)
    probe.launch(device, Geometry((1, 1, 1), (1, 1, 1)), [mark], pdl=False)
    return mark.item()


def _compute_as_references_do(device: torch.device) -> float:
    """They store bf16 and FP8 but multiply in float32, so a card needs neither's instructions."""
    values = torch.full((16, 16), 0.25, dtype=torch.bfloat16, device=device)
    values = values.float().to(torch.float8_e4m3fn).float()
    return (values @ values).bfloat16()[0, 0].item()
