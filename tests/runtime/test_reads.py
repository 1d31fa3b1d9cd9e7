import pytest
import torch

import graphpdl as gp
from graphpdl.runtime.launches import Chosen, Launch
from graphpdl.runtime.reads import CacheShape, cache_bytes_at, noting_attention, weight_bytes

POSITIONS = torch.tensor([10, 11, 12, -1, 3, 100])  # The last is past its table.


@pytest.mark.parametrize(
    ("starts", "window", "tokens"),
    [
        (None, None, 11 + 12 + 13 + 4),
        (None, 5, 5 + 5 + 5 + 4),
        ([0, 3, 3, 4, 6], None, 13 + 4),
        ([0, 3, 3, 4, 6], 5, 7 + 4),
        ([1, 2], None, 12),
        ([4, -9, 99], None, 13),
    ],
)
def test_a_sequence_reads_each_token_in_its_window_once(starts, window, tokens):
    cache = CacheShape(token_bytes=1000, reach=64, window=window or 64)
    assert cache.nbytes(POSITIONS, starts and torch.tensor(starts)) == 1000 * tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_call_counts_keys_and_values_in_the_caches_dtype(device, dtype):
    caches = [torch.zeros(4, 16, 2, 64, dtype=dtype, device=device) for _ in range(2)]
    qkv = torch.randn(2, 6 * 64, device=device).bfloat16()
    positions = torch.tensor([20, 4], device=device)
    with noting_attention() as calls:
        for window in (None, 8):
            tables = torch.arange(4, device=device).view(2, 2)
            gp.ops.attention(qkv, *caches, positions, tables, window=window)
    positions.zero_()
    token = 2 * 2 * 64 * dtype.itemsize
    assert [call.nbytes() for call in calls] == [(21 + 5) * token, (8 + 5) * token]
    assert cache_bytes_at(calls, torch.tensor([[9], [10]])) == (10 + 11 + 8 + 8) * token


def test_chosen_experts_stand_in_for_the_most_that_a_launch_can_read():
    dense, stack = gp.Weight(torch.zeros(16, 16)), gp.Weight(torch.zeros(5, 16, 16))
    launches = [Launch(None, None, True, (w,), w.nbytes, 0) for w in (dense, stack, stack)]
    choices = [Chosen(stack, torch.tensor([ids])) for ids in ([4, 1, 1], [0, 1, 2])]
    assert weight_bytes(launches) == [n * dense.nbytes for n in (1, 5, 5)]
    assert weight_bytes(launches, choices) == [n * dense.nbytes for n in (1, 2, 3)]
