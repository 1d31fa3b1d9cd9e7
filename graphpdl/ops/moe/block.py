"""What the launches of `moe` start from: its checked arguments, and its stacks of experts."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.epilogue import IDENTITY, Activation
from graphpdl.ops.layout import as_dense
from graphpdl.ops.moe.heuristics import Matrices, Routing
from graphpdl.ops.moe.routing import Choices, Router
from graphpdl.runtime.jit.program import Argument, PartOf


@dataclass(frozen=True, eq=False)
class Block:
    """One MoE block's checked arguments, with `x` and `residual` as [tokens, hidden]."""

    x: torch.Tensor
    routing: Router | Choices
    gate_up: Weight | torch.Tensor
    down: Weight | torch.Tensor
    activation: Activation
    norm: Weight | torch.Tensor | None
    eps: float
    residual: torch.Tensor | None


@dataclass(frozen=True, eq=False)
class Scored:
    """What the experts start from. With logits, the next kernel fills the choices in."""

    rows: torch.Tensor
    choices: Choices
    routing: Routing
    logits: torch.Tensor | None = None
    bias: Weight | torch.Tensor | None = None
    scale: float = 1.0

    @property
    def routing_arguments(self) -> dict[str, Argument]:
        ranking = {"logits": self.logits, "bias": self.bias, "scale": self.scale}
        return {**ranking, "ids": self.choices.ids, "weights": self.choices.weights}


@dataclass(frozen=True, eq=False)
class Stack:
    """The experts' matrices of one product, as a kernel takes them."""

    weight: Weight | torch.Tensor
    matrices: Matrices
    scales: PartOf

    def most_bytes(self, ids: torch.Tensor) -> int:
        """That a launch reads of a `Weight`."""
        if not isinstance(self.weight, Weight):
            return 0
        experts = self.weight.shape[0]
        return self.weight.nbytes * min(experts, ids.numel()) // experts


def stacks_of(block: Block) -> tuple[Stack, Stack]:
    return _stack(block.gate_up, block.activation, False), _stack(block.down, IDENTITY, True)


def _stack(weight: Weight | torch.Tensor, activation: Activation, is_down: bool) -> Stack:
    weight = as_dense(weight)
    packed = packed_of(weight)
    grid = packed.grid()
    matrices = Matrices(
        rows=packed.shape[1],
        columns=packed.shape[2],
        format=type(packed),
        activation=activation,
        is_down=is_down,
        scale_rows=grid.rows,
        scale_columns=grid.across,
        expert_scales=grid.expert_stride,
    )
    return Stack(weight, matrices, PartOf(weight, grid.scales))
