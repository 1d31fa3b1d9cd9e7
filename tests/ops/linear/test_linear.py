import itertools

import pytest
import torch
from support.cards import CARD
from support.linear import EVERYTHING, Layer
from support.ops import (
    LAYOUTS,
    RATIOS,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    bf16,
)

import graphpdl as gp
from graphpdl.errors import ArgumentError

PRECISIONS = pytest.mark.parametrize("precision", ["fp8", "bf16"])
LLAMA_1B = {
    "qkv": (3072, 2048, ["norm"]),
    "o": (2048, 2048, ["residual"]),
    "gate_up": (16384, 2048, ["norm", "swiglu"]),
    "down": (2048, 8192, ["residual"]),
}


@pytest.fixture(params=["fp8", "bf16"])
def layer(request, device):
    """Square, so that its input can be its output."""
    return Layer(1152, 576, request.param, device, EVERYTHING)


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 8, 16, 32, 33, 64, 70, 300])
def test_any_number_of_tokens_is_right(layer, tokens):
    layer.assert_right_at(tokens)


@pytest.mark.parametrize("tokens", [(), (1, 3), (2, 0)], ids=str)
def test_x_may_have_any_leading_dimensions(layer, tokens):
    layer.assert_right_at(*tokens)


@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize(
    ("rows", "columns"), [(192, 576), (576, 192), (1000, 1008), (1, 576), (1000, 16)]
)
def test_sizes_need_not_fill_a_tile(device, precision, tokens, rows, columns):
    Layer(rows, columns, precision, device).assert_right_at(tokens)


@PRECISIONS
@pytest.mark.parametrize("rows", [2, 1000])
def test_swiglu_halves_need_not_fill_a_tile(device, precision, rows):
    Layer(rows, 192, precision, device, EVERYTHING).assert_right_at(3)


@PRECISIONS
@pytest.mark.parametrize("fused", EVERYTHING)
def test_each_fusion_is_right_alone(device, precision, fused):
    Layer(576, 192, precision, device, [fused]).assert_right_at(3)


@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 64])
def test_rows_may_be_long(device, precision, tokens):
    Layer(192, 14336, precision, device, ["norm", "residual"]).assert_right_at(tokens)


@pytest.mark.gpu
@PRECISIONS
@pytest.mark.parametrize("name", LLAMA_1B)
def test_the_layers_of_a_real_model_are_right(precision, name):
    rows, columns, fused = LLAMA_1B[name]
    layer = Layer(rows, columns, precision, torch.device("cuda", 0), fused)
    for tokens in (1, 4, 16, 32):
        layer.assert_right_at(tokens)


@pytest.mark.parametrize("fused", [(), ["swiglu"]], ids=["plain", "swiglu"])
@pytest.mark.parametrize(
    "block", [(128, 128), (64, 128), (8, 128), (1, 128), (1, 576), (1000, 576)], ids=str
)
def test_scales_may_be_per_block_finer_per_row_or_per_tensor(device, block, fused):
    Layer(1000, 576, "fp8", device, fused, block).assert_right_at(3)


@pytest.mark.parametrize("make", [gp.Weight.quantize, gp.Weight], ids=["fp8", "bf16"])
def test_zero_rows_and_zero_blocks_give_zeros(device, make):
    x, matrix = bf16(3, 576, device=device), bf16(192, 576, device=device)
    x[0], x[1, 128:256], matrix[:128], matrix[:, :128] = 0, 0, 0, 0
    y = gp.ops.linear(x, make(matrix), norm=bf16(576, device=device))
    assert y.isfinite().all()
    assert not y[0].any()
    assert not y[:, :128].any()
    assert y[1:, 128:].all()


def checked(layer, arguments, **scheduling):
    """A result that the oracle accepts, for others to match bit for bit."""
    y = gp.ops.linear(**arguments, **scheduling)
    layer.assert_right(y, **arguments)
    return y


def test_nan_in_one_row_stays_out_of_the_others(layer):
    arguments = layer.arguments(3)
    expected = checked(layer, arguments)
    arguments["x"][1] = torch.nan
    y = gp.ops.linear(**arguments)
    assert torch.equal(y[::2], expected[::2])
    assert y[1].isnan().all()


def test_nothing_past_the_rows_and_columns_of_x_is_used(layer):
    arguments = layer.arguments(3)
    x = arguments["x"].new_full((8, 1024), torch.nan)[:3, :576].copy_(arguments["x"])
    assert torch.equal(gp.ops.linear(**{**arguments, "x": x}), checked(layer, arguments))


