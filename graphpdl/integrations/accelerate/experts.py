"""Recognises a layer of fused experts by what it computes, and runs it as `ops.moe`."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from graphpdl import ops
from graphpdl.integrations.accelerate.layers import QuantizedLinear, Swapped, original_class
from graphpdl.ops.epilogue import ACTIVATIONS, Activation
from graphpdl.ops.library import as_weight
from graphpdl.ops.moe.routing import MOST_CHOICES
from graphpdl.runtime.torch_private import give_parameters, parameter_table

STACKS = ("gate_up_proj", "down_proj")
_HIDDEN, _WIDTH = 48, 16
_MAGNITUDES = (0.1, 1.0, 10.0, 1000.0)  # The large ones meet any clamp.
_TOLERANCE = 2e-5  # The two forms of GELU differ by more.


def may_be_experts(layer: nn.Module) -> bool:
    table = parameter_table(layer)
    return all(table.get(name) is not None and table[name].dim() == 3 for name in STACKS)


def activation_of(layer: nn.Module) -> str | None:
    """The activation for which `layer(x, ids, weights)` is `ops.moe`, if there is one.

    A copy is tried with small float32 experts, in which no rounding hides a difference.
    """
    twin = copy.copy(layer)
    twin.__class__ = original_class(layer)
    held = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    (experts, rows, hidden), down = (layer.get_parameter(name).shape for name in STACKS)
    if held != set(STACKS) or len(inspect.signature(twin.forward).parameters) != 3:
        return None
    if (rows % 2, *down) != (0, experts, hidden, rows // 2):
        return None
    random = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

    stacks = noise(experts, 2 * _WIDTH, _HIDDEN) / _HIDDEN**0.5, noise(experts, _HIDDEN, _WIDTH)
    x = torch.cat([noise(experts, _HIDDEN) * magnitude for magnitude in _MAGNITUDES])
    first = torch.arange(len(x), device="cpu")
    ids = torch.stack([first, first + 1], dim=1) % experts
    weights = noise(len(x), 2).abs() + 0.5
    give_parameters(twin, {**parameter_table(layer), **dict(zip(STACKS, stacks, strict=True))})
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            found = twin.forward(x.clone(), ids.clone(), weights.clone())
        except Exception:  # Whatever a layer raises on such input, it is something else.
            return None
        if not isinstance(found, Tensor) or found.shape != x.shape:
            return None
        for name, activation in ACTIVATIONS.items():
            if activation.gated:
                expected = _mixture(x, ids, weights, *stacks, activation)
                if ((found - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
                    return name
    return None


def _mixture(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    inner = activation(torch.einsum("tkwh,th->tkw", gate_up[ids], x))
    return torch.einsum("tkhw,tkw,tk->th", down[ids], inner, weights)


class Experts(Swapped):
    """bf16 experts, used where they are."""

    _activation: str
    _argument_names: tuple[str, ...]

    @classmethod
    def swap(cls, layer: Any, activation: str) -> None:
        layer._activation = activation
        layer._argument_names = tuple(inspect.signature(original_class(layer).forward).parameters)[
            1:
        ]
        cls._take_over(layer)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, ids, weights = (*args, *(kwargs[name] for name in self._argument_names[len(args) :]))
        stacks = self._stacks(x.dtype)
        if stacks is None or ids.shape[-1] > MOST_CHOICES:
            return super().forward(*args, **kwargs)
        if weights.dtype != torch.bfloat16:
            weights = weights.float()
        y = ops.moe(
            x.bfloat16(), None, *stacks, activation=self._activation, ids=ids, weights=weights
        )
        return y.to(x.dtype)

    def _stacks(self, dtype: torch.dtype) -> tuple[Any, Any] | None:
        """None if the layer's own `forward` must take an input of that dtype."""
        gate_up, down = getattr(self, STACKS[0]), getattr(self, STACKS[1])
        if not dtype == gate_up.dtype == down.dtype == torch.bfloat16:
            return None
        return as_weight(gate_up), as_weight(down)


class QuantizedStack(QuantizedLinear):
    """Holds one quantised stack. Its parent lists it in the state dict, under the old key."""

    def computed_names(self) -> tuple[str, ...]:
        return ()

    def computed_state(self) -> dict[str, Tensor]:
        return {}


class QuantizedExperts(Experts):
    """Experts whose stacks were quantised. Attributes and `state_dict` still show bf16."""

    _gate_up_proj: QuantizedStack
    _down_proj: QuantizedStack

    @classmethod
    def swap(cls, layer: Any, activation: str, format: str = "fp8") -> None:
        holders: list[Any] = [nn.Module() for _ in STACKS]
        for name, holder in zip(STACKS, holders, strict=True):
            holder.weight = getattr(layer, name)
            QuantizedStack.swap(holder, format)  # It may refuse, so the layer is changed later.
        for name, holder in zip(STACKS, holders, strict=True):
            delattr(layer, name)
            layer.add_module(f"_{name}", holder.train(layer.training))
        super().swap(layer, activation)

    @property
    def gate_up_proj(self) -> Tensor:
        return self._gate_up_proj.weight

    @property
    def down_proj(self) -> Tensor:
        return self._down_proj.weight

    def _stacks(self, dtype: torch.dtype) -> tuple[Any, Any]:
        return self._gate_up_proj._as_weight(), self._down_proj._as_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STACKS:
            self.load_computed(name, value, assign=True)
        else:
            super().__setattr__(name, value)

    def computed_names(self) -> tuple[str, ...]:
        return STACKS

    def computed_state(self) -> dict[str, Tensor]:
        state_of = QuantizedLinear.computed_state
        return {name: state_of(getattr(self, f"_{name}"))["weight"] for name in STACKS}

    def load_computed(self, name: str, tensor: Tensor, assign: bool) -> None:
        getattr(self, f"_{name}").load_computed("weight", tensor, assign)
