"""Checked calls into the CUDA driver, through cuda-python."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from graphpdl.errors import DeviceError

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\0"


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The results of a driver call: None, its one result, or a tuple of them."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return tuple(results) if len(results) > 1 else next(iter(results), None)


@functools.cache
def primary_context(index: int) -> int:
    """The context that torch uses on GPU `index`."""
    call(driver.cuInit, 0)
    return int(call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index)))


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make that context current, as it is not in a thread that torch has yet to use."""
    call(driver.cuCtxPushCurrent, driver.CUcontext(primary_context(index)))
    try:
        yield
    finally:
        call(driver.cuCtxPopCurrent)


def peak_rates(index: int) -> tuple[int, int]:
    """Memory's GB/s and an SM's MHz. A card that does not tell gives 0."""
    memory_khz = _attribute("MEMORY_CLOCK_RATE", index)
    bytes_per_cycle = 2 * _attribute("GLOBAL_MEMORY_BUS_WIDTH", index) // 8  # Double data rate.
    return memory_khz * bytes_per_cycle // 10**6, _attribute("CLOCK_RATE", index) // 1000


def clusters_held(index: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """For each size, how many clusters run at once if a CTA takes a whole SM.

    It is empty if the driver will not say, since only speed depends on it.
    """
    shared_bytes = _attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", index)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with suppress(DeviceError), on_gpu(index):
        module = call(driver.cuModuleLoadData, _EMPTY_KERNEL)
        kernel = call(driver.cuModuleGetFunction, module, b"empty")
        call(driver.cuFuncSetAttribute, kernel, limit, shared_bytes)
        launches = (_one_cluster(size, shared_bytes) for size in sizes)
        return tuple(call(driver.cuOccupancyMaxActiveClusters, kernel, each) for each in launches)
    return ()


def _one_cluster(size: int, shared_bytes: int) -> driver.CUlaunchConfig:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = size
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.blockDimX = size, 32
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
    launch.sharedMemBytes, launch.attrs, launch.numAttrs = shared_bytes, [cluster], 1
    return launch


def _attribute(name: str, index: int) -> int:
    call(driver.cuInit, 0)
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    status, value = driver.cuDeviceGetAttribute(attribute, call(driver.cuDeviceGet, index))
    return value if status == driver.CUresult.CUDA_SUCCESS else 0
