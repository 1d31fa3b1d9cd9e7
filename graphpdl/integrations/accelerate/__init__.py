"""Swaps a torch model's linear layers, RMSNorms and fused experts for ours."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from graphpdl.errors import ArgumentError
from graphpdl.formats import FORMATS, fp8
from graphpdl.formats.weight import Weight, packed_of
from graphpdl.integrations.accelerate import experts, layers, mixtures, transposed
from graphpdl.integrations.accelerate.layout import Layout
from graphpdl.integrations.accelerate.norms import may_be_norm, rms_epsilon
from graphpdl.ops.linear import COLUMN_MULTIPLE
from graphpdl.ops.moe.routing import MOST_EXPERTS
from graphpdl.runtime.device import log
from graphpdl.runtime.torch_private import hook_tables, parameter_table

_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply, whatever the name says.
_FP8_CLASSES = ("FP8Linear", "CompressedLinear")  # Their own `forward` is a plain scaled product.
_READ_WEIGHTS_DIRECTLY = (nn.MultiheadAttention,)


@dataclass(frozen=True)
class Acceleration:
    """What `accelerate` did, by layer name."""

    swapped: Mapping[str, str]
    """What each layer became."""
    skipped: Mapping[str, str]
    """Why each linear layer, norm or layer of experts was left as it was."""
    left: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each weight that no accelerated layer holds, by its own name."""
    total_bytes: int = 0
    """Of all weights, as they were before the call. Tied ones count once."""

    @property
    def left_share(self) -> float:
        """The share of the weights' bytes that torch still multiplies or reads, from 0 to 1."""
        return sum(self.left.values()) / (self.total_bytes or 1)

    def __str__(self) -> str:
        sections = (*_section("swapped", self.swapped), *_section("skipped", self.skipped))
        return "\n".join([*sections, *self._left_lines()])

    def _left_lines(self) -> Iterator[str]:
        if not self.left:
            return
        yield f"left to torch: {self.left_share:.1%} of the weights' {self.total_bytes:,} bytes"
        sizes = Counter(
            {key: sum(self.left[name] for name in same) for key, same in _folded(self.left).items()}
        )
        for key, nbytes in sizes.most_common():
            yield f"  {nbytes / self.total_bytes:6.1%} {key}"


@dataclass
class _Held:
    """A weight, without its tensor, which a swap must be able to free."""

    name: str
    nbytes: int = 0
    holders: list[nn.Module] = field(default_factory=list)


class _Skip(Exception):
    """Carries the reason for leaving a layer as it is."""


