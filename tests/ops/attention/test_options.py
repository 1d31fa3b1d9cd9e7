"""What other engines and models need of attention, with a table for each row and ragged."""

from functools import partial

import pytest
import torch
from support.attention import FP8, LAYOUTS, Scene
from support.ops import bf16

ROWS = [0, 0, 0, 1, 2], [300, 301, 302, 0, 41]
LENGTHS = [300, 0, 41]


@pytest.fixture(params=[False, True], ids=["by_row", "ragged"])
def scene(request, device):
    return partial(Scene, device, room=400, ragged=request.param)


@pytest.mark.parametrize("window", [1, 16, 37, 299, 2**40])
def test_a_window_reads_only_what_is_in_it(scene, window):
    paged = scene(LENGTHS)
    for sequence, length in enumerate(LENGTHS):
        paged.forget(sequence, max(length + 1 - window, 0))
    paged.assert_agrees(*ROWS, window=window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_caches_may_be_head_major_or_packed(scene, layout, dtype):
    scene(LENGTHS, layout=layout, dtype=dtype).assert_agrees(*ROWS)


@pytest.mark.parametrize(("size", "page"), [(128, 64), (80, 5), (256, 1)])
def test_an_fp8_cache_holds_values_over_their_scales(scene, size, page):
    scales = {"k_scale": torch.tensor([0.3, 1.7]), "v_scale": torch.tensor(0.004)}
    paged = scene(LENGTHS, size=size, page=page, dtype=FP8)
    paged.assert_agrees(*ROWS, k_norm=1 + bf16(size) / 4, **scales)


def test_many_rows_write_an_fp8_cache(scene):
    paged = scene([10], dtype=FP8)
    paged.assert_agrees([0] * 90, list(range(10, 100)), k_scale=torch.tensor([0.3, 1.7]))


def test_rope_may_be_left_out(scene):
    scene(LENGTHS).assert_agrees(*ROWS, rope=False, q_norm=1 + bf16(64) / 4)


def test_rope_may_come_from_a_table_of_frequencies(scene):
    scene(LENGTHS).assert_agrees(*ROWS, rope_frequencies=torch.rand(32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_without_the_write_a_row_finds_its_own_key_in_the_cache(scene, dtype):
    scene([303, 1, 42], dtype=dtype).assert_agrees(*ROWS, write_cache=False)
