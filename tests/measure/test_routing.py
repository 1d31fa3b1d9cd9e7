import pytest
import torch

import graphpdl as gp
from graphpdl.measure.traffic import Traffic
from graphpdl.runtime.launches import Chosen, Launch

DIMS = {"hidden": 256, "width": 128, "experts": 64, "top_k": 2, "layers": 1}
FIXED = 2 * 256 + 2 * 64 * 256  # The gain and the router.
EXPERT = 3 * 128 * 256 + 4 * 6


def test_only_the_distinct_experts_that_were_chosen_count():
    stack, other = gp.Weight(torch.ones(10, 5, 5)), gp.Weight(torch.ones(7))
    launches = [Launch(None, None, True, (w,), w.nbytes, 0) for w in (stack, other)]
    chosen = Chosen(stack, torch.tensor([[3, 9], [3, -1], [10, 0]]))
    assert Traffic.of(launches, [chosen]).weight_bytes == 3 * 100 + 28


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
def test_equal_tokens_read_the_experts_of_one(tokens):
    x = torch.randn(1, 256, device="cuda").bfloat16().repeat(tokens, 1)
    assert gp.measure(gp.load("moe_block", dims=DIMS), x=x).weight_bytes == FIXED + 2 * EXPERT


@pytest.mark.gpu
def test_replays_meet_different_routings():
    pipe, seen = gp.load("moe_block", dims=DIMS), torch.zeros(256, device="cuda")
    weights = [pipe.weights[f"{name}.0"] for name in ("router", "gate_up", "down")]

    def block(x):
        seen.copy_(seen.maximum(x[0]))
        return gp.ops.moe(x, *weights, top_k=2)

    gp.measure(gp.wrap(block), torch.eye(1, 256, device="cuda").bfloat16())
    assert seen.sum() == 8
