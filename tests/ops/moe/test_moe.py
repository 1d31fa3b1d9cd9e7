import math

import pytest
import torch
from support.moe import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Experts,
    assert_close,
    normalised,
    random_choices,
    routed_block,
)
from support.ops import LAYOUTS, RATIOS, Guarded, assert_edges_keep_the_bits, bf16, exact, meta
from support.products import ACTIVATIONS, FP8

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.runtime.launches import recording

FEW, DOZENS, MANY = 7, 100, 150
PATHS = pytest.mark.parametrize("tokens", [1, FEW, DOZENS, MANY])


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [(t, k) for t in (1, FEW, DOZENS, MANY) for k in ("blocks", "bf16")]
    + [(2, "rows"), (16, "tensor"), (33, "rows"), (50, "tensor")],
)
def test_a_block_is_the_weighted_sum_of_each_tokens_best_experts(device, tokens, kind):
    experts, router, gain = routed_block(device, kind)
    x, residual = bf16(tokens, HIDDEN, device=device), bf16(tokens, HIDDEN, device=device) / 8
    guarded = Guarded(x.shape, device, gap=8)
    gp.ops.moe(x, router, *experts.weights, TOP_K, True, gain, residual, guarded.out, eps=0.1)
    rows = normalised(x, gain, 0.1)
    logits, ids = (exact(rows) @ exact(router).T).topk(TOP_K)
    assert_close(guarded.out, experts.mix(rows, ids, logits.softmax(-1)) + exact(residual))
    assert guarded.intact()


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "swiglu"])
@pytest.mark.parametrize(
    ("tokens", "kind"), [(1, "blocks"), (FEW, "rows"), (FEW, "bf16"), (40, "blocks")]
)
def test_routed_and_shared_experts_take_any_activation(device, tokens, kind, activation):
    experts, router, _ = routed_block(device, kind, activation=activation)
    shared = Experts(device, "bf16", experts=(), width=64, activation=activation)
    x, extra = bf16(tokens, HIDDEN, device=device), {"activation": activation}
    logits, ids = (exact(x) @ exact(router).T).topk(TOP_K)
    expected = experts.mix(x, ids, logits.softmax(-1))
    assert_close(gp.ops.moe(x, router, *experts.weights, TOP_K, **extra), expected)
    extra["shared_gate_up"], extra["shared_down"] = shared.weights
    expected += torch.stack([shared.one(row) for row in exact(x)])
    assert_close(gp.ops.moe(x, router, *experts.weights, TOP_K, **extra), expected)


@pytest.mark.parametrize(
    ("activation", "words"),
    [
        (None, "expected a name"),
        ("tanh", "activation is 'tanh'"),
        ("relu", r"down has shape .*416"),
    ],
)
def test_an_activation_that_does_not_fit_is_refused(activation, words):
    experts, router, _ = routed_block("cpu")
    with pytest.raises(ArgumentError, match=f"moe: .*{words}"):
        gp.ops.moe(bf16(1, HIDDEN), router, *experts.weights, TOP_K, activation=activation)


@PATHS
@pytest.mark.parametrize("routed", [True, False])
def test_a_share_of_the_experts_adds_only_what_they_give(device, tokens, routed):
    experts, router, _ = routed_block(device)
    x = bf16(tokens, HIDDEN, device=device)
    logits, ids = (exact(x) @ exact(router).T).topk(TOP_K)
    weights = logits.softmax(-1)
    given = {} if routed else {"ids": ids.to(device), "weights": weights.float().to(device)}
    for first in range(0, EXPERTS, 3):  # With one token, some share has none of its three experts.
        own = slice(first, first + 3)
        share = [gp.Weight(w.data[own], w.scales[own]) for w in experts.weights]
        y = gp.ops.moe(x, router if routed else None, *share, TOP_K, first_expert=first, **given)
        held = (ids >= own.start) & (ids < own.stop)
        assert_close(y, experts.mix(x, ids.where(held, -1), weights))


