"""The launches of `linear`. With wgmma a few tokens take one, and many `quantize` and `gemm`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.packed import ScaleGrid
from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.dispatch import specialised, takes_wgmma
from graphpdl.ops.epilogue import Activation, Epilogue, activation_named, result_arguments
from graphpdl.ops.gemm import kernels as gemm
from graphpdl.ops.gemm.quantize import Quantization
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.linear import heuristics, portable, unpack
from graphpdl.ops.linear.pacing import pacing
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import next_power_of_two
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, PartOf
from graphpdl.runtime.read_only import data_of
from graphpdl.runtime.tensor_map import TensorMap

Matrix = Weight | torch.Tensor
Vector = Weight | torch.Tensor | None

_PART_NAMES = (
    ("weight", "scales", "bias"),
    ("weight_2", "scales_2", "bias_2"),
    ("weight_3", "scales_3", "bias_3"),
)
_NO_PARTS: dict[str, Argument] = dict.fromkeys(itertools.chain(*_PART_NAMES))
_MOST_CENTERED_VALUES = 32 << 10  # Every CTA reads all of x for a LayerNorm's mean.


class Norm(NamedTuple):
    """`x / rms(x) * (offset + gain) + bias`, where a `centered` one first subtracts x's mean."""

    gain: Vector
    eps: float
    bias: Vector = None
    centered: bool = False
    offset: float = 0.0

    @property
    def comes_first(self) -> bool:
        """Whether it must be finished before the product, which its 1/rms can otherwise follow."""
        return self.centered or self.bias is not None

    @property
    def is_plain(self) -> bool:
        """Whether `linear` takes it."""
        return not (self.comes_first or self.offset)


class Product(NamedTuple):
    """One of several layers that take the same x."""

    weight: Matrix
    bias: Vector
    activation: Activation
    residual: torch.Tensor | None
    out: torch.Tensor


def launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weight: Matrix,
    bias: Vector,
    norm: Vector,
    eps: float,
    activation: str | None,
    residual: torch.Tensor | None,
) -> None:
    product = Product(weight, bias, activation_named(activation, "linear"), residual, out)
    launch_each([product], scheduling, gpu, x, Norm(norm, eps))


def launch_each(
    products: Sequence[Product], scheduling: Scheduling, gpu: Gpu, x: torch.Tensor, norm: Norm
) -> None:
    """With a plain norm. Successive GEMMs of one format share their `quantize`."""
    columns = x.shape[-1]
    tokens = x.numel() // columns
    rows = None
    for product in products:
        weight, bias, activation, residual, out = product
        if not takes_wgmma(gpu, packed := packed_of(weight)):
            _launch_portable(product, scheduling, gpu, x, norm)
            continue
        if not heuristics.takes_gemm(tokens, packed.shape[0], columns):
            launch_one(out, scheduling, gpu, x, [weight], [bias], norm, activation, residual)
            continue
        first = None
        if rows is None or type(rows.packed) is not packed.operand():
            first = rows = Quantization(x.reshape(-1, columns), type(packed), norm.gain, norm.eps)
        epilogue = Epilogue(activation, bias, residual, rows.factors)
        groups = gemm.Groups(tiled_for=next_power_of_two(tokens))
        gemm.launch(rows.packed, weight, groups, epilogue, out, scheduling, first)


