"""What GPT-2's `Conv1D` becomes in bf16. Its weight is [K, N], and the kernels read [N, K].

The only copy is kept as [N, K], in a buffer. `weight` and `state_dict` show it as before.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphpdl import ops
from graphpdl.formats.weight import Weight
from graphpdl.integrations.accelerate.layers import Swapped, original_class
from graphpdl.integrations.accelerate.mirror import mirror
from graphpdl.ops.library import as_weight


def is_conv1d(layer: nn.Module) -> bool:
    """A subclass may compute anything, so it is not one."""
    kind = original_class(layer)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


class Bf16Conv1D(Swapped):
    bias: Tensor
    _rows: Tensor

    @classmethod
    def swap(cls, layer: Any) -> None:
        layer.register_buffer("_rows", layer.weight.detach().T.contiguous(), persistent=False)
        del layer.weight
        cls._take_over(layer)

    def forward(self, x: Tensor) -> Tensor:
        if not x.dtype == self._rows.dtype == self.bias.dtype == torch.bfloat16:
            return nn.functional.linear(x, self._rows, self.bias)
        return ops.linear(x, as_weight(self._rows), as_weight(self.bias))

    @property
    def weight(self) -> Tensor:
        """A view. As a mirror, it also passes on what is assigned to its `data`."""
        return self._rows.T if torch.compiler.is_dynamo_compiling() else mirror(self._rows.T, _pass)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.load_computed(name, value, assign=True)
        else:
            super().__setattr__(name, value)

    def computed_names(self) -> tuple[str, ...]:
        return ("weight",)

    def computed_state(self) -> dict[str, Tensor]:
        return {"weight": self._rows.T}

    def load_computed(self, name: str, tensor: Tensor, assign: bool) -> None:
        if assign and self._rows.is_meta:
            self._rows = torch.empty_like(self._rows, device=tensor.device)
        Weight(self._rows, copy=False).copy_(tensor.T)


def _pass() -> None:
    """A write to a view has taken effect already."""