def test_a_share_past_the_routers_last_expert_is_refused():
    experts, router, _ = routed_block("cpu")
    with pytest.raises(ArgumentError, match=r"\[12, 576\], but first_expert puts the last .* 12"):
        gp.ops.moe(bf16(1, HIDDEN), router, *experts.weights, TOP_K, first_expert=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "hidden", "width"),
    [
        (1, 16, 8, 2048, 768),
        (64, 128, 8, 256, 128),
        (2, 2, 2, 7168, 2304),
        (5, 1024, 32, 16, 16),
        (40, 16, 8, 2048, 768),
        (20, 2, 1, 7168, 256),
        (70, 1024, 32, 16, 16),
    ],
)
def test_wide_and_numerous_experts(tokens, count, top_k, hidden, width):
    experts, router, _ = routed_block("cuda", experts=[count], hidden=hidden, width=width)
    x = bf16(tokens, hidden, device="cuda")
    logits, ids = (exact(x) @ exact(router).T).topk(top_k)
    y = gp.ops.moe(x, router, *experts.weights, top_k)
    assert_close(y, experts.mix(x, ids, logits.softmax(-1)))


@pytest.mark.parametrize("kinds", [("blocks", "bf16"), ("bf16", "rows")])
@pytest.mark.parametrize("tokens", [1, DOZENS])
def test_the_two_products_may_differ_in_format(device, tokens, kinds):
    experts = Experts(device, kinds[0], down_kind=kinds[1])
    x, given = bf16(tokens, HIDDEN, device=device), random_choices(tokens, device)
    assert_close(gp.ops.moe(x, None, *experts.weights, **given), experts.mix(x, *given.values()))


def test_every_token_may_choose_the_same_experts(device):
    experts, x = Experts(device), bf16(DOZENS, HIDDEN, device=device)
    given = random_choices(DOZENS, device)
    given["ids"][:] = given["ids"][0].clone()
    assert_close(gp.ops.moe(x, None, *experts.weights, **given), experts.mix(x, *given.values()))


def test_a_shared_expert_serves_every_token(device):
    experts, router, gain = routed_block(device, "bf16")
    shared, x = Experts(device, "bf16", experts=(), width=64), bf16(FEW, HIDDEN, device=device)
    extra = dict(zip(["shared_gate_up", "shared_down"], shared.weights, strict=True))
    y = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, residual=x, **extra)
    without = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, residual=x)
    added = torch.stack([shared.one(row) for row in normalised(x, gain, 1e-6)])
    assert_close(y, exact(without) + added)


@PATHS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_given_ids_may_repeat_or_name_no_expert(device, tokens, dtype):
    experts, _, gain = routed_block(device)
    x, weights = bf16(tokens, HIDDEN, device=device), torch.rand(tokens, TOP_K)
    wild = 2**32 + 1 if dtype == torch.int64 else 2**31 - 1
    ids = torch.tensor([-1, -7, EXPERTS, wild, 0, 5, 5, 11])[torch.randint(8, weights.shape)]
    ids[0] = torch.tensor([5, -1, 5])
    weights[ids == -1] = math.nan
    given = {"ids": ids.to(device, dtype), "weights": weights.to(device)}
    y = gp.ops.moe(x, None, *experts.weights, norm=gain, **given)
    assert_close(y, experts.mix(normalised(x, gain, 1e-6), ids, weights))


@PATHS
def test_with_no_expert_chosen_the_residual_is_all(device, tokens):
    x, given = bf16(tokens, HIDDEN, device=device), random_choices(tokens, device)
    given["ids"].fill_(-1)
    y = gp.ops.moe(x * math.nan, None, *Experts(device).weights, residual=x, **given)
    assert torch.equal(y, x)


@PATHS
def test_zeros_give_zeros(device, tokens):
    experts, router, gain = routed_block(device)
    x = torch.zeros(tokens, HIDDEN, dtype=torch.bfloat16, device=device)
    assert torch.equal(gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain), x)


