import copy

import pytest
import torch
from support.linear import Layer
from support.ops import (
    ROUNDING,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    bf16,
    exact,
    meta,
)
from support.products import GATED, activated

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.formats.fp8 import Fp8
from graphpdl.formats.weight import packed_of, weight_of
from graphpdl.ops.dispatch import steered
from graphpdl.ops.linear.joined import joined_linear
from graphpdl.runtime.jit.program import intercepting
from graphpdl.runtime.launches import recording
from graphpdl.runtime.planning import planning

FP8, BF16 = gp.Weight.quantize, gp.Weight
MODELS = {
    "Llama-3.2-1B": ((2048, 512, 512), 8192, 2048),
    "Qwen3-0.6B": ((2048, 1024, 1024), 3072, 1024),
    "Qwen3-30B-A3B": ((4096, 512, 512), 768, 2048),
    "SmolLM2-135M": ((576, 192, 192), 1536, 576),
}


class Parts:
    """Layers in memory of their own, and the oracle of the one that they make together."""

    def __init__(self, heights, columns, precision, device, fused=(), block=(128, 128)):
        layers = [Layer(rows, columns, precision, device, fused, block) for rows in heights]
        self.weights = [layer.weight for layer in layers]
        self.biases = [layer.options.get("bias") for layer in layers]
        self.whole = whole = copy.copy(layers[0])
        whole.matrix = torch.cat([layer.matrix for layer in layers])
        whole.width = sum(heights) // (2 if GATED.keys() & fused else 1)
        if "bias" in fused:
            biases = [bias.data.clone() for bias in self.biases]
            if len(heights) == 3:  # As Whisper's keys have none.
                self.biases[1] = None
                biases[1].zero_()
            whole.options = whole.options | {"bias": gp.Weight(torch.cat(biases))}

    def __call__(self, x, weight=None, bias=None, **options):
        return joined_linear(x, self.weights, self.biases, **options)

    def concatenated(self):
        if self.whole.precision == "bf16":
            return gp.Weight(torch.cat([weight.data for weight in self.weights]))
        return weight_of(Fp8.join(list(map(packed_of, self.weights)), self.whole.matrix.shape))

    def assert_near(self, y, operand, bias=None, activation=None, residual=None, **_):
        """For what rounds more often than `linear`, or may break a tie the other way."""
        value = self.whole._rounded(operand) @ self.whole.matrix.cpu().T
        value = value + (0 if bias is None else exact(bias))
        if activation:
            value, _ = activated(activation, value, torch.zeros_like(value))
        value = value + (0 if residual is None else exact(residual))
        assert y.shape == value.shape
        errors = (exact(y) - value).norm(dim=-1) / value.norm(dim=-1)
        assert errors.max() <= 2 * ROUNDING, errors


def layer_norm(x, gain, bias, eps):
    centered = exact(x) - exact(x).mean(-1, keepdim=True)
    normal = centered / (centered.square().mean(-1, keepdim=True) + eps).sqrt()
    return (normal * exact(gain) + (0 if bias is None else exact(bias))).bfloat16().double()


def planned(tokens, weights, **options):
    x = meta(tokens, weights[0].shape[1])
    with planning() as launches:
        joined_linear(x, weights, **options)
    return launches


@pytest.mark.parametrize(
    ("tokens", "heights", "columns", "precision", "fused", "block", "tiling"),
    [
        (1, (2048, 512, 512), 2048, "fp8", "norm", (128, 128), None),
        (1, (8192, 8192), 2048, "bf16", "norm swiglu", None, None),
        (1, (576, 192, 192), 576, "fp8", "norm bias", (128, 128), None),
        (3, (200, 200), 592, "fp8", "norm bias geglu residual", (128, 128), None),
        (4, (320, 40), 592, "fp8", "bias gelu residual", (10**6, 10**6), None),
        (7, (8256, 2112, 1000), 592, "bf16", "norm bias", None, None),
        (19, (576, 192, 200), 1168, "fp8", "bias", (1, 10**6), "split 2 fold 1 groups 2"),
    ],
    ids=["qkv", "gate_up", "split blocks", "ragged gates", "one scale", "many tiles", "row scales"],
)
@pytest.mark.hopper
def test_parts_give_the_bits_of_their_concatenation(
    device, tokens, heights, columns, precision, fused, block, tiling
):
    parts = Parts(heights, columns, precision, device, fused.split(), block)
    arguments = parts.whole.arguments(tokens) | {"weight": parts.concatenated()}
    with steered({"tiling": tiling}), recording() as launches:
        y, whole = parts(**arguments), gp.ops.linear(**arguments)
    parts.whole.assert_right(y, **arguments)
    if y.is_cuda:  # A CPU's order of summation depends on the matrix's size.
        assert [launch.program.name for launch in launches] == ["joined_linear", "linear"]
        assert torch.equal(y, whole), (y != whole).nonzero()


