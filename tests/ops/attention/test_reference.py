"""The reference shares a sequence's cache among its rows on a CPU, and cannot on a GPU."""

import math

import pytest
import torch

from graphpdl.graph.capture import capture
from graphpdl.ops.attention.call import MOST_CONTEXT, Call
from graphpdl.ops.attention.reference import attend
from graphpdl.ops.attention.rope import Rope


def reference(*tensors):
    unused = ["query_starts", "q_norm", "k_norm", "rope_frequencies", "k_scale", "v_scale"]
    settings = {"window": MOST_CONTEXT, "eps": 1e-6, "scale": 0.25, "write_cache": True}
    rope = Rope(1e4, 1.0, 1.0, 4.0, 8192)
    return attend(Call(*tensors, rope=rope, **settings, **dict.fromkeys(unused)))


def arguments():
    """Two prompts, interleaved with padding. Each has 4 query heads and 2 kv heads of 16."""
    positions, sequences = torch.tensor([0, 0, 1, -1, 2, 1, 3]), torch.tensor([0, 1, 0, 0, 0, 1, 0])
    caches = torch.full((2, 4, 2, 2, 16), math.nan).bfloat16()
    tables = torch.tensor([[2, 0], [1, 3]])[sequences]
    return [torch.randn(7, 128).bfloat16(), *caches, positions, tables]


def test_a_nan_value_reaches_only_the_rows_that_see_it():
    qkv, *paged = arguments()
    qkv[4, -1] = math.nan
    y = reference(qkv, *paged)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [4, 6]


@pytest.mark.gpu
def test_it_can_be_captured_and_agrees_with_the_cpu():
    on_cpu = arguments()
    on_gpu = [tensor.cuda() for tensor in on_cpu]
    reference(*on_gpu)
    captured, y = capture(lambda: reference(*on_gpu), on_gpu[0].device)
    captured.replay()
    torch.testing.assert_close(y.cpu(), reference(*on_cpu), rtol=2**-6, atol=2**-7)
