"""The kernels that take one token at a time: for 4-bit experts, and with a shared expert."""

import math

import pytest
import torch
from support.moe import Experts, assert_close, normalised, routed_block
from support.ops import RATIOS, Guarded, assert_edges_keep_the_bits, bf16, exact, meta

import graphpdl as gp
from graphpdl.ops.moe.routing import Rule, choose
from graphpdl.runtime.launches import recording

GEMVS = ["moe_gemv_gate_up", "moe_gemv_down"]


def shared_expert(kind, hidden, width, activation="swiglu"):
    shared = Experts("cuda", kind, (), hidden, width, activation)
    return shared, dict(zip(["shared_gate_up", "shared_down"], shared.weights, strict=True))


def kernels_for(tokens, format, shared=0, experts=32, top_k=4, hidden=2880, width=2880):
    def matrices(*shape, width):
        shapes = (*shape, 2 * width, hidden), (*shape, hidden, width)
        return [gp.Weight.quantize(meta(*each), format) for each in shapes]

    names = ["shared_gate_up", "shared_down"]
    extra = dict(zip(names, matrices(width=shared), strict=True)) if shared else {}
    x, router = meta(tokens, hidden), gp.Weight(meta(experts, hidden))
    with recording() as record:
        gp.ops.moe(x, router, *matrices(experts, width=width), top_k, **extra)
    return [launch.program.name for launch in record]


def test_one_token_takes_three_launches_in_4_bits_or_with_a_shared_expert():
    assert kernels_for(1, "mxfp4")[1:] == GEMVS
    assert kernels_for(1, "fp8", 256, 256, 8, 7168, 2048)[1:] == GEMVS
    assert kernels_for(1, "fp8")[1:] == ["moe_gate_up", "moe_down"]
    assert "moe_sort" in kernels_for(16, "mxfp4")


def test_activations_that_shared_memory_cannot_hold_take_the_other_kernels():
    assert "moe_sort" in kernels_for(1, "int4", top_k=16, width=14336)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "kind", "hidden", "width", "shared_kind", "shared_width", "activation"),
    [
        (1, "mxfp4", 2880, 1440, None, 0, "swiglu"),
        (2, "mxfp4", 32, 32, "mxfp4", 32, "relu"),
        (1, "128", 1152, 640, "128", 1280, "geglu"),
        (2, "64, symmetric", 1216, 192, "blocks", 208, "swiglu"),
        (1, "32, float32", 6176, 96, "bf16", 48, "swiglu"),
        (1, "blocks", 7168, 256, "blocks", 128, "swiglu"),
        (2, "rows", 592, 3088, "tensor", 16, "gelu"),
        (1, "bf16", 1568, 208, "mxfp4", 96, "swiglu"),
    ],
)
def test_every_format_gives_the_weighted_sum(
    tokens, kind, hidden, width, shared_kind, shared_width, activation
):
    sizes = {"experts": [8], "hidden": hidden, "width": width, "activation": activation}
    experts, router, gain = routed_block("cuda", kind, **sizes)
    x, residual = bf16(tokens, hidden, device="cuda"), bf16(tokens, hidden, device="cuda") / 64
    rows = normalised(x, gain, 1e-6)
    logits, ids = (exact(rows) @ exact(router).T).topk(2)
    expected, extra = experts.mix(rows, ids, logits.softmax(-1)) + exact(residual), {}
    if shared_kind:
        shared, extra = shared_expert(shared_kind, hidden, shared_width, activation)
        expected += torch.stack([shared.one(row) for row in rows])
    guarded = Guarded(x.shape, "cuda", gap=8)
    with recording() as record:
        arguments = x, router, *experts.weights, 2, True, gain, residual, guarded.out
        gp.ops.moe(*arguments, activation=activation, **extra)
    assert [launch.program.name for launch in record][1:] == GEMVS
    assert_close(guarded.out, expected)
    assert guarded.intact()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_given_ids_may_repeat_or_name_no_expert(dtype):
    experts, x = Experts("cuda", "mxfp4", width=224), bf16(1, 576, device="cuda")
    options, wild = experts.as_gpt_oss(), 2**32 + 1 if dtype == torch.int64 else 2**31 - 1
    for choices in ([5, -1, 5, 11], [wild, 12, -7, 0], [-1, wild, 12, -1]):
        ids = torch.tensor([choices])
        weights = torch.rand(1, 4).where((ids >= 0) & (ids < 12), math.nan)
        given = {"ids": ids.to("cuda", dtype), "weights": weights.cuda()}
        with gp.pdl(True):
            y = gp.ops.moe(x, None, *experts.weights, residual=x, **given, **options)
        assert_close(y, experts.mix(x, ids, weights) + exact(x))


@pytest.mark.gpu
def test_deepseeks_routing_on_one_of_eight_ranks():
    """test_moe.py holds `choose` to transformers' router."""
    experts = Experts("cuda", "blocks", [32], 256, 128)
    shared, extra = shared_expert("blocks", 256, 128)
    router, bias = bf16(256, 256, device="cuda", scale=1 / 16), torch.randn(256) / 8
    rule = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "bias": bias.cuda(), "scale": 2.5}
    for first in range(0, 256, 32):
        x = bf16(1, 256, device="cuda")
        y = gp.ops.moe(x, router, *experts.weights, first_expert=first, **rule, **extra)
        logits = (exact(x) @ exact(router).T).float()
        chosen = choose(logits, Rule(8, True, True, 8, 4, 2.5), bias)
        routed = experts.mix(x, chosen.ids - first, chosen.weights)
        assert_close(y, routed + shared.one(exact(x[0])))


@pytest.fixture
def block():
    """As on one of three ranks, so that a token finds from none to all of its experts here."""
    experts = Experts("cuda", "mxfp4", [4], width=224)
    router, gain = gp.Weight(bf16(12, 576, device="cuda")), gp.Weight(bf16(576, device="cuda"))
    fixed = {"first_expert": 4, **experts.as_gpt_oss(), **shared_expert("blocks", 576, 208)[1]}

    def call(x, **options):
        return gp.ops.moe(x, router, *experts.weights, 3, True, gain, x, **fixed, **options)

    return call


@pytest.mark.gpu
def test_replays_follow_new_routing_and_scheduling_changes_no_bit(block):
    def blocks(x, **options):
        return block(block(block(x, **options), **options), **options)

    x = bf16(1, 576, device="cuda")
    assert_edges_keep_the_bits(lambda x: blocks(x, overlap_ratio=0), x)
    step = gp.wrap(blocks)
    for replay in range(30):
        x, ratio = bf16(1, 576, device="cuda"), RATIOS[replay % len(RATIOS)]
        expected = blocks(x)
        with gp.pdl(True):
            assert torch.equal(step(x), expected), replay
            assert torch.equal(blocks(x, overlap_ratio=ratio, prefetch_ratio=ratio), expected)
    expected = block(x)
    assert torch.equal(block(x, out=x), expected)


@pytest.mark.gpu
@pytest.mark.programmatic
def test_they_are_safe_behind_a_slow_producer_which_spoils_the_guess(block):
    report = gp.check(gp.wrap(lambda x: block(block(x))), bf16(1, 576, device="cuda"))
    assert report.ok, str(report)
    assert {*GEMVS} <= {*report.passed}