@pytest.mark.parametrize(
    ("tokens", "heights", "precision", "fused"),
    [
        ((2, 35), (192, 64, 64), "fp8", "bias residual"),
        ((70,), (192, 192), "bf16", "bias swiglu residual"),
        ((2,), (72, 72), "bf16", "bias relu residual"),
    ],
    ids=["many rows", "many gated rows", "ragged parts"],
)
def test_what_takes_several_launches_is_right(device, tokens, heights, precision, fused):
    parts = Parts(heights, 256, precision, device, fused.split())
    arguments = parts.whole.arguments(*tokens)
    parts.assert_near(parts(**arguments), exact(arguments["x"]), **arguments)


def test_each_of_mixed_formats_meets_its_own_operand(device):
    layers = [Layer(64, 256, precision, device) for precision in ("fp8", "bf16")]
    x = bf16(2, 256, device=device)
    y = joined_linear(x, [layer.weight for layer in layers])
    for layer, part in zip(layers, y.split(64, dim=1), strict=True):
        layer.assert_right(part, x, layer.weight, None)


@pytest.mark.parametrize(
    ("tokens", "heights", "columns", "precision", "mean", "has_bias"),
    [
        (1, (2304,), 768, "bf16", 300, True),
        (5, (128, 64, 72), 1600, "fp8", 1, True),
        (19, (4800,), 1600, "bf16", 300, False),
        (4, (1024,), 8192, "bf16", 1, True),
        (70, (192,), 256, "bf16", 300, True),
    ],
    ids=["one token", "parts", "cluster", "panels", "many rows"],
)
def test_a_layer_norm_comes_first(device, tokens, heights, columns, precision, mean, has_bias):
    parts = Parts(heights, columns, precision, device, ("norm", "bias"))
    arguments = parts.whole.arguments(tokens)
    x = arguments["x"] = 4 * arguments["x"] + mean * bf16(tokens, 1, device=device).sign()
    bias = gp.Weight(bf16(columns, device=device)) if has_bias else None
    y = parts(**arguments, norm_bias=bias, centered=True)
    parts.assert_near(y, layer_norm(x, arguments["norm"], bias, arguments["eps"]), **arguments)


@pytest.mark.hopper
def test_an_offset_joins_the_gain_in_float32(device):
    """In one launch. Other cards norm in a launch of its own, and so round once more."""
    parts = Parts((128, 128), 592, "bf16", device, ("norm", "geglu"))
    gain = gp.Weight(bf16(592, device=device, scale=0.01))  # 1 + gain would lose most of it.
    arguments = parts.whole.arguments(2) | {"norm": gain}
    y = parts(**arguments, norm_offset=1.0)
    parts.whole.assert_right(y, **arguments | {"norm": exact(gain) + 1})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("make", [FP8, BF16], ids=["fp8", "bf16"])
def test_a_models_parts_are_one_launch_with_the_tiling_of_one_matrix(model, make):
    qkv, inner, columns = MODELS[model]
    for heights, activation in ((qkv, None), ((inner, inner), "swiglu")):
        weights, whole = (
            [make(meta(n, columns)) for n in heights],
            make(meta(sum(heights), columns)),
        )
        for tokens in (1, 2, 3, 8, 16, 32):
            x, norm, calls = meta(tokens, columns), gp.Weight(meta(columns)), []
            with intercepting(calls.append):
                joined_linear(x, weights, norm=norm, activation=activation)
                gp.ops.linear(x, whole, norm=norm, activation=activation)
            joined, single = calls
            assert joined.program.name == "joined_linear"
            assert (joined.geometry, joined.arguments[-1]) == (
                single.geometry,
                single.arguments[-1],
            )


def test_a_launch_counts_the_bytes_of_every_part():
    weights = [FP8(meta(rows, 256)) for rows in (256, 128, 128)]
    bias, gain, shift = (gp.Weight(meta(size)) for size in (128, 256, 256))
    options = {"biases": [None, bias, None], "norm": gain, "norm_bias": shift, "centered": True}
    (launch,) = planned(1, weights, **options)
    assert launch.weight_bytes == sum(weight.nbytes for weight in (*weights, bias, gain, shift))


