"""`linear` on the portable kernel, which Hopper too runs for 4-bit and lossless weights."""

import itertools
from dataclasses import replace

import pytest
import torch
from support.cards import OTHERS
from support.linear import EVERYTHING, Layer
from support.ops import (
    RATIOS,
    ROUNDING,
    Guarded,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    assert_within,
    bf16,
    exact,
    meta,
)
from support.packed import KINDS, drawn

import graphpdl as gp
from graphpdl.formats import FORMATS
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.weight import packed_of, weight_of
from graphpdl.ops import dispatch
from graphpdl.ops.dispatch import steered
from graphpdl.ops.epilogue import ACTIVATIONS
from graphpdl.runtime import launches
from graphpdl.runtime.device import H100, gpu_of
from graphpdl.runtime.jit.program import intercepting


def assert_is_product(found, x, meant, unpacks=False):
    """Unpacking rounds each weight to bf16, and those errors add up as a random walk."""
    expected = exact(x) @ meant.T
    spread = (exact(x).square() @ meant.square().T).sqrt()
    slack = spread * (3 * ROUNDING if unpacks else 1e-4)
    assert_within(found, expected, ROUNDING * expected.abs() + slack)


@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "columns"),
    [
        ("128", 1, 8, 128),
        ("128", 2, 2136, 2176),
        ("64, symmetric", 3, 1536, 576),
        ("32, float32", 7, 200, 2080),
        ("act-order", 13, 72, 384),
        ("mxfp4", 4, 136, 2880),
        ("mxfp4", 37, 264, 96),
        ("64, symmetric", 2, 13, 192),
        ("lossless", 1, 1, 32),
        ("lossless", 1, 601, 4128),
        ("lossless", 11, 330, 576),
        ("lossless", 100, 75, 1024),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                ("128", 1, 4096, 14336),
                ("128", 16, 2304, 14336),
                ("128", 8, 8600, 4096),
                ("32, float32", 1, 40000, 1024),
                ("mxfp4", 64, 20000, 1024),
                ("mxfp4", 1, 16, 1 << 18),
                ("lossless", 1, 40000, 1024),
                ("lossless", 16, 1024, 14336),
            ]
        ),
    ],
)
def test_a_few_tokens_meet_the_exact_values(device, kind, tokens, rows, columns):
    weight, meant = drawn(kind, rows, columns, device=device)
    for _ in range(2):  # The second call repeats the launch that was kept.
        x = bf16(tokens, columns, device=device)
        assert_is_product(gp.ops.linear(x, weight), x, meant)
    guarded = Guarded((tokens, rows), device, gap=3)
    assert_is_product(gp.ops.linear(x, weight, out=guarded.out), x, meant)
    assert guarded.intact()


@pytest.mark.parametrize("kind", KINDS)
def test_many_tokens_meet_the_values_in_bf16(device, kind):
    weight, meant = drawn(kind, 75, 384, device=device)
    for _ in range(2):
        x = bf16(1100, 384, device=device)
        assert_is_product(gp.ops.linear(x, weight), x, meant, unpacks=kind != "lossless")


