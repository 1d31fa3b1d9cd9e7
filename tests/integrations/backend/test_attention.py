"""Attention over a static cache, and its near misses."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backend import explained, fusions, reasons
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("without_inductor")

ROWS, HEADS, KV_HEADS, SIZE, CONTEXT, HIDDEN = 2, 4, 2, 32, 12, 64
WHOLE = "attention RoPE cache write mask"
UNROTATED = "attention cache write mask"


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def write(cache, position, new):
    cache.index_copy_(2, position, new)


def repeated(cache):
    return cache.repeat_interleave(HEADS // KV_HEADS, 1)


def attend(position=5, mask=None, rope=halves, k_rope=None, store=write, read=repeated, **options):
    also, after = options.pop("also", lambda k, keys: ()), options.pop("after", lambda *_: ())
    of_v = options.pop("of_v", lambda v: v)

    softmax, pairs = options.pop("softmax", None), options.pop("pairs", SIZE // 2)

    def step(x, wq, wk, wv, keys, values, cos, sin, sinks, position, mask):
        q, k, v = (F.linear(x, w).view(ROWS, -1, 1, SIZE) for w in (wq, wk, wv))
        q, k = rope(q, cos, sin), (k_rope or rope)(k, cos, sin)
        store(keys, position, k)
        store(values, position, of_v(v))
        others = also(k, keys)
        sdpa = {"attn_mask": mask} | options
        operands = q, read(keys), read(values)
        if softmax is not None:
            return softmax(q @ operands[1].mT, mask, sinks) @ operands[2]
        return F.scaled_dot_product_attention(*operands, **sdpa), *others, *after(*operands)

    weights = [torch.randn(n * SIZE, HIDDEN) / 8 for n in (HEADS, KV_HEADS, KV_HEADS)]
    caches, angles = (
        torch.randn(2, ROWS, KV_HEADS, CONTEXT, SIZE),
        torch.randn(ROWS, 1, 1, pairs),
    )
    floats = [
        torch.randn(ROWS, HIDDEN),
        *weights,
        *caches,
        angles.cos(),
        angles.sin(),
        1 + torch.randn(HEADS),
    ]
    mask = (torch.arange(CONTEXT) <= 5)[None] if mask is None else mask
    return explained(step, *(each.bfloat16() for each in floats), torch.tensor([position]), mask)


def attention_of(explanation):
    return next((name for name in fusions(explanation) if name.startswith("attention")), None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rope": pairs},
        {"scale": 0.5},
        {"read": lambda cache: cache, "enable_gqa": True},
        {"position": 9},
        {"position": 0, "mask": torch.ones(1, CONTEXT, dtype=torch.bool)},
        {"mask": torch.arange(ROWS * CONTEXT).view(ROWS, 1, 1, CONTEXT) % 5 < 2},
        {"position": -1, "store": lambda c, p, new: c.__setitem__((..., p, slice(None)), new)},
        {"rope": lambda x, cos, sin: halves(x, sin, cos)},
    ],
)
def test_any_position_mask_and_angles_are_followed(options):
    assert fusions(attend(**options)) == {"linear 3 weights": 1, WHOLE: 1}


def test_conjugated_turns_are_rope_too():
    def backwards(x, cos, sin):
        turns = torch.complex(cos.float(), sin.float()).conj()
        numbers = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(numbers * turns).flatten(-2).bfloat16()

    assert attention_of(attend(rope=backwards)) == WHOLE


def test_a_second_attention_over_one_cache_sees_the_new_token():
    def again(q, k, v):
        return (F.scaled_dot_product_attention(-q, k, v, enable_gqa=True),)

    explanation = attend(read=lambda cache: cache, enable_gqa=True, after=again)
    assert attention_of(explanation) == UNROTATED
    assert "an earlier attention" in reasons(explanation)


def test_a_choice_of_torchs_kernel_does_not_stop_the_rewriting():
    def read(cache):
        with sdpa_kernel(SDPBackend.MATH):
            return repeated(cache)

    assert attention_of(attend(read=read)) == WHOLE


def test_it_needs_no_mask_and_no_rope():
    assert attention_of(attend(rope=lambda x, *_: x, attn_mask=None)) == "attention cache write"


@pytest.mark.parametrize(
    "options",
    [
        {"rope": lambda x, cos, sin: halves(x, cos, -sin).flip(-1)},
        {"rope": lambda x, cos, sin: halves(x, cos, sin).roll(SIZE // 2, -1)},
        {"rope": lambda x, cos, sin: halves(x, cos, sin) * 1.01},
        {"rope": lambda x, cos, sin: halves(x.clamp(-9, 9), cos, sin)},
        {"rope": lambda x, cos, sin: halves(1e4 * (x / 1e4).tanh(), cos, sin)},
        {"of_v": lambda v: 5 * (v / 5).tanh()},
        {"k_rope": pairs},
        {"k_rope": lambda x, *_: x},
        {"also": lambda k, keys: (k,)},
    ],
)
def test_what_is_not_rope_stays_outside(options):
    explanation = attend(**options)
    assert attention_of(explanation) == UNROTATED
    assert "q, k" in reasons(explanation)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"read": lambda cache: cache.repeat(1, 2, 1, 1)}, "not a static cache"),
        (
            {"read": lambda c: c[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)},
            "queries together",
        ),
        ({"read": lambda cache: repeated(cache[:, :, :8]), "attn_mask": None}, "whole"),
        ({"mask": torch.randn(1, CONTEXT).bfloat16()}, "not boolean"),
        ({"mask": torch.arange(HEADS * CONTEXT).view(HEADS, 1, -1) % 5 < 2}, "head to head"),
        ({"attn_mask": None, "is_causal": True}, "is_causal"),
        (
            {"store": lambda cache, position, new: cache.index_add_(2, position, new)},
            "one position",
        ),
        ({"store": lambda cache, position, new: None}, "does not write"),
        ({"also": lambda k, keys: (keys.sum(2),)}, "something else uses its cache"),
        ({"after": lambda q, k, v: (q @ k.mT,)}, "repeated keys"),
        ({"after": lambda q, k, v: (F.scaled_dot_product_attention(-q, k, v),)}, "repeated keys"),
        ({"also": lambda k, keys: torch._foreach_mul_([keys], 0.5) or ()}, "one position"),
        ({"store": lambda c, p, new: (write(c, p, new), p.add_(1))}, "changes the position"),
    ],
)
def test_what_is_not_our_attention_is_left_with_its_reason(options, reason):
    explanation = attend(**options)
    assert attention_of(explanation) is None
    assert reason in reasons(explanation)


def test_rope_on_part_of_a_head_is_fused():
    def partly(x, cos, sin):
        return torch.cat([halves(x[..., :16], cos, sin), x[..., 16:]], -1)

    assert attention_of(attend(rope=partly, pairs=8)) == WHOLE


def hidden(scores, mask):
    return scores.masked_fill(~mask, -math.inf)


def with_sinks(scores, sinks):
    column = sinks.view(-1, 1, 1).expand(ROWS, -1, 1, 1)
    return torch.cat([column, scores], -1).softmax(-1)[..., 1:]


@pytest.mark.parametrize(
    ("softmax", "fused"),
    [
        (lambda s, m, _: hidden(s / 6, m).float().softmax(-1).bfloat16(), WHOLE),
        (lambda s, m, _: (s / 6).softmax(-1), "attention RoPE cache write"),
        (lambda s, m, _: hidden((s / 9).tanh() * 2, m).softmax(-1), f"{WHOLE} soft cap"),
        (lambda s, m, sinks: with_sinks(hidden(s / 6, m), sinks), f"{WHOLE} sinks"),
        (lambda s, m, sinks: with_sinks(hidden(s / 6, m), sinks.flip(0)), None),
        (lambda s, m, sinks: with_sinks(hidden(s, m) / 6, sinks / 6), None),
        (lambda s, m, _: (hidden(s / 9, m).tanh() * 2).softmax(-1), None),
        (lambda s, m, _: (s / 6).masked_fill(~m, -1e4).softmax(-1), None),
        (lambda s, m, _: hidden(s / 6, m).softmax(-1) * 1.01, None),
        (lambda s, m, _: hidden(s.clamp(max=99) / 6, m).softmax(-1), None),
        (lambda s, m, _: hidden(s / 6, m).softmax(-1).flip(-1), None),
    ],
)
def test_products_around_a_softmax_are_attention_if_they_compute_it(softmax, fused):
    assert attention_of(attend(softmax=softmax)) == fused


@pytest.mark.parametrize(
    ("gating", "fused"),
    [
        (lambda y, gate: y * gate.sigmoid(), f"{UNROTATED} gate"),
        (lambda y, gate: y * F.silu(gate), UNROTATED),
        (lambda y, gate: y * gate.flip(1).sigmoid(), UNROTATED),
        (lambda y, gate: (y * gate.sigmoid(), y), UNROTATED),
    ],
)
def test_only_each_heads_own_sigmoid_is_a_gate(gating, fused):
    def step(x, wq, wk, wv, keys, values, position, mask):
        q, gate = F.linear(x, wq).view(ROWS, HEADS, 1, 2 * SIZE).chunk(2, -1)
        for cache, weight in ((keys, wk), (values, wv)):
            write(cache, position, F.linear(x, weight).view(ROWS, -1, 1, SIZE))
        return gating(F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True), gate)

    weights = [torch.randn(n * SIZE, HIDDEN) / 8 for n in (2 * HEADS, KV_HEADS, KV_HEADS)]
    floats = [torch.randn(ROWS, HIDDEN), *weights, *torch.randn(2, ROWS, KV_HEADS, CONTEXT, SIZE)]
    indices = torch.tensor([5]), (torch.arange(CONTEXT) <= 5)[None]
    assert attention_of(explained(step, *(each.bfloat16() for each in floats), *indices)) == fused
