"""Descriptors through which TMA reads boxes of a tensor."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from cuda.bindings import driver

from graphpdl.runtime.driver import call, on_gpu
from graphpdl.runtime.read_only import ReadOnly, data_of

BOX_BYTES = 128
"""The width of a box: one row of the 128-byte swizzle that wgmma reads."""

_DESCRIPTOR_BYTES = 128


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A kernel argument: `source` as rows of bytes, read in boxes of `box_rows` × 128 bytes.

    Whatever part of a box lies outside the matrix arrives as zeros.
    """

    source: ReadOnly | torch.Tensor
    box_rows: int
    row_stride: int | None = None
    """In elements, where the rows are not adjacent."""

    def encode(self) -> bytes:
        tensor = data_of(self.source)
        sizes, strides, box = zip(*reversed(self._outer_axes(tensor)), strict=True)
        return _encode(
            tensor.device.index,
            tensor.data_ptr(),
            (tensor.shape[-1] * tensor.itemsize, *sizes),
            tuple(stride * tensor.itemsize for stride in strides),
            (BOX_BYTES, *box),
        )

    def _outer_axes(self, tensor: torch.Tensor) -> list[tuple[int, int, int]]:
        """The size, the stride and the box's extent along each axis but the last."""
        columns = tensor.shape[-1]
        return [(tensor.numel() // columns, self.row_stride or columns, self.box_rows)]


class PagedMap(TensorMap):
    """A cache [pages, tokens, heads, size], whose boxes are `box_rows` tokens of one head."""

    def _outer_axes(self, tensor: torch.Tensor) -> list[tuple[int, int, int]]:
        # torch allows any stride along an axis of one, and TMA does not.
        axes = zip(tensor.shape, tensor.stride(), (1, self.box_rows, 1), strict=False)
        return [(size, step if size > 1 else tensor.shape[-1], box) for size, step, box in axes]


@functools.lru_cache(maxsize=4096)
def _encode(
    gpu: int, address: int, sizes: tuple[int, ...], pitches: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """In bytes, and from the innermost axis outward."""
    with on_gpu(gpu):
        descriptor = call(
            driver.cuTensorMapEncodeTiled,
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(pitch) for pitch in pitches],
            [driver.cuuint32_t(extent) for extent in box],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(descriptor.getPtr(), _DESCRIPTOR_BYTES)