def accelerate(module: nn.Module, precision: str = "fp8", compile: bool = False) -> Acceleration:
    """Make the linear layers, RMSNorms and experts of a bf16 model run on our kernels, in place.

    "fp8", "int4" and "mxfp4" quantise linear weights and let go of the originals, and "lossless"
    packs them with no bit changed; "bf16" uses them where they are. Layers that are FP8 already
    stay so, and tied weights stay bf16 and tied. For inference only.
    With `compile`, a transformers model's `generate` decodes with one graph replay a token.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"accelerate: module is a {type(module).__name__}; expected a torch.nn.Module"
        )
    if not isinstance(precision, str) or precision not in FORMATS:
        expected = " or ".join(map(repr, FORMATS))
        raise ArgumentError(f"accelerate: precision is {precision!r}; expected {expected}")
    if not isinstance(compile, bool):
        raise ArgumentError(f"accelerate: compile is {compile!r}; expected True or False")
    if compile:
        from graphpdl.integrations.accelerate import generate  # Which imports transformers.

        generate.install(module)
    holders = Counter(
        _place(tensor)
        for layer in module.modules()
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
    )
    never_called = {
        child
        for parent in module.modules()
        if isinstance(parent, _READ_WEIGHTS_DIRECTLY)
        for child in parent.children()
    }
    adapted = {  # PEFT's `target_parameters`.
        child
        for parent in module.modules()
        if isinstance(vars(parent).get("parameter_name"), str)
        for child in parent.children()
        if mixtures.may_be_experts(child)
    }
    weights = _weights(module)
    swapped, skipped = {}, {}
    for name, layer in module.named_modules():
        try:
            if layer in never_called:
                raise _Skip("its parent reads its weight and never calls it")
            if layer in adapted:
                raise _Skip("an adapter replaces its parameters at each call; merge that first")
            if isinstance(layer, nn.Linear):
                swapped[name] = _swap_linear(layer, precision, holders)
            elif transposed.is_conv1d(layer):
                swapped[name] = _swap_conv1d(layer, precision, holders)
            elif isinstance(layer, experts.Experts) or mixtures.may_be_experts(layer):
                swapped[name] = _swap_experts(layer, precision, holders)
            elif may_be_norm(layer):
                swapped[name] = _swap_norm(layer)
        except (_Skip, ArgumentError) as reason:
            skipped[name] = str(reason)
    left = {
        weight.name: weight.nbytes
        for weight in weights
        if not any(isinstance(holder, layers.Swapped) for holder in weight.holders)
    }
    done = Acceleration(swapped, skipped, left, sum(weight.nbytes for weight in weights))
    (log.info if swapped else log.warning)(f"graphpdl: accelerate {done}")
    return done


def _weights(module: nn.Module) -> list[_Held]:
    """Parameters, and the buffers that are matrices, which is how packed weights are kept."""
    found: dict[object, _Held] = {}
    for path, layer in module.named_modules():
        buffers = [pair for pair in layer.named_buffers(path, recurse=False) if pair[1].dim() > 1]
        for name, tensor in (*layer.named_parameters(path, recurse=False), *buffers):
            if not nn.parameter.is_lazy(tensor) and tensor.numel():
                held = found.setdefault(_place(tensor), _Held(name))
                held.nbytes = max(held.nbytes, tensor.numel() * tensor.element_size())
                held.holders.append(layer)
    return list(found.values())


def _swap_linear(layer: nn.Linear, precision: str, holders: Counter[object]) -> str:
    if isinstance(layer, (layers.QuantizedLinear, layers.AdoptedLinear)):
        raise _Skip(f"it is accelerated already, in {_shown(layer._format)}")
    weight = _plain_weight(layer)
    author = next(cls for cls in layers.original_class(layer).__mro__ if "forward" in vars(cls))
    if author is not nn.Linear and not (
        weight.dtype == fp8.FP8 and author.__name__ in _FP8_CLASSES
    ):
        raise _Skip(f"{author.__name__} has its own forward")
    _require_columns(weight.shape[-1])
    if layer.bias is not None:
        _require_shareable(layer.bias)
    if weight.dtype == fp8.FP8:
        layers.AdoptedLinear.swap(layer, _scale_name(layer))
        return "FP8 linear, adopted with its scales"
    _require_bf16(weight)
    is_tied = holders[_place(weight)] > 1
    if precision != "bf16" and not is_tied:
        with suppress(layers.IncompressibleError):
            layers.QuantizedLinear.swap(layer, precision)
            return f"{_shown(precision)} linear"
    _require_shareable(weight)
    layers.Bf16Linear.swap(layer)
    why = "its weight is tied" if is_tied else "its weight does not compress"
    return "bf16 linear" if precision == "bf16" else f"bf16 linear, since {why}"


def _swap_conv1d(layer: nn.Module, precision: str, holders: Counter[object]) -> str:
    if isinstance(layer, layers.Swapped):
        raise _Skip("it is accelerated already")
    weight = _plain_weight(layer)
    _require_columns(len(weight))
    _require_bf16(weight)
    _require_shareable(layer.get_parameter("bias"))
    if holders[_place(weight)] > 1:
        raise _Skip("its weight is tied, and would have to be transposed")
    if precision != "bf16":
        with suppress(layers.IncompressibleError):
            layers.QuantizedLinear.swap(layer, precision, Layout(transposed=True))
            return f"{_shown(precision)} linear, transposed"
    transposed.Bf16Conv1D.swap(layer)
    why = "" if precision == "bf16" else ", since its weight does not compress"
    return f"bf16 linear, transposed{why}"


def _swap_experts(layer: nn.Module, precision: str, holders: Counter[object]) -> str:
    if isinstance(layer, experts.PackedExperts):
        raise _Skip("it is accelerated already")
    table = parameter_table(layer)
    biases = [name for name in mixtures.BIASES if table.get(name) is not None]
    tensors = [_plain_weight(layer, name) for name in (*mixtures.STACKS, *biases)]
    for tensor in tensors:
        _require_bf16(tensor)
    count, *sizes = table[mixtures.DOWN].shape
    for size in sizes:
        _require_columns(size)
    if count > MOST_EXPERTS:
        raise _Skip(f"it has more than {MOST_EXPERTS} experts")
    form = mixtures.mixture_of(layer)
    if form is None:
        name = layers.original_class(layer).__name__
        raise _Skip(f"{name} is not just a weighted sum of SwiGLU or GeGLU experts")
    are_tied = any(holders[_place(tensor)] > 1 for tensor in tensors)
    if precision != "bf16" and not are_tied:
        with suppress(layers.IncompressibleError):
            experts.PackedExperts.swap(layer, form, precision)
            return f"{_shown(precision)} experts{'' if form.fits_kernels else ', reordered'}"
    why = "their weights are tied" if are_tied else "their weights do not compress"
    if not form.fits_kernels:  # A reordered copy is no parameter, which adapters and loops need.
        why = 'bf16 keeps parameters as they are; try "lossless"' if precision == "bf16" else why
        raise _Skip(f"they would have to be reordered, but {why}")
    for tensor in tensors:
        _require_shareable(tensor)
    experts.Experts.swap(layer, form)
    return "bf16 experts" if precision == "bf16" else f"bf16 experts, since {why}"


def _swap_norm(layer: nn.Module) -> str:
    if isinstance(layer, layers.RMSNorm):
        raise _Skip("it is accelerated already")
    weight = _plain_weight(layer)
    eps = rms_epsilon(layer)
    if eps is None:
        raise _Skip(f"{type(layer).__name__} is not just x / sqrt(mean(x²) + eps) * weight")
    _require_bf16(weight)
    _require_shareable(weight)
    layers.RMSNorm.swap(layer, eps)
    return "RMSNorm"


def _shown(precision: str) -> str:
    return precision.replace("fp8", "FP8")


def _plain_weight(layer: nn.Module, name: str = "weight") -> torch.Tensor:
    """The weight, if nothing but the layer's class decides how it is used."""
    weight = parameter_table(layer).get(name)
    if type(weight) is not nn.Parameter:
        raise _Skip("its weight is computed, sharded or packed, and no plain Parameter")
    if weight.is_meta:
        raise _Skip("its weight is on the meta device; load it first")
    if "forward" in vars(layer):
        raise _Skip("its forward was replaced on the instance")
    if hook_tables(layer)[0]:
        raise _Skip("it has a forward pre-hook, which may change its weight")
    return weight