@pytest.mark.parametrize("tokens", [FEW, DOZENS, MANY])
def test_a_row_of_nan_stays_in_its_row(device, tokens):
    experts, router, gain = routed_block(device)
    x = bf16(tokens, HIDDEN, device=device)
    clean = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain)
    x[::2] = math.nan
    y = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain)
    assert y[::2].isnan().all()
    assert_close(y[1::2], exact(clean[1::2]))
    assert device.type == "cpu" or torch.equal(y[1::2], clean[1::2])


def routing_of(logits, device, tokens, **rule):
    """Each expert's weight, read off experts of which number e puts a 1 in column e."""
    count = len(logits)
    x = torch.zeros(tokens, 80)
    router, gate_up = torch.zeros(count, 80), torch.zeros(count, 32, 80)
    x[:, 0], router[:, 0], gate_up[:, 0, 0], gate_up[:, 16, 0] = 1, logits, 32, 1 / 32
    down = torch.zeros(count, 80, 16)
    down[range(count), range(count), 0] = 1
    y = gp.ops.moe(*(t.to(device, torch.bfloat16) for t in (x, router, gate_up, down)), **rule)
    assert (y == y[0]).all()
    return exact(y[0, :count])


@PATHS
@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_routing_is_qwens(device, tokens, renormalize):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes = {"hidden_size": 1, "num_experts": 72, "num_experts_per_tok": 6}
    oracle = qwen.Qwen3MoeTopKRouter(qwen.Qwen3MoeConfig(**sizes, norm_topk_prob=renormalize))
    logits = (torch.randperm(72) - 40) / 8
    oracle.weight.data = logits[:, None]
    _, weights, ids = oracle(torch.ones(1, 1))
    expected = torch.zeros(72).scatter(0, ids[0], weights[0])
    found = routing_of(logits, device, tokens, top_k=6, renormalize=renormalize)
    torch.testing.assert_close(found, exact(expected), rtol=2**-8, atol=0)


@PATHS
def test_sigmoid_routing_is_deepseeks(device, tokens):
    pytest.importorskip("transformers", "5.17")  # Older routers give only logits.
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"hidden_size": 1, "n_routed_experts": 72, "num_experts_per_tok": 6}
    oracle = deepseek.DeepseekV3TopkRouter(
        deepseek.DeepseekV3Config(**sizes, n_group=6, topk_group=2, routed_scaling_factor=2.5)
    )
    rule = {"top_k": 6, "scoring": "sigmoid", "groups": 6, "top_groups": 2, "scale": 2.5}
    for _ in range(5):
        logits, bias = bf16(72).float(), torch.randn(72) - 3
        oracle.weight.data, oracle.e_score_correction_bias = logits[:, None], bias
        _, weights, ids = oracle(torch.ones(1, 1))
        expected = torch.zeros(72).scatter(0, ids[0], weights[0])
        found = routing_of(logits, device, tokens, bias=gp.Weight(bias.to(device)), **rule)
        torch.testing.assert_close(found, exact(expected), rtol=2**-8, atol=0)


@pytest.mark.parametrize("groups", [2, 4, 8, 32])
def test_a_group_is_worth_its_two_best_even_if_they_tie(device, groups):
    """The group with the best expert loses, and of the two equal groups the first wins."""
    size, logits = 64 // groups, torch.full([64], -9.0)
    logits[0], logits[size], logits[2 * size - 1] = 3, 1, 1
    if groups > 2:
        logits[-2:] = 1
    rule = {"top_k": 2, "scoring": "sigmoid", "groups": groups, "top_groups": 1}
    found = routing_of(logits, device, 1, **rule)
    assert found.nonzero().flatten().tolist() == [size, 2 * size - 1]


