"""How a layer orders a weight, where that differs from the [outputs, inputs] that kernels read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError


@dataclass(frozen=True)
class Layout:
    transposed: bool = False
    """Inputs come before outputs."""
    interleaved: bool = False
    """In a stack of experts or of their biases, gate and up outputs alternate."""

    def for_kernels(self, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if self.transposed else tensor
        return _regrouped(tensor, -1, 2) if self.interleaved else tensor

    def for_layer(self, tensor: Tensor) -> Tensor:
        tensor = _regrouped(tensor, 2, -1) if self.interleaved else tensor
        return tensor.mT if self.transposed else tensor

    def shape_for_layer(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else tuple(shape)

    def checked_for_kernels(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """For new values of a weight that has `shape`. An error speaks of the layer's own order."""
        if self == AS_IT_IS or not torch.is_tensor(tensor):
            return tensor
        if tensor.shape != (expected := self.shape_for_layer(shape)):
            raise ArgumentError(
                f"the new weight has shape {list(tensor.shape)}; expected {list(expected)}"
            )
        return self.for_kernels(tensor)


AS_IT_IS = Layout()


def _regrouped(stack: Tensor, *sizes: int) -> Tensor:
    return stack.unflatten(1, sizes).transpose(1, 2).flatten(1, 2)