def with_raw_tensors(arguments):
    """Every Weight that has no scales, as its tensor."""
    return {
        name: value.data if isinstance(value, gp.Weight) and value.scales is None else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_raw_tensors_in_any_layout_give_the_same_bits(layer, layout):
    arguments, lay_out = layer.arguments(3), LAYOUTS[layout]
    expected = checked(layer, arguments)
    moved = {
        name: lay_out(value) if isinstance(value, torch.Tensor) else value
        for name, value in with_raw_tensors(arguments).items()
    }
    assert torch.equal(gp.ops.linear(**moved, out=lay_out(torch.zeros_like(expected))), expected)


def test_a_raw_fp8_tensor_has_a_scale_of_one(device):
    layer = Layer(192, 576, "fp8", device)
    layer.weight = layer.weight.data
    layer.matrix = layer.weight.float().double()
    layer.assert_right_at(3)


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("alias", ["x", "residual", "both", "shifted residual"])
def test_out_may_alias_an_input(layer, alias, tokens):
    arguments = layer.arguments(tokens)
    memory = bf16(tokens + 1, 576, device=layer.device)
    names = {"x": ["x"], "both": ["x", "residual"]}.get(alias, ["residual"])
    memory[:-1] = arguments[names[0]]
    for name in names:
        arguments[name] = memory[:-1]
    expected = checked(layer, arguments)
    out = memory[1:] if alias == "shifted residual" else memory[:-1]
    assert torch.equal(gp.ops.linear(**arguments, out=out), expected)


@PRECISIONS
@pytest.mark.parametrize("name", ["o", "gate_up"])
def test_every_ratio_gives_the_same_bits(device, precision, name):
    rows, columns, fused = LLAMA_1B[name]
    if device.type == "cpu":
        rows = 128  # The reference only has to accept the ratios.
    layer = Layer(rows, columns, precision, device, fused)
    arguments = layer.arguments(4)
    expected = checked(layer, arguments, pdl=False)
    with gp.pdl(True):
        for overlap, prefetch in itertools.product(RATIOS, RATIOS):
            y = gp.ops.linear(**arguments, overlap_ratio=overlap, prefetch_ratio=prefetch)
            assert torch.equal(y, expected), (overlap, prefetch)


@pytest.mark.gpu
@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize("ratio", [None, 0])
def test_programmatic_edges_change_no_bit(precision, tokens, ratio):
    up, down = (
        Layer(rows, columns, precision, "cuda", fused)
        for rows, columns, fused in (LLAMA_1B["gate_up"], LLAMA_1B["down"])
    )

    def chain(x):
        for _ in range(4):
            h = gp.ops.linear(x, up.weight, **up.options, overlap_ratio=ratio)
            x = gp.ops.linear(h, down.weight, residual=x, overlap_ratio=ratio)
        return x

    assert_edges_keep_the_bits(chain, bf16(tokens, 2048, device="cuda"))


@pytest.mark.gpu
@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("case", ["weights", "raw tensors", "in place"])
def test_a_slow_producer_changes_nothing(precision, tokens, case):
    arguments = Layer(1152, 576, precision, "cuda", EVERYTHING).arguments(tokens)
    inputs = arguments.pop("x"), arguments.pop("residual")
    if case == "raw tensors":
        arguments = with_raw_tensors(arguments)

    def step(x, residual):
        residual = residual + 1
        out = residual if case == "in place" else None
        return gp.ops.linear(x, residual=residual, out=out, prefetch_ratio=1, **arguments)

    own = "linear" if tokens == 1 else "quantize gemm"
    assert_safe_behind_a_slow_producer(own if CARD.is_hopper else "portable_linear", step, *inputs)


@pytest.mark.gpu
@pytest.mark.programmatic
def test_edges_into_torchs_kernels_stay_plain():
    layer = Layer(1152, 576, "fp8", "cuda", EVERYTHING)

    def step(x):
        for _ in range(2):
            x = gp.ops.linear(x, layer.weight, residual=x, **layer.options) * 0.5
        return x

    x, wrapped = bf16(3, 576, device="cuda"), gp.wrap(step)
    with gp.pdl(True):
        assert all(torch.equal(wrapped(x), step(x)) for _ in range(3))
        assert [edge.kind for edge in wrapped.graph(x).edges] == ["plain", "programmatic", "plain"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": bf16(2, 1000), "weight": bf16(4, 1000)}, "1000 columns.* multiple of 16; pad"),
        ({"x": bf16(2, 0), "weight": bf16(4, 0)}, "positive multiple of 16"),
        ({"x": bf16(2, 32)}, "x has 32 columns but weight expects 16"),
        ({"x": torch.ones(2, 16).half()}, "x is float16; convert it to bfloat16"),
        ({"weight": None}, "weight is a NoneType"),
        ({"weight": torch.ones(4, 16)}, "weight is float32"),
        ({"weight": bf16(2, 4, 16)}, r"weight has shape \[2, 4, 16\]"),
        ({"weight": bf16(4, 16, device="meta")}, "weight is on meta but x is on cpu"),
        ({"bias": bf16(2), "activation": "swiglu"}, r"bias has shape \[2\]; expected \[4\]"),
        ({"norm": bf16(4)}, r"norm has shape \[4\]; expected \[16\]"),
        ({"residual": bf16(4)}, r"residual has shape \[4\]; expected \[2, 4\]"),
        ({"activation": "GELU"}, "activation is 'GELU'; expected 'swiglu', 'geglu', .* or None"),
        ({"activation": ["relu"]}, r"activation is \['relu'\]"),
        ({"activation": "geglu", "weight": bf16(3, 16)}, "geglu takes gate rows"),
        ({"activation": "swiglu", "weight": bf16(3, 16)}, "weight has 3 rows"),
        ({"eps": -1e-6}, "eps is -1e-06"),
        ({"out": torch.ones(2, 4)}, "out is float32"),
        ({"prefetch_ratio": 2}, "prefetch_ratio is 2; expected 0 to 1, or -1"),
    ],
)
def test_a_bad_argument_is_named_and_out_is_left_alone(change, message):
    out = bf16(2, 4)
    before = out.clone()
    with pytest.raises(ArgumentError, match=f"^linear: .*{message}"):
        gp.ops.linear(**{"x": bf16(2, 16), "weight": bf16(4, 16), "out": out, **change})
    assert torch.equal(out, before)
