"""Each pattern in several spellings, and the near misses that must stay as they are."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backend import explained, fusions, reasons

import graphpdl as gp

pytestmark = pytest.mark.usefixtures("without_inductor")

K, N = 64, 96


def noise(*shape):
    return torch.randn(shape).bfloat16()


def matrix(*shape):
    return noise(*shape) / shape[-1] ** 0.5


def rms(x, eps=1e-6):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


NORMS = {
    "torch's": lambda x, g, b: F.rms_norm(x, [K], g, 1e-5),
    "with the default eps": lambda x, g, b: F.rms_norm(x, [K], g),
    "in bf16": lambda x, g, b: g * x / (x.square().mean(-1, True) + 0.1).sqrt(),
    "by a vector norm": lambda x, g, b: x / x.norm(dim=-1, keepdim=True) * K**0.5 * g,
    "with an offset": lambda x, g, b: (rms(x) * (1 + g.float())).bfloat16(),
    "a LayerNorm": lambda x, g, b: F.layer_norm(x, [K], g, b),
    "without a bias": lambda x, g, b: F.layer_norm(x, [K], g, eps=0.5),
    "spelt out": lambda x, g, b: b + centred(x) * (x.var(-1, False, True) + 0.25).rsqrt() * g,
}
NOT_NORMS = {
    "eps outside the root": lambda x, g, b: g * x / (x.square().mean(-1, True).sqrt() + 1e-6),
    "an unbiased variance": lambda x, g, b: centred(x) * (x.var(-1, True, True) + 0.1).rsqrt() * g,
    "over the rows": lambda x, g, b: g * x * (x.square().mean(0, True) + 0.1).rsqrt(),
    "over all": lambda x, g, b: g * x * (x.square().mean() + 0.1).rsqrt(),
    "clamped": lambda x, g, b: g * x * x.square().mean(-1, True).clamp(min=1e-30).rsqrt(),
    "capped before": lambda x, g, b: g * rms(1e4 * (x.float() / 1e4).tanh()).bfloat16(),
    "capped after": lambda x, g, b: 1e4 * (g * rms(x).bfloat16() / 1e4).tanh(),
    "through float16": lambda x, g, b: g * rms(x.half()).bfloat16(),
    "with a squared gain": lambda x, g, b: g * g * rms(x).bfloat16(),
    "with another offset": lambda x, g, b: (rms(x) * (2 + g.float())).bfloat16(),
}


@pytest.mark.parametrize("name", NORMS | NOT_NORMS)
def test_a_norm_is_folded_if_it_is_one(name):
    norm = (NORMS | NOT_NORMS)[name]
    step = lambda x, g, b, w: F.linear(norm(x, g, b), w)  # noqa: E731
    explanation = explained(step, noise(3, K) + 1, noise(K), noise(K), matrix(N, K))
    assert fusions(explanation) == {"linear norm" if name in NORMS else "linear": 1}


def test_torchs_default_epsilon_is_kept(device):
    step = lambda x, g, w: F.linear(F.rms_norm(x, [K], g), w)  # noqa: E731
    tensors = (each.to(device) for each in (noise(3, K) / 4096, noise(K), matrix(N, K)))
    assert fusions(explained(step, *tensors)) == {"linear norm": 1}


@pytest.mark.parametrize("finish", [F.silu, lambda y: y + y.abs(), lambda y: y.argmax(-1)])
def test_no_rows_are_left_to_torch(finish):
    step = lambda x, g, w: finish(F.linear(F.rms_norm(x, [K], g, 1e-5), w))  # noqa: E731
    assert "empty" in reasons(explained(step, noise(0, K), noise(K), matrix(N, K)))


def test_a_norm_that_is_used_twice_is_a_call_of_its_own():
    def step(x, g, w):
        normed = rms(x).bfloat16() * g
        return F.linear(normed, w), normed

    assert fusions(explained(step, noise(2, K), noise(K), matrix(N, K))) == {
        "rmsnorm": 1,
        "linear": 1,
    }


def test_a_norm_of_each_head_is_not_folded_into_a_product_of_all():
    def step(x, g, w):
        return F.linear((rms(x.view(2, 4, 16)).bfloat16() * g).view(2, K), w)

    assert fusions(explained(step, noise(2, K), noise(16), matrix(N, K))) == {
        "rmsnorm": 1,
        "linear": 1,
    }


def gelu_by_hand(y):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (F.relu, "relu"),
        (lambda y: y.relu_(), "relu"),
        (F.gelu, "gelu"),
        (lambda y: y * 0.5 * (1 + torch.erf(y / 1.41421356237)), "gelu"),
        (gelu_by_hand, "gelu_tanh"),
        (lambda y: y / (1 + torch.exp(-y)), "silu"),
        (lambda y: F.silu(y[:, : N // 2]) * y[:, N // 2 :], "swiglu"),
        (lambda y: y[:, N // 2 :] * gelu_by_hand(y[:, : N // 2].float()).bfloat16(), "geglu"),
        (lambda y: F.silu(y[:, N // 2 :]) * y[:, : N // 2], None),
        (lambda y: F.silu(y[:, ::2]) * y[:, 1::2], None),
        (lambda y: y * torch.sigmoid(1.702 * y), None),
        (lambda y: F.relu(y) - F.relu(y - 1e35), None),
        (lambda y: F.silu(y.clamp(max=1e35)), None),
        (lambda y: F.silu(y) * torch.sigmoid(5000 - y), None),
        (lambda y: (F.silu(y), y), None),
        (lambda y: F.silu(y.flip(0)), None),
    ],
)
def test_an_activation_is_folded_if_it_is_one_of_ours(function, name):
    explanation = explained(lambda x, w: function(x @ w.T), noise(2, K), matrix(N, K))
    (fused,) = explanation.fused
    assert fused.parts == (() if name is None else (name,)) or (name is None and explanation.left)
    assert bool(explanation.left) == (name is None)


@pytest.mark.parametrize("gate_first", [True, False])
def test_gate_and_up_are_joined_in_either_order(gate_first):
    def step(x, a, b, bias):
        first, second = F.linear(x, a, bias), F.linear(x, b)
        return F.silu(first) * second if gate_first else F.silu(second) * first

    explanation = explained(step, noise(2, K), matrix(N, K), matrix(N, K), noise(N))
    assert fusions(explanation) == {"linear 2 weights bias swiglu": 1}


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda y, r, b: r + y, "linear residual"),
        (lambda y, r, b: y.add_(r), "linear residual"),
        (lambda y, r, b: (y + b).view(2, 1, N) + r[:, None], "linear bias residual"),
        (lambda y, r, b: F.relu(y + b) + r, "linear bias relu residual"),
        (lambda y, r, b: F.relu(y + r), "linear residual"),
        (lambda y, r, b: torch.add(r, y, alpha=2), "linear"),
        (lambda y, r, b: r - y, "linear"),
        (lambda y, r, b: y + y, "linear"),
        (lambda y, r, b: y + r[:1], "linear"),
        (lambda y, r, b: y + r.float(), "linear"),
        (lambda y, r, b: y.flip(1) + r, "linear"),
        (lambda y, r, b: r.add_(y), "linear"),
    ],
)
def test_biases_and_residuals_are_folded_in_their_order(finish, expected):
    step = lambda x, w, r, b: finish(F.linear(x, w), r, b)  # noqa: E731
    assert fusions(explained(step, noise(2, K), matrix(N, K), noise(2, N), noise(N))) == {
        expected: 1
    }


def test_a_product_does_not_move_past_a_write_to_its_input():
    def step(x, g, w, r):
        y = F.linear(rms(x).bfloat16() * g, w)
        x.mul_(-3).add_(1)
        return F.silu(y) + r

    explained(step, noise(2, K), noise(K), matrix(N, K), noise(2, N))


def test_a_write_through_a_view_is_seen_by_its_base():
    def step(x, w):
        y = F.linear(x, w)
        y[:, :8] *= 5
        row = y[0]
        y += 1
        return F.silu(y), row

    assert fusions(explained(step, noise(2, K), matrix(N, K))) == {"linear": 1}


def test_products_of_one_row_are_joined():
    step = lambda x, a, b: F.linear(x, a).sum() * (x @ b[1].T)  # noqa: E731
    assert fusions(explained(step, noise(1, K), matrix(N, K), matrix(2, 32, K))) == {
        "linear 2 weights": 1
    }


def test_a_weight_that_the_step_writes_is_not_ours():
    def step(x, w, other):
        w.mul_(2)
        return F.linear(F.linear(x, w), other)

    explanation = explained(step, noise(2, K), matrix(N, K), matrix(K, N))
    assert fusions(explanation) == {"linear": 1}
    assert "computes or writes its weight" in reasons(explanation)


@pytest.mark.parametrize(
    ("choose", "is_ours"),
    [
        (lambda y: y.argmax(-1), True),
        (lambda y: torch.argmax(y.float(), dim=1, keepdim=True), True),
        (lambda y: y[1].argmax(), True),
        (lambda y: y.argmax(), False),
        (lambda y: y.argmax(0), False),
        (lambda y: y[:1].argmax(axis=0), False),
        (lambda y: torch.argmax(input=y, axis=1), True),
        (lambda y: y.argmin(-1), False),
    ],
)
def test_only_an_argmax_over_the_vocabulary_is_ours(choose, is_ours):
    eye = torch.eye(K).bfloat16()
    assert (
        fusions(explained(lambda x, w: choose(F.linear(x, w)), noise(2, K), eye))["argmax"]
        == is_ours
    )


def same(x):
    return x


def experts(x, router, gate_up, down, scores=lambda s: s.softmax(-1), change=same, cap=same):
    weights, ids = scores(F.linear(x, router).float()).topk(2)
    rows, flat = x.repeat_interleave(2, 0), change(ids.flatten())
    gate, up = torch.bmm(rows[:, None], gate_up[flat].mT).chunk(2, -1)
    results = torch.bmm(F.silu(gate) * cap(up), down[flat].mT).view(len(x), 2, -1)
    return (results * weights[..., None]).sum(1).bfloat16()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"moe router swiglu": 1}),
        ({"scores": torch.sigmoid}, {"moe router swiglu": 1}),
        ({"scores": lambda s: (2 * s).softmax(-1)}, {"linear": 1, "moe swiglu": 1}),
        ({"change": lambda ids: ids.clamp(max=10)}, {"linear": 1}),
        ({"cap": lambda up: 1e5 * (up / 1e5).tanh()}, {"linear": 1}),
        ({"change": lambda ids: ids.flip(0)}, {"linear": 1}),
    ],
)
def test_an_expert_block_is_fused_as_far_as_it_is_ours(options, expected):
    x = torch.eye(3, K).bfloat16() * 4 + noise(3, K) * (torch.arange(K) >= 3)
    router = torch.zeros(12, K).bfloat16()
    router[:, :3] = torch.stack([torch.randperm(12) for _ in range(3)], 1) / 8  # With no near tie.
    step = lambda *tensors: experts(*tensors, **options)  # noqa: E731
    assert fusions(explained(step, x, router, matrix(12, N, K), matrix(12, K, N // 2))) == expected


@pytest.mark.parametrize("by_rows", [True, False])
def test_a_square_stack_is_read_in_the_order_that_it_lies_in(by_rows):
    def step(x, scores, gate_up, down):
        weights, ids = scores.topk(2)
        order = ids.flatten().argsort()
        ends = (ids.reshape(-1, 1) <= torch.arange(4)).sum(0).int()
        gate, up = torch._grouped_mm(x[order // 2], gate_up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * up, down.mT if by_rows else down, ends)
        return (y[order.argsort()].view(len(x), 2, -1) * weights[..., None]).sum(1).bfloat16()

    down = matrix(4, K, K) if by_rows else matrix(4, K, K).mT
    explanation = explained(step, noise(2, K), torch.rand(2, 4), matrix(4, 2 * K, K), down)
    assert fusions(explanation) == ({"moe swiglu": 1} if by_rows else {})


def test_experts_whose_bias_the_step_writes_are_not_read_early():
    def step(x, weights, gate_up, down, bias):
        ids = torch.arange(2).expand(2, 2)
        return gp.ops.moe(x, None, gate_up, down, ids=ids, weights=weights, down_bias=bias.mul_(2))

    stacks = matrix(4, 2 * K, K), matrix(4, K, K)
    assert not fusions(explained(step, noise(2, K), torch.rand(2, 2), *stacks, noise(4, K)))


def test_an_argument_of_our_own_op_is_never_dropped():
    def step(x, gain):
        return gp.ops.rmsnorm(x, gain, start=16)

    explained(step, torch.randn(2, 64).bfloat16(), torch.randn(32).bfloat16())