def _require_columns(columns: int) -> None:
    if columns == 0 or columns % COLUMN_MULTIPLE:
        raise _Skip(f"its {columns} input features are no positive multiple of {COLUMN_MULTIPLE}")


def _require_bf16(weight: torch.Tensor) -> None:
    if weight.dtype != torch.bfloat16:
        dtype = str(weight.dtype).removeprefix("torch.")
        raise _Skip(f"its weight is {dtype}; convert the model to bfloat16 first")


def _require_shareable(tensor: torch.Tensor) -> None:
    try:
        Weight(tensor, copy=False)
    except ArgumentError:
        raise _Skip("its parameters are strided or misaligned; clone them first") from None


def _scale_name(layer: nn.Linear) -> str:
    """The attribute with an FP8 layer's scales, if the kernels read them as the layer does."""
    for name in _SCALE_NAMES:
        scales = getattr(layer, name, None)
        if isinstance(scales, torch.Tensor) and scales.is_floating_point():
            break
    else:
        raise _Skip(f"it is FP8 but has no floating-point {' or '.join(_SCALE_NAMES)}")
    height = packed_of(Weight(layer.weight, scales.float().contiguous(), copy=False)).grid().rows
    block = getattr(layer, "block_size", None)
    if block is not None and scales.numel() > 1:
        rows, columns = layer.weight.shape
        same_rows = min(block[0], rows) == min(height, rows)
        if not same_rows or not (block[1] == fp8.BLOCK or block[1] >= columns):
            raise _Skip(f"its scales cover blocks of {block[0]} × {block[1]}, not 128 × 128")
    return name


def _place(tensor: torch.Tensor) -> object:
    """What tied tensors have in common."""
    dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if dense and not tensor.is_meta:
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def _section(verb: str, outcomes: Mapping[str, str]) -> Iterator[str]:
    """A count, then a line for each outcome, with numbered layers folded into one name."""
    yield f"{verb} {len(outcomes)} layer{'' if len(outcomes) == 1 else 's'}"
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        groups[outcome].append(name or "the module itself")
    for outcome, names in groups.items():
        yield f"  {len(names)} × {outcome}: {', '.join(_folded(names))}"


def _folded(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in their numbers, under one with `*` in those places."""
    patterns = defaultdict(list)
    for name in names:
        patterns[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    return {same[0] if len(same) == 1 else key: same for key, same in patterns.items()}