@PATHS
@pytest.mark.parametrize(
    ("usual", "others", "scoring", "expected"),
    [
        (1.0, {}, "softmax", {0: 0.5, 1: 0.5}),
        (0.0, {33: 5.0, 40: 5.0, 65: 5.0}, "softmax", {33: 0.5, 40: 0.5}),
        (-1e38, {}, "softmax", {0: 0.5, 1: 0.5}),
        (-math.inf, {9: -1e4}, "softmax", {9: 1.0}),
        (math.nan, {}, "softmax", {0: 0.5, 1: 0.5}),
        (math.nan, {50: -9.0, 70: -9.0}, "softmax", {50: 0.5, 70: 0.5}),
        (0.0, {3: math.inf, 4: math.nan}, "softmax", {3: 1.0}),
        (-1e4, {}, "sigmoid", {}),
        (math.nan, {7: 0.0}, "sigmoid", {7: 1.0}),
    ],
)
def test_odd_scores_choose_distinct_experts(device, tokens, usual, others, scoring, expected):
    logits = torch.tensor([others.get(expert, usual) for expert in range(72)])
    found = routing_of(logits, device, tokens, top_k=2, scoring=scoring)
    assert found.tolist() == [expected.get(expert, 0) for expert in range(72)]


@pytest.mark.parametrize("tokens", [FEW, DOZENS, MANY])
def test_layout_and_scheduling_change_no_bit(device, tokens):
    experts, router, gain = routed_block(device, "bf16")
    x = bf16(tokens, HIDDEN, device=device)

    def block(x, **options):
        return gp.ops.moe(x, router, *experts.weights, TOP_K, True, gain, x, **options)

    expected = block(x)
    for name, lay_out in LAYOUTS.items():
        assert torch.equal(block(lay_out(x), out=lay_out(x)), expected), name
    with gp.pdl(True):
        for ratio in RATIOS:
            assert torch.equal(block(x, overlap_ratio=ratio, prefetch_ratio=ratio), expected), ratio
    raw = [weight.data for weight in (router, *experts.weights)]
    assert torch.equal(gp.ops.moe(x, *raw, TOP_K, True, gain.data, x), expected)
    assert torch.equal(block(x[None])[0], expected)
    assert block(x[:0]).shape == (0, HIDDEN)
    assert torch.equal(block(x, out=x), expected)


def test_torch_compile_traces_through_it(device):
    experts, router, gain = routed_block(device)
    gate_up, down = experts.weights

    def block(x):
        return gp.ops.moe(x, router, gate_up, down, TOP_K, norm=gain, residual=x)

    x = bf16(FEW, HIDDEN, device=device)
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


@pytest.mark.gpu
@PATHS
def test_replays_follow_new_routing_and_keep_the_bits(tokens):
    experts, router, gain = routed_block("cuda")

    def blocks(x):
        for _ in range(3):
            x = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, residual=x)
        return x

    assert_edges_keep_the_bits(blocks, bf16(tokens, HIDDEN, device="cuda"))
    step = gp.wrap(blocks)
    for replay in range(30):
        x = bf16(tokens, HIDDEN, device="cuda")
        expected = blocks(x)
        with gp.pdl(True):
            assert torch.equal(step(x), expected), replay


@pytest.mark.gpu
@PATHS
@pytest.mark.programmatic
def test_every_kernel_is_safe_behind_a_slow_producer(tokens):
    experts, router, gain = routed_block("cuda")

    def blocks(x, ids, weights):
        x = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, residual=x)
        return gp.ops.moe(x, None, *experts.weights, residual=x, ids=ids, weights=weights)

    x = bf16(tokens, HIDDEN, device="cuda")
    report = gp.check(gp.wrap(blocks), x, *random_choices(tokens, "cuda").values())
    assert report.ok, str(report)
    assert not report.unchecked, str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_the_last_expert_lies_past_two_gigabytes(tokens):
    last, count = Experts("cuda", experts=[1], hidden=1024, width=1024), 2100
    stacks = []
    for weight in last.weights:
        values = torch.zeros(count, *weight.shape[1:], dtype=FP8, device="cuda")
        scales = torch.zeros(count, *weight.scales.shape[1:], device="cuda")
        values[-1], scales[-1] = weight.data[0], weight.scales[0]
        stacks.append(gp.Weight(values, scales, copy=False))
    x, ids = bf16(tokens, 1024, device="cuda"), torch.tensor([count - 1, 0, -1]).repeat(tokens, 1)
    weights = torch.ones(ids.shape)
    y = gp.ops.moe(x, None, *stacks, ids=ids.cuda(), weights=weights.cuda())
    assert_close(y[:4], last.mix(x[:4], ids[:4, :1] * 0, weights[:4, :1]))


