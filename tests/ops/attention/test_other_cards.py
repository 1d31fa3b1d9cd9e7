"""What `attention` launches on cards other than Hopper. No GPU is needed."""

import itertools

import pytest
import torch
from support.attention import FP8
from support.cards import OTHERS
from support.machine_code import assert_no_spill_or_early_access
from support.ops import meta

import graphpdl as gp
from graphpdl.ops.dispatch import steered
from graphpdl.runtime.jit.program import intercepting


def launches(gpu, rows, group, size, dtype=torch.bfloat16, ragged=False):
    calls, caches = [], [meta(64, 64, 8, size, dtype=dtype) for _ in range(2)]
    shapes = [rows], [2 if ragged else rows, 64], *[[3]] * ragged
    indices = [meta(*shape, dtype=torch.int64) for shape in shapes]
    gain = gp.Weight(meta(size))
    with steered({}, gpu), intercepting(calls.append):
        gp.ops.attention(meta(rows, (group + 2) * 8 * size), *caches, *indices, q_norm=gain)
    return calls


@pytest.mark.parametrize("card", OTHERS)
def test_every_shape_fits_the_card_without_a_cluster(card):
    dtypes, gpu = (torch.bfloat16, FP8), OTHERS[card]
    for shape in itertools.product(
        (1, 300), (1, 5, 8), [*range(16, 257, 48), 512], dtypes, (False, True)
    ):
        for call in launches(gpu, *shape):
            assert call.geometry.shared_bytes <= gpu.shared_bytes, shape
            assert call.geometry.cluster is None, shape


@pytest.mark.parametrize("card", ["10.0", "12.0"])
@pytest.mark.parametrize(("rows", "size"), [(1, 64), (1, 128), (64, 128)])
def test_with_pdl_decode_leaves_half_of_the_shared_memory_to_the_next_kernel(card, rows, size):
    (call,) = launches(OTHERS[card], rows, 4, size)
    assert call.geometry.shared_bytes <= OTHERS[card].half_shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize("card", ["8.0", "12.0"])
@pytest.mark.parametrize("ragged", [False, True], ids=["by_row", "ragged"])
@pytest.mark.parametrize(("group", "size"), [(4, 128), (8, 256), (8, 512)])
def test_wide_heads_compile_without_a_spill_or_an_early_access(card, group, size, ragged):
    gpu = OTHERS[card]
    program = launches(gpu, 1, group, size, ragged=ragged)[int(ragged)].program
    assert_no_spill_or_early_access(program, gpu)
