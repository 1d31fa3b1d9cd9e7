"""What follows a product in `linear`, `gemm` and `moe`: bias, activation and residual.

This is the reference of common/epilogue.cuh.
"""

import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from graphpdl.errors import ArgumentError
from graphpdl.formats.weight import Weight
from graphpdl.runtime.jit.program import Argument
from graphpdl.runtime.read_only import data_of


@dataclass(frozen=True, eq=False)
class Activation:
    kernel_type: str
    function: Callable[[torch.Tensor], torch.Tensor]
    gated: bool = False
    """Whether a weight's first half of rows are gates, which multiply the second half."""
    of_up: Callable[[torch.Tensor], torch.Tensor] = lambda up: up

    @property
    def halves(self) -> int:
        """The rows of a weight that make one output."""
        return 2 if self.gated else 1

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return self.function(y)
        gate, up = y.tensor_split(2, dim=-1)
        return self.function(gate) * self.of_up(up)


_gelu_tanh = functools.partial(F.gelu, approximate="tanh")

IDENTITY = Activation("Identity", lambda y: y)
ACTIVATIONS = {
    "swiglu": Activation("Gated<graphpdl::Silu>", F.silu, gated=True),
    "geglu": Activation("Gated<graphpdl::GeluTanh>", _gelu_tanh, gated=True),
    "silu": Activation("Silu", F.silu),
    "gelu": Activation("Gelu", F.gelu),
    "gelu_tanh": Activation("GeluTanh", _gelu_tanh),
    "relu": Activation("Relu", F.relu),
}


@dataclass(frozen=True, eq=False)
class Epilogue:
    """`activation(product * factors + bias) + residual`, in float32 and rounded once."""

    activation: Activation = IDENTITY
    bias: Weight | torch.Tensor | None = None
    residual: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    """Float32 and contiguous, one for each token: 1/rms, for example."""

    def __call__(self, product: torch.Tensor) -> torch.Tensor:
        y = product if self.factors is None else product * self.factors[:, None]
        y = self.activation(y if self.bias is None else y + data_of(self.bias))
        if self.residual is not None:
            y = y + self.residual.reshape(y.shape)
        return y.detach().bfloat16()

    def of_expert(self, expert: int) -> "Epilogue":
        """For a stack of matrices, whose bias has a row for each."""
        return self if self.bias is None else replace(self, bias=data_of(self.bias)[expert])


def activation_named(name: str | None, op: str) -> Activation:
    if name is None:
        return IDENTITY
    if not isinstance(name, str) or name not in ACTIVATIONS:
        expected = ", ".join(map(repr, ACTIVATIONS))
        raise ArgumentError(f"{op}: activation is {name!r}; expected {expected} or None")
    return ACTIVATIONS[name]


@functools.cache
def clamped_swiglu(alpha: float, beta: float, limit: float) -> Activation:
    """`gate * sigmoid(alpha * gate) * (up + beta)`, once gate ≤ limit and |up| ≤ limit."""

    def of_gate(gate: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid()

    bits = struct.unpack("3I", struct.pack("3f", alpha, beta, limit))
    kernel_type = f"ClampedSwiglu<{', '.join(map(hex, bits))}>"
    return Activation(kernel_type, of_gate, True, lambda up: up.clamp(-limit, limit) + beta)


def result_arguments(y: torch.Tensor, residual: torch.Tensor | None) -> dict[str, Argument]:
    """Where a kernel finds the rows of its result and of its residual."""
    stride = 0 if residual is None else residual.stride(0)
    return {"residual": residual, "residual_stride": stride, "y": y, "y_stride": y.stride(0)}