def scaled(rows, down, across):
    values = meta(rows, 256, dtype=torch.float8_e4m3fn)
    return gp.Weight(values, meta(down, across, dtype=torch.float32))


@pytest.mark.parametrize(
    ("tokens", "weights", "names"),
    [
        (1, [FP8(meta(64, 256))], "linear"),
        (1, [scaled(256, 1, 1), scaled(64, 1, 1)], "joined_linear"),
        (1, [scaled(256, 2, 2), scaled(64, 1, 2)], "joined_linear"),
        (1, [scaled(256, 2, 2), scaled(256, 1, 2)], "linear linear"),
        (1, [scaled(256, 256, 1), scaled(64, 1, 1)], "linear linear"),
        (1, [scaled(256, 2, 2), scaled(256, 2, 1)], "linear linear"),
        (1, [FP8(meta(64, 256)), BF16(meta(64, 256))], "linear linear"),
        (1, [BF16(meta(72, 256))] * 2, "linear linear"),
        (1, [BF16(meta(64, 256))] * 4, "linear linear linear linear"),
        (1, [BF16(meta(0, 256)), BF16(meta(64, 256))], "linear"),
        (0, [BF16(meta(64, 256))] * 2, ""),
        (70, [FP8(meta(64, 256))] * 3, "quantize gemm gemm gemm"),
        (70, [BF16(meta(64, 256)), FP8(meta(64, 256))], "gemm quantize gemm"),
    ],
)
def test_only_parts_that_one_kernel_can_read_are_joined(tokens, weights, names):
    assert [launch.program.name for launch in planned(tokens, weights)] == names.split()


@pytest.mark.parametrize(
    ("tokens", "options", "names"),
    [
        (16, {"centered": True}, "joined_linear"),
        (32, {"centered": True}, "layernorm joined_linear"),
        (70, {"centered": True}, "layernorm gemm gemm"),
        (32, {"norm_offset": 1.0}, "joined_linear"),
        (70, {"norm_offset": 1.0}, "rmsnorm gemm gemm"),
    ],
)
def test_the_norm_of_many_rows_has_a_kernel_of_its_own(tokens, options, names):
    launches = planned(tokens, [BF16(meta(64, 1600))] * 2, norm=meta(1600), **options)
    assert [launch.program.name for launch in launches] == names.split()


def test_a_raw_tensor_among_the_weights_is_not_read_early():
    def early(*weights, **options):
        calls, gain = [], gp.Weight(meta(256))
        with intercepting(calls.append):
            joined_linear(meta(1, 256), weights, norm=gain, centered=True, **options)
        return [count > 0 for count in memoryview(calls[0].arguments[-1]).cast("i")[:2]]

    weight = BF16(meta(64, 256))
    assert early(weight, weight) == [True, True]
    assert early(weight, meta(64, 256)) == [False, True]
    assert early(weight, weight, norm_bias=meta(256)) == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": []}, "expected a list of one or more"),
        ({"weights": [meta(8, 32), meta(8, 16)]}, "x has 32 columns but weight expects 16"),
        ({"biases": [None]}, "biases must be a list of 2"),
        ({"biases": [None, meta(8)]}, r"biases\[1\] has shape \[8\]; expected \[24\]"),
        ({"activation": "swiglu"}, r"one height, not of \[8, 24\] rows"),
        ({"residual": meta(1, 8)}, r"residual has shape \[1, 8\]; expected \[1, 32\]"),
        ({"norm_offset": 1.0}, "but norm is None"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        joined_linear(meta(1, 32), **{"weights": [meta(8, 32), meta(24, 32)]} | options)


@pytest.mark.gpu
@pytest.mark.hopper
def test_programmatic_edges_and_a_slow_producer_change_nothing():
    parts = Parts((576, 192, 192), 576, "fp8", "cuda", ("norm", "bias"))
    shift = gp.Weight(bf16(576, device="cuda"))

    def step(x):
        x = parts(x, **parts.whole.options)[:, :576]
        return parts(x, **parts.whole.options, norm_bias=shift, centered=True)

    assert_edges_keep_the_bits(step, x := bf16(1, 576, device="cuda"))
    assert_safe_behind_a_slow_producer("joined_linear joined_linear", step, x)
