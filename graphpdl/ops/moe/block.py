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
class Shared:
    """An expert that every token uses, with weight 1 or else the sigmoid of `router`'s logit."""

    gate_up: Weight | torch.Tensor
    down: Weight | torch.Tensor
    router: Weight | torch.Tensor | None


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
    gate_up_bias: Weight | torch.Tensor | None
    down_bias: Weight | torch.Tensor | None
    shared: Shared | None


@dataclass(frozen=True, eq=False)
class Scored:
    """What the experts start from. With logits, the next kernel fills the choices in."""

    rows: torch.Tensor
    choices: Choices
    routing: Routing
    logits: torch.Tensor | None = None
    bias: Weight | torch.Tensor | None = None
    scale: float = 1.0
    expert_scales: Weight | torch.Tensor | None = None

    @property
    def routing_arguments(self) -> dict[str, Argument]:
        ranking = {"logits": self.logits, "bias": self.bias, "scale": self.scale}
        choices = {"ids": self.choices.ids, "weights": self.choices.weights}
        return {**ranking, **choices, "expert_scales": self.expert_scales}


@dataclass(frozen=True, eq=False)
class Stack:
    """The experts' matrices of one product, as a kernel takes them."""

    weight: Weight | torch.Tensor
    matrices: Matrices
    scales: PartOf
    bias: Weight | torch.Tensor | None

    def most_bytes(self, ids: torch.Tensor) -> int:
        """That a launch reads of a `Weight`."""
        if not isinstance(self.weight, Weight):
            return 0
        experts = self.weight.shape[0]
        return self.weight.nbytes * min(experts, ids.numel()) // experts


def stacks_of(block: Block) -> tuple[Stack, Stack]:
    return (
        _stack(block.gate_up, block.gate_up_bias, block.activation, False),
        _stack(block.down, block.down_bias, IDENTITY, True),
    )


def shared_stacks_of(block: Block) -> tuple[Stack | None, Stack | None]:
    """A shared expert, as stacks of one."""
    if (shared := block.shared) is None:
        return None, None
    gate_up = _stack(shared.gate_up, None, block.activation, False)
    return gate_up, _stack(shared.down, None, IDENTITY, True)


def _stack(
    weight: Weight | torch.Tensor,
    bias: Weight | torch.Tensor | None,
    activation: Activation,
    is_down: bool,
) -> Stack:
    weight = as_dense(weight)
    packed = packed_of(weight)
    grid = packed.grid()
    matrices = Matrices(
        rows=packed.shape[-2],
        columns=packed.shape[-1],
        format=type(packed),
        activation=activation,
        is_down=is_down,
        scale_rows=grid.rows,
        scale_columns=grid.across,
        expert_scales=grid.expert_stride,
        has_bias=bias is not None,
    )
    return Stack(
        weight, matrices, PartOf(weight, grid.scales), None if bias is None else as_dense(bias)
    )