def call(tokens=2, **changes):
    stacks = {"gate_up": gp.Weight(meta(16, 64, 48)), "down": gp.Weight(meta(16, 48, 32))}
    return gp.ops.moe(**{"x": meta(tokens, 48), "router": meta(16, 48), **stacks, **changes})


def test_one_token_takes_three_kernels_and_reads_only_its_experts():
    with recording() as record:
        call(1, top_k=2)
    found = [(launch.program.name, launch.weight_bytes) for launch in record]
    assert found == [("moe_router", 0), ("moe_gate_up", 4 * 64 * 48), ("moe_down", 4 * 48 * 32)]


def kernels_for(tokens, experts=128, top_k=8, hidden=2048, width=768):
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    stacks = [
        gp.Weight(meta(*shape, dtype=FP8), meta(1, 1, 1, dtype=torch.float32)) for shape in shapes
    ]
    x, router, gain = (
        meta(tokens, hidden),
        gp.Weight(meta(experts, hidden)),
        gp.Weight(meta(hidden)),
    )
    with recording() as record:
        gp.ops.moe(x, router, *stacks, top_k, norm=gain)
    return [launch.program for launch in record]


def test_a_batch_of_decodes_runs_both_products_in_one_kernel():
    for tokens in (32, 256):
        names = [program.name for program in kernels_for(tokens)]
        assert names[-2:] == ["moe_experts", "moe_combine"]


@pytest.mark.parametrize(
    "sizes", [(), (8, 2, 4096, 14336), (256, 8, 7168, 2048), (60, 6, 576, 208)]
)
def test_no_number_of_rows_needs_a_kernel_that_its_power_of_two_does_not(sizes):
    for most in (1 << power for power in range(2, 15)):
        for tokens in (most // 2 + 1, most * 5 // 8 + 1, most * 3 // 4, most - 1):
            assert kernels_for(tokens, *sizes) == kernels_for(most, *sizes), tokens


GIVEN = {"router": None, "ids": meta(2, 3, dtype=torch.int32), "weights": meta(2, 3)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top_k": 17}, "top_k is 17; expected a whole number from 1 to 16"),
        ({"top_k": 0}, "top_k is 0"),
        ({"router": meta(15, 48)}, r"router has shape \[15, 48\]; expected \[16, 48\]"),
        ({"gate_up": meta(64, 48)}, r"expected \[experts, 2 \* width, 48\]"),
        ({"down": meta(16, 32, 48)}, r"down has shape \[16, 32, 48\]; expected \[16, 48, 32\]"),
        ({"gate_up": meta(16, 40, 48), "down": meta(16, 48, 20)}, "multiples of 16"),
        ({"scoring": "tanh"}, "'softmax' or 'sigmoid'"),
        ({"renormalize": "no"}, "renormalize is 'no'"),
        ({"bias": meta(16)}, "scoring='sigmoid'"),
        ({"groups": 4}, "scoring='sigmoid'"),
        ({"scoring": "sigmoid", "groups": 3}, "equal groups"),
        ({"scoring": "sigmoid", "groups": 4, "top_groups": 1}, "top_k is 8.* from 1 to 4"),
        ({"shared_gate_up": meta(32, 48)}, "shared_down is a NoneType"),
        ({"router": None}, "both ids and weights"),
        ({**GIVEN, "router": meta(16, 48)}, "router=None"),
        ({**GIVEN, "scale": 2.5}, "need a router"),
        ({**GIVEN, "scale": torch.ones(2)}, "need a router"),
        ({**GIVEN, "bias": gp.Weight(meta(16))}, "need a router"),
        ({**GIVEN, "ids": meta(3, 3, dtype=torch.int32)}, r"ids has shape \[3, 3\]"),
        ({**GIVEN, "weights": meta(2, 4)}, r"weights has shape \[2, 4\]"),
        ({"residual": meta(1, 48)}, "residual has shape"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_launched(changes, words):
    with recording() as record, pytest.raises(ArgumentError, match=words):
        call(**changes)
    assert not record