@pytest.mark.parametrize("tokens", [8, 128, 2048])
def test_every_finite_bf16_comes_through_a_lossless_weight(device, tokens):
    values = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    matrix = values.nan_to_num(0, 0, 0).view(-1, 128).repeat(1, 2)
    matrix[:, 128:] = torch.where(matrix[:, :1].abs() > 2.0**15, 1, matrix[:, 128:])
    padded = torch.cat([matrix, matrix.new_zeros(20000, 256)])  # Which has room for the exceptions.
    weight = gp.Weight.quantize(padded.to(device), "lossless")
    assert packed_of(weight).starts[-1] > 20000
    for rows in torch.eye(256).repeat(max(1, tokens // 256), 1).bfloat16().split(tokens):
        found = gp.ops.linear(rows.to(device), weight)[:, :512].cpu()
        assert found.equal(matrix.T[rows.argmax(1)])


@pytest.mark.parametrize("tokens", [32, 1056])
def test_every_mxfp4_code_and_scale_has_its_value(device, tokens):
    codes = (torch.arange(16) * 37 + 5).byte().expand(256, 16)
    weight = weight_of(Mxfp4(codes, torch.arange(256).byte()[:, None]).copied_to(device))
    found = gp.ops.linear(torch.eye(32, device=device).repeat(tokens // 32, 1).bfloat16(), weight)
    expected = weight.dequantize().T.bfloat16()
    assert found[:32, 2:253].equal(expected[:, 2:253])
    assert found[:, 255].isnan().all()


@pytest.mark.parametrize(
    ("kind", "tokens", "activation"),
    [
        ("128", 1, "swiglu"),
        ("mxfp4", 5, "gelu"),
        ("act-order", 20, "geglu"),
        ("lossless", 3, "swiglu"),
        ("lossless", 40, "relu"),
        ("act-order", 130, "swiglu"),
    ],
)
def test_the_norm_and_the_epilogue_are_fused(device, kind, tokens, activation):
    rows, columns = 4432, 2304
    weight, meant = drawn(kind, rows, columns, device=device)
    x, gain, bias = (bf16(*s, device=device) for s in ([tokens, columns], [columns], [rows]))
    y = bf16(tokens, rows // ACTIVATIONS[activation].halves, device=device)
    factors = (exact(x).square().mean(-1, keepdim=True) + 0.5).rsqrt()
    products = exact(x * gain) @ meant.T * factors + exact(bias)
    expected = ACTIVATIONS[activation](products) + exact(y)
    gp.ops.linear(x, weight, gp.Weight(bias), gp.Weight(gain), 0.5, activation, y, y)
    slack = 1e-3 if tokens <= 128 else 0.2
    assert_within(y, expected, ROUNDING * expected.abs() + slack)


def each_tiling(call):
    """Makes the call under a few of the tilings on offer, which differ as much as they can."""
    with steered({}) as offered:
        call()
    seen = set()
    for label in offered["warp_tiling"]:
        words = set(enumerate(label.split()))
        if len(words - seen) > 1:
            seen |= words
            with steered({"warp_tiling": label}):
                call()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "tokens"), [("128", 1), ("mxfp4", 16), ("32, float32", 50), ("lossless", 2)]
)
def test_tilings_agree(kind, tokens):
    weight, meant = drawn(kind, 9001, 2944, device="cuda")
    x = bf16(tokens, 2944, device="cuda")
    each_tiling(lambda: assert_is_product(gp.ops.linear(x, weight), x, meant))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "block", "tokens", "rows"),
    [
        ("bf16", None, 1, 8608),
        ("bf16", None, 1100, 402),
        ("fp8", (128, 128), 1, 8608),
        ("fp8", (128, 128), 19, 1002),
        ("fp8", (1, 128), 300, 400),
        ("fp8", (1, 4096), 4, 400),
    ],
)
def test_it_takes_hoppers_formats_too(monkeypatch, precision, block, tokens, rows):
    monkeypatch.setattr(dispatch, "gpu_of", lambda d: replace(gpu_of(d), prefers_portable=True))
    layer = Layer(rows, 2256, precision, "cuda", EVERYTHING, block)
    each_tiling(lambda: layer.assert_right_at(tokens))


@pytest.mark.parametrize(
    ("tokens", "portable", "names"),
    [
        (128, False, ["portable_linear"]),
        (129, False, ["unpack", "gemm"]),
        (1024, True, ["portable_linear"]),
        (1025, True, ["unpack", "portable_linear"]),
    ],
)
def test_many_tokens_unpack_the_weight_once(tokens, portable, names):
    gpu = replace(H100, prefers_portable=portable)
    with steered({}, gpu), launches.recording() as record:
        gp.ops.linear(meta(tokens, 4096), gp.Weight.quantize(meta(4096, 4096), "mxfp4"))
    assert [launch.program.name for launch in record] == names


def planned(format, tokens, rows, columns, card):
    calls, weight = [], gp.Weight.quantize(meta(rows, columns), format)
    with steered({}, OTHERS[card]), intercepting(calls.append):
        gp.ops.linear(meta(tokens, columns), weight, norm=meta(columns))
    return calls[-1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_few_rows_have_a_tiling_for_any_number_of_tokens(format):
    for rows, tokens in itertools.product((1, 17, 40), (1, 200, 1000, 5000)):
        assert planned(format, tokens, rows, 512, "8.6").program.name == "portable_linear"


@pytest.mark.parametrize("card", ["8.0", "8.9"])
def test_a_long_prompt_needs_no_workspace_for_split_k(card):
    call = planned("fp8", 8192, 28672, 4096, card)
    assert call.arguments[call.program.parameter_names.index("parts")] is None


def two_layers(**options):
    up, down = (
        drawn("128", 8192, 2048, device="cuda")[0],
        drawn("lossless", 2048, 4096, device="cuda")[0],
    )
    gain = gp.Weight(bf16(2048, device="cuda"))

    def step(x):
        inner = gp.ops.linear(x, up, norm=gain, activation="swiglu", **options)
        return gp.ops.linear(inner, down, residual=x, **options)

    return step


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 130])
def test_edges_keep_the_bits(tokens):
    assert_edges_keep_the_bits(two_layers(), bf16(tokens, 2048, device="cuda"))


@pytest.mark.gpu
def test_ratios_keep_the_bits():
    x, results = bf16(1, 2048, device="cuda"), []
    for ratio in RATIOS:
        torch.manual_seed(0)
        with gp.pdl(True):
            results.append(two_layers(overlap_ratio=ratio, prefetch_ratio=ratio)(x))
    assert all(each.equal(results[0]) for each in results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "names"),
    [
        (1, "portable_linear " * 2),
        (32, "portable_linear " * 2),
        pytest.param(130, "unpack quantize gemm unpack gemm", marks=pytest.mark.hopper),
    ],
)
def test_they_are_safe_behind_a_slow_producer(tokens, names):
    assert_safe_behind_a_slow_producer(names, two_layers(), bf16(tokens, 2048, device="cuda"))
