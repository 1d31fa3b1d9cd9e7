"""Seeded programs of products, views and writes, whose order the rewriting must keep."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.backend import explained

K = 64
STEPS = [
    lambda a, b, w, g: F.linear(a, w),
    lambda a, b, w, g: F.linear(a, w, g),
    lambda a, b, w, g: a + b,
    lambda a, b, w, g: a + g,
    lambda a, b, w, g: F.silu(a) * b,
    lambda a, b, w, g: F.rms_norm(a, [K], g, 1e-5),
    lambda a, b, w, g: F.layer_norm(a, [K], g),
    lambda a, b, w, g: a.clone(),
    lambda a, b, w, g: a.flatten().view(a.shape),
    lambda a, b, w, g: a.add_(b),
    lambda a, b, w, g: a.relu_(),
    lambda a, b, w, g: (a[..., :8].mul_(3), a)[1],
    lambda a, b, w, g: (a[0].copy_(b[-1] * 2), b)[1],
    lambda a, b, w, g: (g.neg_(), a)[1],
]


def run_program(seed):
    chance = random.Random(seed)
    program = [(STEPS[0], 0, 1)]
    for known in range(3, 11):
        first = chance.choice([known - 1, chance.randrange(known)])
        program.append((chance.choice(STEPS), first, chance.randrange(known)))

    def step(x, y, w, g):
        values = [x, y]
        for function, first, second in program:
            values.append(function(values[first], values[second], w, g))
        return values[-1], values[2 + seed % 8]

    shape = chance.choice([(1, K), (2, K), (2, 1, K)])
    tensors = torch.randn(shape), torch.randn(shape), torch.randn(K, K) / 8, torch.randn(K)
    explained(step, *(each.bfloat16() for each in tensors), tolerance=0.04)


@pytest.mark.parametrize("seed", range(30))
def test_they_give_eager_results(seed, without_inductor):
    run_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 34))
def test_they_do_with_inductor_too(seed):
    run_program(seed)
