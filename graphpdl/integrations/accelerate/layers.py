"""What a layer becomes under `accelerate`.

Each class here is mixed into the layer's own class, so the layer keeps its identity, attributes
and hooks. Its tensors stay parameters and buffers, which torch moves, copies and saves as ever.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from graphpdl import ops
from graphpdl.formats import FORMATS
from graphpdl.formats.weight import Weight, packed_of
from graphpdl.integrations.accelerate.layout import AS_IT_IS, Layout
from graphpdl.integrations.accelerate.mirror import LostWriteError, Mirror, mirror
from graphpdl.integrations.accelerate.norms import rms_epsilon
from graphpdl.ops.library import as_weight, forget
from graphpdl.runtime.torch_private import HookedModule

_Convert = Callable[[torch.Tensor], torch.Tensor]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_classes: dict[tuple[type, type], type[Swapped]] = {}
_current = WeakIdKeyDictionary()
"""For each quantised layer, the `_WriteBack`s whose copies still show its weight."""


class IncompressibleError(Exception):
    """The lossless format would leave a weight in bf16, so its layer has not been changed."""


class Swapped(HookedModule):
    _mixture: tuple[type[Swapped], type[nn.Module]]

    @classmethod
    def _take_over(cls, layer: nn.Module) -> None:
        layer.__class__ = _mixed(cls, original_class(layer))

    def converting(self, convert: _Convert) -> _Convert:
        for tensor in (*self.parameters(recurse=False), *self.buffers(recurse=False)):
            forget(tensor)
        return convert

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._mixture, self.__getstate__()


class RMSNorm(Swapped):
    weight: torch.Tensor
    _eps: float

    @classmethod
    def swap(cls, layer: Any, eps: float) -> None:
        layer._eps = eps
        cls._take_over(layer)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())  # Each model has its own name for it.
        weight = self.weight
        if not x.dtype == weight.dtype == torch.bfloat16:
            return super().forward(*args, **kwargs)
        return ops.rmsnorm(x, as_weight(weight), self._eps)

    def __setattr__(self, name: str, value: Any) -> None:
        """Any of its numbers may be the epsilon, so after a change it is recognised anew."""
        old = vars(self).get(name, value)
        super().__setattr__(name, value)
        if name != "training" and isinstance(value, int | float) and value != old:
            self.__class__ = original_class(self)  # type: ignore[assignment]
            if (eps := rms_epsilon(self)) is not None:
                RMSNorm.swap(self, eps)


class Bf16Linear(Swapped):
    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def swap(cls, layer: nn.Module) -> None:
        cls._take_over(layer)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not input.dtype == weight.dtype == torch.bfloat16:
            return super().forward(input)
        return ops.linear(input, as_weight(weight), _bias(self.bias))


class _ScaledLinear(Swapped):
    bias: torch.Tensor | None
    _format = "fp8"
    _names: tuple[str, ...]
    """The attributes that hold the format's tensors."""

    def _operands(self) -> tuple[torch.Tensor, ...]:
        names = self._names  # A loop would slow every call.
        both = getattr(self, names[0]), getattr(self, names[1])
        return both if len(names) == 2 else (*both, *[getattr(self, each) for each in names[2:]])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = as_weight(*self._operands(), format=self._format), _bias(self.bias)
        if input.dtype == torch.bfloat16:  # Casts that change nothing still cost microseconds.
            return ops.linear(input, weight, bias)
        return ops.linear(input.bfloat16(), weight, bias).to(input.dtype)

    def converting(self, convert: _Convert) -> _Convert:
        operands = self._operands()

        def keeping_format(tensor: torch.Tensor) -> torch.Tensor:
            # Casts pass integers by, so these move between devices and keep their dtypes.
            if any(tensor is each for each in operands):
                return convert(tensor.view(_INTEGERS[tensor.itemsize])).view(tensor.dtype)
            return convert(tensor)

        return super().converting(keeping_format)


class AdoptedLinear(_ScaledLinear):
    """A layer that came in FP8. Its values stay where they are."""

    @classmethod
    def swap(cls, layer: Any, scale_name: str) -> None:
        scales = getattr(layer, scale_name)
        scales.data = scales.data.float().contiguous()
        layer._names = ("weight", scale_name)
        cls._take_over(layer)


