"""Experts for the tests of `moe`, and what they compute in float64."""

import math

import torch
from support.four_bit import E2M1, paired
from support.ops import bf16, exact
from support.packed import KINDS, drawn
from support.products import FP8, GATED, activated

import graphpdl as gp
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.weight import weight_of

EXPERTS, HIDDEN, WIDTH, TOP_K = 12, 576, 208, 3


class Matrices:
    """A weight, and its values in float64. Scales differ widely, so that a wrong one shows."""

    def __init__(self, kind, device, *shape):
        rows, columns = shape[-2:]
        if kind == "bf16":
            values = bf16(*shape, scale=columns**-0.5)
            self.weight, self.values = gp.Weight(values.to(device)), values.double()
            return
        if kind == "mxfp4":
            codes, powers = (
                torch.randint(16, shape),
                torch.randint(-9, -5, (*shape[:-1], columns // 32)),
            )
            packed = Mxfp4(paired(codes), (127 + powers).byte())
            self.weight = weight_of(packed.copied_to(torch.device(device)))
            self.values = E2M1[codes].double() * 2.0 ** powers.repeat_interleave(32, -1)
            return
        if kind in KINDS:
            self.weight, self.values = drawn(kind, *shape, device=device)
            return
        values = (torch.randn(shape) * 64).to(FP8)
        spread = (0.25 + 1.5 * torch.rand(shape)) / 64 * columns**-0.5
        scales, down, across = {
            "blocks": (spread[..., ::128, ::128], 128, 128),
            "rows": (spread[..., :1], 1, columns),
            "tensor": (spread.flatten()[:1].view([1] * len(shape)), rows, columns),
        }[kind]
        wide = scales.repeat_interleave(down, -2).repeat_interleave(across, -1)
        self.weight = gp.Weight(values.to(device), scales.to(device))
        self.values = values.double() * wide[..., :rows, :columns]

    def times(self, row, expert=...):
        if self.weight.dtype == FP8:
            parts = []
            for part in row.float().split(128):
                peak = part.abs().max().clamp_min(1e-4)
                parts.append((part * (peak.reciprocal() * 448)).to(FP8).double() * peak / 448)
            row = torch.cat(parts)
        return self.values[expert] @ row.double()


class Experts:
    def __init__(
        self,
        device,
        kind="blocks",
        experts=(EXPERTS,),
        hidden=HIDDEN,
        width=WIDTH,
        activation="swiglu",
        down_kind=None,
    ):
        self._activation = activation
        self._gate_up = Matrices(
            kind, device, *experts, width * (1 + (activation in GATED)), hidden
        )
        self._down = Matrices(down_kind or kind, device, *experts, hidden, width)
        self.weights = self._gate_up.weight, self._down.weight
        self.count, self._device = math.prod(experts), device
        self._biases = self._swiglu = None

    def as_gpt_oss(self, alpha=1.702, beta=1.0, limit=1.5):
        """Gives them biases and a clamped SwiGLU. Returns the op's arguments for those."""
        self._biases = [bf16(*weight.shape[:-1]) for weight in self.weights]
        self._swiglu = alpha, beta, limit
        names = ("gate_up_bias", "down_bias", "swiglu_alpha", "swiglu_beta", "swiglu_limit")
        biases = (gp.Weight(bias.to(self._device)) for bias in self._biases)
        return dict(zip(names, (*biases, *self._swiglu), strict=True))

    def one(self, row, expert=...):
        product = self._gate_up.times(row, expert)
        if self._swiglu is None:
            inner, _ = activated(self._activation, product, 0 * product)
            return self._down.times(inner.bfloat16(), expert)
        (first, second), (alpha, beta, limit) = self._biases, self._swiglu
        gate, up = (product + first[expert]).chunk(2)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        inner = gate / (1 + (-alpha * gate).exp()) * (up + beta)
        return self._down.times(inner.bfloat16(), expert) + second[expert]

    def mix(self, rows, ids, weights):
        y = torch.zeros(rows.shape, dtype=torch.float64)
        for token, choices in enumerate(zip(ids.tolist(), weights.tolist(), strict=True)):
            for expert, weight in zip(*choices, strict=True):
                if 0 <= expert < self.count:
                    y[token] += weight * self.one(exact(rows[token]), expert)
        return y


def assert_close(actual, expected):
    """A typical row differs by roundings to bf16. Where one of those moves a block's peak, that
    block is rounded to FP8 anew, and its row differs by FP8's own error."""
    errors = (exact(actual) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    assert errors.median() < 0.015, errors
    assert errors.max() < 0.06, errors


def normalised(x, gain, eps):
    x = exact(x)
    return (x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * exact(gain)).bfloat16()


def random_choices(tokens, device, experts=EXPERTS):
    ids = torch.rand(tokens, experts).argsort(-1)[:, :TOP_K].contiguous()
    return {"ids": ids.to(device), "weights": torch.rand(tokens, TOP_K).to(device)}


def routed_block(device, kind="blocks", **sizes):
    experts = Experts(device, kind, **sizes)
    hidden = experts.weights[0].shape[-1]
    router = gp.Weight(bf16(experts.count, hidden, device=device, scale=hidden**-0.5))
    return experts, router, gp.Weight(1 + bf16(hidden, device=device, scale=0.2))