def _launch_portable(
    product: Product, scheduling: Scheduling, gpu: Gpu, x: torch.Tensor, norm: Norm
) -> None:
    weight, bias, activation, residual, out = product
    packed = packed_of(weight)
    if isinstance(packed, Nibbles) and packed.order is not None:
        x = x.detach().index_select(-1, packed.order)
        if norm.gain is not None:
            norm = norm._replace(gain=data_of(norm.gain).detach().index_select(0, packed.order))
    if packed.has_gemms or not unpack.pays(x.numel() // x.shape[-1], gpu):
        epilogue = Epilogue(activation, bias, residual)
        portable.launch(out, scheduling, gpu, x, weight, epilogue, norm.gain, norm.eps)
    else:
        assert isinstance(weight, Weight)
        wide = product._replace(weight=unpack.unpacked(weight, scheduling))
        launch_each([wide], scheduling, gpu, x, norm)


def takes_norm(norm: Norm, x: torch.Tensor) -> bool:
    """Whether `launch_one` applies it."""
    if not norm.centered:
        return norm.bias is None
    return norm.gain is not None and not norm.offset and x.numel() <= _MOST_CENTERED_VALUES


def launch_one(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[Vector],
    norm: Norm,
    activation: Activation,
    residual: torch.Tensor | None,
) -> bool:
    """One kernel for a few tokens. It launches nothing, and says so, if the weights do not join."""
    parts = [packed_of(weight) for weight in weights]
    if not takes_wgmma(gpu, *parts):
        return False
    heights, grids = [part.shape[0] for part in parts], [part.grid() for part in parts]
    scale_rows = _scale_rows(grids, heights)
    kinds = {(type(part), grid.across) for part, grid in zip(parts, grids, strict=True)}
    if scale_rows is None or len(kinds) > 1 or len(parts) > len(_PART_NAMES) or 0 in heights:
        return False
    second_row, third_row, *_ = *itertools.accumulate(heights[:-1]), 0, 0
    problem = heuristics.Problem(
        tokens=x.numel() // x.shape[-1],
        rows=sum(heights),
        columns=x.shape[-1],
        format=type(parts[0]),
        scale_rows=scale_rows,
        scale_columns=grids[0].across,
        norm=norm.gain is not None,
        bias=any(bias is not None for bias in biases),
        activation=activation,
        residual=residual is not None,
        second_row=second_row,
        third_row=third_row,
        centered=norm.centered,
        gain_offset=norm.offset != 0,
    )
    config = heuristics.configure(problem, gpu.sm_count, gpu)
    if not activation.gated and (second_row % config.box_rows or third_row % config.box_rows):
        return False

    rows, gain = as_rows(x, vectors=True), _dense(norm.gain)
    residual = None if residual is None else as_rows(residual, vectors=False)
    inputs: list[Vector] = [rows, gain]
    kernel, arguments = "linear", {}
    if second_row or not norm.is_plain:
        inputs.append(norm_bias := _dense(norm.bias))
        kernel = "joined_linear"
        arguments = _NO_PARTS | {"norm_bias": norm_bias, "gain_offset": norm.offset}
    for names, weight, grid, bias in zip(_PART_NAMES, weights, grids, biases, strict=False):
        weight, bias = as_dense(weight), _dense(bias)
        inputs += weight, bias
        values = TensorMap(weight, config.box_rows), PartOf(weight, grid.scales), bias
        arguments.update(zip(names, values, strict=True))
    early_weights = all(isinstance(weight, Weight) for weight in weights)
    early_gain = not (isinstance(gain, torch.Tensor) or isinstance(norm.bias, torch.Tensor))
    with rows_to_write(out, False, inputs, in_place=residual) as y:
        specialised(kernel, "linear/sm90/linear.cuh", config).launch(
            x.device,
            config.geometry,
            {
                **arguments,
                "gain": gain,
                "x": rows,
                "x_stride": rows.stride(0),
                **result_arguments(y, residual),
                "tokens": len(rows),
                "eps": norm.eps,
                "pacing": pacing(config, scheduling, early_weights, early_gain, gpu),
            },
            scheduling.pdl,
        )
    return True


def _scale_rows(grids: Sequence[ScaleGrid], heights: Sequence[int]) -> int | None:
    """Rows for one scale to cover that suit every part, if there are such."""
    if len(grids) == 1 or grids[0].scales is None:
        return grids[0].rows
    pairs = list(zip(grids, heights, strict=True))
    rows = min((grid.rows for grid, height in pairs if grid.rows < height), default=sum(heights))
    return rows if all(min(rows, h) == min(grid.rows, h) for grid, h in pairs) else None


def _dense(vector: Vector) -> Vector:
    return None if vector is None else as_dense(vector)
