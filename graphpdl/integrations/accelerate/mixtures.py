"""Recognises a layer of fused experts by what it computes."""

import copy
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphpdl.integrations.accelerate.layers import original_class
from graphpdl.integrations.accelerate.layout import AS_IT_IS, Layout
from graphpdl.ops.epilogue import ACTIVATIONS, Activation, clamped_swiglu
from graphpdl.runtime.torch_private import give_parameters, parameter_table

GATE_UP, DOWN = STACKS = "gate_up_proj", "down_proj"
GATE_UP_BIAS, DOWN_BIAS = BIASES = "gate_up_proj_bias", "down_proj_bias"
_HIDDEN, _WIDTH = 48, 16
_MAGNITUDES = (2.0**-3, 1.0, 2.0**3, 2.0**10)  # The large ones meet any clamp.
_TOLERANCE = 2e-5  # The two forms of GELU differ by more.
_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Mixture:
    """The form in which `layer(x, ids, weights)` is `ops.moe`."""

    experts: int
    layouts: Mapping[str, Layout]
    """Of each of the layer's parameters, in their order."""
    gating: Mapping[str, Any] | None
    """The op's arguments for its activation. None once the layer is changed to have another."""

    @property
    def fits_kernels(self) -> bool:
        return all(each == AS_IT_IS for each in self.layouts.values())


def may_be_experts(layer: nn.Module) -> bool:
    table = parameter_table(layer)
    return all(table.get(name) is not None and table[name].dim() == 3 for name in STACKS)


def mixture_of(layer: nn.Module) -> Mixture | None:
    shapes = {name: tuple(each.shape) for name, each in layer.named_parameters()}
    if [*layer.buffers()] or not shapes.keys() >= set(STACKS):
        return None
    experts, *sizes = shapes[DOWN]
    for transposed, interleaved in itertools.product((False, True), repeat=2):
        hidden, width = sizes[::-1] if transposed else sizes
        known = {
            GATE_UP: Layout(transposed, interleaved),
            DOWN: Layout(transposed),
            GATE_UP_BIAS: Layout(interleaved=interleaved),
            DOWN_BIAS: AS_IT_IS,
        }
        expected = {
            name: known[name].shape_for_layer(shape)
            for name, shape in _shapes(experts, hidden, width).items()
        }
        if shapes.items() <= expected.items():
            layouts = {name: known[name] for name in shapes}
            if (gating := gating_of(layer, experts, layouts)) is not None:
                return Mixture(experts, layouts, gating)
    return None


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def gating_of(
    layer: nn.Module, experts: int, layouts: Mapping[str, Layout]
) -> dict[str, Any] | None:
    """A copy is tried with small float32 experts, in which no rounding hides a difference."""
    twin = copy.copy(layer)
    twin.__class__ = original_class(layer)
    if len(inspect.signature(twin.forward).parameters) != 3:
        return None
    random = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        """Of few bits, so that a gate is exact even where large terms cancel."""
        values = torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")
        return (values * 32).round() / 32

    shapes = _shapes(experts, _HIDDEN, _WIDTH)
    held = {name: noise(*shape) / 8 * (name in layouts) for name, shape in shapes.items()}
    x = torch.cat([noise(experts, _HIDDEN) * magnitude for magnitude in _MAGNITUDES])
    first = torch.arange(len(x), device="cpu")
    ids = torch.stack([first, first + 1], dim=1) % experts
    weights = noise(len(x), 2).abs() + 0.5
    own = {name: layout.for_layer(held[name]).contiguous() for name, layout in layouts.items()}
    give_parameters(twin, {**parameter_table(layer), **own})
    try:
        found = twin.forward(x.clone(), ids.clone(), weights.clone())
    except Exception:  # Whatever a layer raises on such input, it is something else.
        return None
    if not isinstance(found, Tensor) or found.shape != x.shape:
        return None
    gate_up, down, gate_up_bias, down_bias = (held[name][ids] for name in (*STACKS, *BIASES))
    inner = torch.einsum("tkwh,th->tkw", gate_up, x) + gate_up_bias
    for gating, activation in _gatings(layer):
        results = torch.einsum("tkhw,tkw->tkh", down, activation(inner)) + down_bias
        expected = (results * weights[..., None]).sum(1)
        if ((found - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
            return gating
    return None


def _shapes(experts: int, hidden: int, width: int) -> dict[str, tuple[int, ...]]:
    """As the kernels read them."""
    return {
        GATE_UP: (experts, 2 * width, hidden),
        DOWN: (experts, hidden, width),
        GATE_UP_BIAS: (experts, 2 * width),
        DOWN_BIAS: (experts, hidden),
    }


def _gatings(layer: nn.Module) -> Iterator[tuple[dict[str, Any], Activation]]:
    """A clamped SwiGLU's alpha and limit are looked for among the layer's numbers."""
    yield from (({"activation": name}, each) for name, each in ACTIVATIONS.items() if each.gated)
    values = (each for each in vars(layer).values() if type(each) in (int, float))
    numbers = [each for each in values if 0 < each < _LARGEST]
    alphas = [1.0, *(each for each in numbers if isinstance(each, float))]
    for alpha, beta, limit in itertools.product(alphas, (0.0, 1.0), [None, *map(float, numbers)]):
        given = {"swiglu_alpha": alpha, "swiglu_beta": beta, "swiglu_limit": limit}
        yield {"activation": "swiglu", **given}, clamped_swiglu(alpha, beta, limit or math.inf)