class QuantizedLinear(_ScaledLinear):
    """A layer whose weight was quantised. `weight` and `state_dict` still show bf16."""

    _names: tuple[str, ...] = ("_values", "_scales")
    _layout = AS_IT_IS
    _dtype_witness: torch.Tensor
    """Empty, and cast along with the model."""

    @classmethod
    def swap(cls, layer: Any, format: str, layout: Layout = AS_IT_IS) -> None:
        packed = packed_of(Weight.quantize(layout.for_kernels(layer.weight.detach()), format))
        if packed.name != format:
            raise IncompressibleError
        tensors = {f"_{name}": each for name, each in vars(packed).items() if each is not None}
        layer._format, layer._names, layer._layout = format, tuple(tensors), layout
        for name, tensor in tensors.items():
            layer.register_buffer(name, tensor, persistent=False)
        layer.register_buffer("_dtype_witness", layer.weight.new_empty(0), persistent=False)
        del layer.weight
        cls._take_over(layer)

    @property
    def weight(self) -> torch.Tensor:
        """A dequantised copy that refuses writes: rounding would take most of an adapter away."""
        if torch.compiler.is_dynamo_compiling():
            return mirror(self._dequantized())
        with torch.inference_mode(False):
            return mirror(self._dequantized())

    def _as_weight(self) -> Any:
        return as_weight(*self._operands(), format=self._format)

    def _dequantized(self) -> torch.Tensor:
        values = FORMATS[self._format](*self._operands()).unpacked(self._dtype_witness.dtype)
        return self._layout.for_layer(values).contiguous()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.load_computed(name, value, assign=True)
        else:
            super().__setattr__(name, value)

    def computed_names(self) -> tuple[str, ...]:
        return ("weight",)

    def computed_state(self) -> dict[str, torch.Tensor]:
        return {"weight": self.writable_copy()}

    def writable_copy(self) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self.weight
        with torch.inference_mode(False):
            values = self._dequantized()
            return mirror(values, _WriteBack(self, values.detach()))

    def load_computed(self, name: str, tensor: torch.Tensor, assign: bool) -> None:
        if assign and self._dtype_witness.is_meta and isinstance(tensor, torch.Tensor):
            for key in (*self._names, "_dtype_witness"):
                setattr(self, key, torch.empty_like(getattr(self, key), device=tensor.device))
        weight = self._as_weight()
        weight.copy_(self._layout.checked_for_kernels(tensor, weight.shape))
        current = _current.setdefault(self, weakref.WeakSet())
        current.clear()
        if isinstance(tensor, Mirror) and isinstance(tensor.written, _WriteBack):
            current.add(tensor.written)


class _WriteBack:
    """Passes writes to a state dict's copy on to the layer, as torch's shared memory would."""

    def __init__(self, layer: QuantizedLinear, values: torch.Tensor) -> None:
        self._layer, self._values = weakref.ref(layer), values
        _current.setdefault(layer, weakref.WeakSet()).add(self)

    def __call__(self) -> None:
        if (layer := self._layer()) is None:
            return
        if self not in _current[layer]:
            raise LostWriteError(
                "this state dict is older than the layer's weight, and a write to it would "
                "undo the later change. Call state_dict() again, or write to a clone"
            )
        layer.load_computed("weight", self._values, assign=False)
        _current[layer].add(self)


def original_class(layer: nn.Module) -> type[nn.Module]:
    return layer._mixture[1] if isinstance(layer, Swapped) else type(layer)


def _bias(bias: torch.Tensor | None) -> Weight | torch.Tensor | None:
    if bias is None:
        return None
    return as_weight(bias) if bias.dtype == torch.bfloat16 else bias.bfloat16()


def _mixed(ours: type[Swapped], theirs: type[nn.Module]) -> type[Swapped]:
    bases = (ours, theirs)
    if bases not in _classes:
        _classes[bases] = type(f"Graphpdl{ours.__name__}", bases, {"_mixture": bases})
    return _classes[bases]


def _blank(ours: type[Swapped], theirs: type[nn.Module]) -> Swapped:
    """For pickle and deepcopy, which cannot find a mixed class by its name."""
    return object.__new__(_mixed(ours, theirs))
