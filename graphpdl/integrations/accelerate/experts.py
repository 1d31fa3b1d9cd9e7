"""What a layer of fused experts becomes: a call of `ops.moe`."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphpdl import ops
from graphpdl.integrations.accelerate.layers import QuantizedLinear, Swapped, original_class
from graphpdl.integrations.accelerate.mixtures import (
    DOWN,
    DOWN_BIAS,
    GATE_UP,
    GATE_UP_BIAS,
    STACKS,
    Mixture,
    gating_of,
)
from graphpdl.ops.library import as_weight
from graphpdl.ops.moe.routing import MOST_CHOICES
from graphpdl.runtime.torch_private import parameter_table

_ARGUMENTS = {
    GATE_UP: "gate_up",
    DOWN: "down",
    GATE_UP_BIAS: "gate_up_bias",
    DOWN_BIAS: "down_bias",
}


class Experts(Swapped):
    """bf16 experts, used where they are."""

    _form: Mixture
    _argument_names: tuple[str, ...]

    @classmethod
    def swap(cls, layer: Any, form: Mixture) -> None:
        _, *names = inspect.signature(original_class(layer).forward).parameters
        layer._form, layer._argument_names = form, tuple(names)
        cls._take_over(layer)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, ids, weights = (*args, *(kwargs[name] for name in self._argument_names[len(args) :]))
        gating = self._form.gating
        if gating is None or ids.shape[-1] > MOST_CHOICES or not self._takes(x.dtype):
            return super().forward(*args, **kwargs)
        if weights.dtype != torch.bfloat16:
            weights = weights.float()
        operands = {_ARGUMENTS[name]: self._operand(name) for name in self._form.layouts}
        y = ops.moe(x.bfloat16(), None, ids=ids, weights=weights, **operands, **gating)
        return y.to(x.dtype)

    def _takes(self, dtype: torch.dtype) -> bool:
        """A parametrization, such as an adapter's, takes its parameter out of the table."""
        held = map(parameter_table(self).get, self._form.layouts)
        return all(each is not None and each.dtype == dtype == torch.bfloat16 for each in held)

    def _operand(self, name: str) -> Any:
        return as_weight(getattr(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        """Any of its numbers may shape the activation, which is then recognised anew."""
        old = vars(self).get(name, value)
        super().__setattr__(name, value)
        is_number = any(isinstance(each, int | float) for each in (old, value))
        if name != "training" and is_number and value is not old:
            gating = gating_of(self, self._form.experts, self._form.layouts)
            self._form = replace(self._form, gating=gating)


class Holder(QuantizedLinear):
    """Holds a packed stack or bias. Its parent lists it in the state dict, under the old key."""

    def _operands(self) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in self._names])  # bf16 has no scales.

    @property
    def weight(self) -> Tensor:
        """Nothing would round a write to a bias away, so it is passed on."""
        is_exact = self._format == "bf16" and not torch.compiler.is_dynamo_compiling()
        return self.writable_copy() if is_exact else super().weight

    def computed_names(self) -> tuple[str, ...]:
        return ()

    def computed_state(self) -> dict[str, Tensor]:
        return {}


class PackedExperts(Experts):
    """Experts that were quantised or packed. Attributes and `state_dict` show them as before."""

    @classmethod
    def swap(cls, layer: Any, form: Mixture, format: str) -> None:  # type: ignore[override]
        holders: dict[str, Any] = {name: nn.Module() for name in form.layouts}
        for name, holder in holders.items():  # Each may refuse, so the layer is changed later.
            holder.weight = getattr(layer, name)
            Holder.swap(holder, format if name in STACKS else "bf16", form.layouts[name])
        for name, holder in holders.items():
            delattr(layer, name)
            layer.add_module(f"_{name}", holder.train(layer.training))
        super().swap(layer, form)

    def _holder(self, name: str) -> Holder:
        return getattr(self, f"_{name}")

    def _takes(self, dtype: torch.dtype) -> bool:
        return True

    def _operand(self, name: str) -> Any:
        return self._holder(name)._as_weight()

    def __getattr__(self, name: str) -> Any:
        is_held = name in _ARGUMENTS and name in self._form.layouts
        return self._holder(name).weight if is_held else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._form.layouts:
            self.load_computed(name, value, assign=True)
        else:
            super().__setattr__(name, value)

    def computed_names(self) -> tuple[str, ...]:
        return tuple(self._form.layouts)

    def computed_state(self) -> dict[str, Tensor]:
        return {name: self._holder(name).writable_copy() for name in self._form.layouts}

    def load_computed(self, name: str, tensor: Tensor, assign: bool) -> None:
        self._holder(name).load_computed("weight", tensor, assign)
