"""What a device is, and whether it gets Hopper's kernels, the portable ones or the references."""

import functools
import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphpdl.errors import ArgumentError, CompileError, DeviceError
from graphpdl.runtime import driver, environment
from graphpdl.runtime.jit import toolchain

log = logging.getLogger("graphpdl")

HOPPER_SHARED_BYTES = 227 << 10
_RESERVED_BYTES = 1 << 10  # Of shared memory, for each CTA.
_H100_MEMORY_GB_S, _H100_CLOCK_MHZ = 3352, 1980
_SLOW_TENSOR_CORES = re.compile(r"\bH20\b")  # A quarter as fast, which no attribute shows.


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    sm_count: int
    l2_bytes: int
    shared_bytes: int = HOPPER_SHARED_BYTES
    """The most shared memory that one CTA can have."""
    prefers_portable: bool = False
    prefers_references: bool = False
    stands_in: bool = False
    """Whether `capability` and `shared_bytes` are an older card's, whose PTX this one runs."""
    memory_gb_s: int = _H100_MEMORY_GB_S
    clock_mhz: int = _H100_CLOCK_MHZ
    """Both are peaks, as the driver gives them."""
    clusters: tuple[int, ...] = ()
    """How many it holds of each of CLUSTER_SIZES; if empty, an H100's for each SM."""

    @property
    def is_hopper(self) -> bool:
        """Whether it gets the kernels that use wgmma, TMA and clusters, or the portable ones."""
        return self.capability == (9, 0) and not (self.prefers_portable or self.prefers_references)

    @property
    def has_pdl(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def half_shared_bytes(self) -> int:
        """What each of two CTAs can have on one SM."""
        return (self.shared_bytes - _RESERVED_BYTES) // 2

    @property
    def title(self) -> str:
        """Its name, with any path that is not its usual one. Timings hold for one title only."""
        if self.prefers_references:
            return f"{self.name} (references)"
        if self.stands_in:
            return f"{self.name} (as {dotted(self.capability)})"
        is_unusual = self.prefers_portable and self.capability == (9, 0)
        return f"{self.name} (portable)" if is_unusual else self.name

    @property
    def memory_speed(self) -> float:
        """As a multiple of an H100 SXM's, on which the planners' rates were measured."""
        return self.memory_gb_s / _H100_MEMORY_GB_S

    @property
    def sm_speed(self) -> float:
        """Likewise, of one SM."""
        return self.clock_mhz / _H100_CLOCK_MHZ

    @property
    def tensor_speed(self) -> float:
        """Likewise, of one SM's wgmma."""
        return self.sm_speed / (4 if _SLOW_TENSOR_CORES.search(self.name) else 1)


H100 = Gpu("NVIDIA H100", (9, 0), sm_count=132, l2_bytes=50 << 20)
"""The card that launches are planned for where there is no GPU to ask."""

_H100_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 6: 17, 8: 15}
CLUSTER_SIZES = tuple(_H100_CLUSTERS)


def clusters_held(size: int, sm_count: int, gpu: Gpu = H100) -> int:
    """The clusters of a size that so many SMs hold at one CTA each; none spans two GPCs."""
    if gpu.clusters:
        return max(1, gpu.clusters[CLUSTER_SIZES.index(size)] * sm_count // gpu.sm_count)
    return max(1, _H100_CLUSTERS[size] * sm_count // H100.sm_count)


def dotted(capability: tuple[int, int]) -> str:
    return f"{capability[0]}.{capability[1]}"


def resolve(device: torch.device | str | int | None) -> torch.device:
    """The device that a user means: by default the current GPU, or else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ArgumentError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        raise DeviceError(f"device is {device!r} but torch sees {count} GPUs; use device='cpu'")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The facts of a CUDA device that has an index, as the environment has it behave."""
    found: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks a field.
    capability, sm_count = (found.major, found.minor), found.multi_processor_count
    card = Gpu(
        found.name, capability, sm_count, found.L2_cache_size, found.shared_memory_per_block_optin
    )
    gpu = as_chosen(card)
    if not is_cuda_13(torch.version.cuda):
        return gpu
    memory_gb_s, clock_mhz = driver.peak_rates(device.index)
    gpu = replace(
        gpu, memory_gb_s=memory_gb_s or gpu.memory_gb_s, clock_mhz=clock_mhz or gpu.clock_mhz
    )
    if gpu.is_hopper and sm_count != H100.sm_count:
        return replace(gpu, clusters=driver.clusters_held(device.index, CLUSTER_SIZES))
    return gpu


def as_chosen(card: Gpu) -> Gpu:
    """The card under GRAPHPDL_KERNELS and GRAPHPDL_CAPABILITY."""
    kernels, older = environment.chosen_kernels(), environment.chosen_capability()
    gpu = replace(
        card, prefers_portable=kernels == "portable", prefers_references=kernels == "reference"
    )
    if older is None:
        return gpu
    if older > card.capability:
        raise DeviceError(
            f"{environment.CAPABILITY} is {dotted(older)}, but {card.name} has only "
            f"{dotted(card.capability)}; a card can stand in only for an older one"
        )
    shared_bytes = min(card.shared_bytes, environment.OLDER_SHARED_BYTES[older])
    return replace(gpu, capability=older, shared_bytes=shared_bytes, stands_in=True)


def why_references(gpu: Gpu, cuda: str | None) -> str | None:
    """Why a card gets no kernels, beside a torch that was built for this version of CUDA.

    Hopper never falls back unasked: what it lacks is an error.
    """
    if gpu.prefers_references:
        return f"{environment.KERNELS} is reference"
    if gpu.capability == (9, 0):
        return None
    has = f"{gpu.name} has compute capability {dotted(gpu.capability)}"
    if not 8 <= gpu.capability[0] <= 12:
        return f"{has} and the kernels need 8.0 to 12.x"
    if not is_cuda_13(cuda):
        return f"torch is built for CUDA {cuda} and the kernels need a CUDA 13 build"
    try:
        known = gpu.capability in toolchain.known_capabilities()
    except CompileError as error:
        return str(error)
    return None if known else f"{has}, which needs a later nvidia-cuda-nvrtc"


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    """Whether ops on `device` launch the kernels. Where they do not, one notice says so."""
    if device.type == "meta":
        return False
    if device.type != "cuda":
        as_chosen(H100)  # A misspelt variable is an error on every machine.
        log.warning(
            f"graphpdl: on {device} the torch references run eagerly, and nothing is replayed"
        )
        return False
    if reason := why_references(gpu_of(device), torch.version.cuda):
        log.warning(f"graphpdl: {reason}, so the torch references run, with plain edges")
        return False
    require_cuda_13()
    return True


def is_cuda_13(version: str | None) -> bool:
    return (version or "").startswith("13.")


def require_cuda_13() -> None:
    """Beside a CUDA 12 torch, NVRTC 13 still loads, and makes code that the driver may refuse."""
    if not is_cuda_13(torch.version.cuda):
        raise DeviceError(
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and the kernels "
            "need CUDA 13: install a CUDA 13 build of torch 2.11 or later"
        )


def is_capturing() -> bool:
    """Whether this thread's current stream is being captured into a graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
