import pytest
from support.linear import EVERYTHING, Layer
from support.ops import ROUNDING, assert_edges_keep_the_bits, bf16, meta

import graphpdl as gp
from graphpdl.ops.dispatch import steered
from graphpdl.ops.linear import reference
from graphpdl.runtime import launches
from graphpdl.runtime.inspect import sass

MAKERS = pytest.mark.parametrize("make", [gp.Weight.quantize, gp.Weight], ids=["fp8", "bf16"])
TOKENS = pytest.mark.parametrize("tokens", [(33,), (2, 150)], ids=str)


def layer(x, weight, bias, norm, **scheduling):
    """Everything fused, with `x` as its own residual."""
    return gp.ops.linear(x, weight, bias, norm, 0.01, "swiglu", x, **scheduling)


def weights(make, device):
    matrix = bf16(1152, 576, device=device, scale=1 / 24)
    return make(matrix), *(gp.Weight(bf16(size, device=device)) for size in (1152, 576))


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
@TOKENS
def test_values_are_right(device, precision, tokens):
    oracle = Layer(1152, 576, precision, device, EVERYTHING)
    arguments = oracle.arguments(*tokens)
    oracle.assert_right(gp.ops.linear(**arguments), **arguments)


@pytest.mark.gpu
@MAKERS
@TOKENS
def test_the_kernels_round_where_the_reference_does(make, tokens):
    x, terms = bf16(*tokens, 576, device="cuda"), weights(make, "cuda")
    expected = reference(x, *terms, 0.01, "swiglu", x).float()
    assert (layer(x, *terms) - expected).norm() <= ROUNDING / 2 * expected.norm()


@pytest.mark.slow
@MAKERS
@pytest.mark.parametrize("pdl", [False, True])
def test_both_launches_wait_and_may_opt_out(make, pdl):
    with launches.recording() as record:
        layer(bf16(64, 576, device="meta"), *weights(make, "meta"), pdl=pdl)
    assert [(launch.program.name, launch.pdl) for launch in record] == [
        ("quantize", pdl),
        ("gemm", pdl),
    ]
    for launch in record:
        report = sass.inspect(launch.program.binary())
        assert report.waits
        assert not report.early_accesses


@pytest.mark.gpu
@MAKERS
@pytest.mark.parametrize("tokens", [64, 200])
def test_programmatic_edges_change_no_bit(make, tokens):
    terms = weights(make, "cuda")

    def chain(x):
        for _ in range(4):
            x = layer(x, *terms)
        return x

    assert_edges_keep_the_bits(chain, bf16(tokens, 576, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp8", "bf16"])
@pytest.mark.parametrize("fused", [["residual"], ["norm", "swiglu"]], ids=str)
@pytest.mark.parametrize(
    ("tokens", "tiles"),
    [
        (40, "64x48 split 3"),
        (100, "64x48 paired"),
        (150, "128x144 split 2"),
        (250, "128x224 paired"),
    ],
)
@pytest.mark.hopper
def test_tuned_tiles_are_right(precision, fused, tokens, tiles):
    oracle = Layer(1008, 1424, precision, "cuda", fused)
    arguments = oracle.arguments(tokens)
    with steered({"tiles": tiles}) as offered:
        y = gp.ops.linear(**arguments)
    assert tiles in offered["tiles"]
    oracle.assert_right(y, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [20, 200])
def test_a_large_weight_is_right_however_it_is_prefetched(tokens):
    """A CTA has several tiles, and the prefetch into L2 runs ahead across their ends."""
    oracle = Layer(28672, 4096, "fp8", "cuda", ["norm", "swiglu"])
    arguments = oracle.arguments(tokens)
    with gp.pdl(True):
        y, *others = (gp.ops.linear(**arguments, prefetch_ratio=r) for r in (None, -1, 0.3, 1))
    oracle.assert_right(y, **arguments)
    assert all(other.equal(y) for other in others)


def kernels_for(counts, weight, gated):
    norm = gp.Weight(meta(weight.shape[1]))
    with launches.recording() as record:
        for count in counts:
            fused = {"norm": norm, "activation": "swiglu"}
            options = fused if gated else {"residual": meta(count, weight.shape[0])}
            gp.ops.linear(meta(count, weight.shape[1]), weight, **options)
    return {launch.program for launch in record}


@MAKERS
@pytest.mark.parametrize(
    ("rows", "columns", "gated"), [(28672, 4096, True), (4096, 14336, False), (576, 1536, False)]
)
def test_the_powers_of_two_compile_the_kernels_of_every_number_of_rows(make, rows, columns, gated):
    weight = make(meta(rows, columns))
    warm = kernels_for([2**i for i in range(14)], weight, gated)
    assert kernels_for([*range(1, 300), *range(300, 20_000, 97)], weight, gated) <= warm


def test_a_tuning_of_the_single_kernel_keeps_it():
    x, weight = meta(32, 4096), gp.Weight.quantize(meta(4096, 4096))

    def names(settings):
        with steered(settings), launches.recording() as record:
            gp.ops.linear(x, weight)
        return [launch.program.name for launch in record]

    assert names({}) == names({"prefetch_ratio": 1}) == ["quantize", "gemm"]
    assert names({"kernels": 1}) == names({"trigger": "3 unissued"}) == ["linear"]
    assert names({"kernels": 2, "trigger": "3 unissued"}) == ["quantize", "gemm"]
