"""Soft caps, sinks, gates, partial RoPE, a V norm, K = V and the widest heads."""

import math
from functools import partial

import pytest
import torch
from support.attention import FP8, Scene
from support.ops import bf16, meta

import graphpdl as gp
from graphpdl.errors import ArgumentError

BF16 = torch.bfloat16
LENGTHS = [300, 0, 41]
ROWS = [0, 0, 0, 1, 1, 2], [300, 301, 302, 0, -1, 41]


@pytest.fixture(params=[False, True], ids=["by_row", "ragged"])
def scene(request, device):
    return partial(Scene, device, room=400, ragged=request.param)


def norms(size):
    return {"q_norm": 1 + bf16(size) / 4, "k_norm": 1 + bf16(size) / 4}


def gemma(size):
    return norms(size) | {"v_norm": True, "k_equals_v": True, "scale": 0.1}


FAMILIES = {
    "sinks": (16, 64, lambda: {"sinks": 5 + 2 * bf16(16), "window": 128}),
    "gate": (8, 256, lambda: norms(256) | {"gated": True, "rope_columns": 64}),
    "cap": (4, 256, lambda: {"soft_cap": 2.0, "window": 1000}),
    "two parts": (16, 512, lambda: gemma(512) | {"rope_frequencies": torch.rand(256) / 8}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_few_rows_agree_with_float64(scene, family):
    heads, size, options = FAMILIES[family]
    scene(LENGTHS, heads=heads, size=size).assert_agrees(*ROWS, **options())


@pytest.mark.gpu
@pytest.mark.parametrize("ragged", [False, True], ids=["by_row", "ragged"])
@pytest.mark.parametrize("family", FAMILIES)
def test_long_rows_that_workers_share_agree_too(family, ragged):
    heads, size, options = FAMILIES[family]
    paged = Scene("cuda", [9000, 0, 700], heads, 2, size, page=64, room=800, ragged=ragged)
    rows = [0, *[1] * 200, *[2] * 30], [9000, *range(200), *range(700, 730)]
    paged.assert_agrees(*rows, **options() | {"window": None})


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_with_several_tiles_for_each_worker_agrees(family):
    heads, size, options = FAMILIES[family]
    rows = 36000 // heads // (1 + size // 512)
    paged = Scene("cuda", [0], heads, 2, size, page=64, room=rows, ragged=True)
    paged.assert_agrees([0] * rows, list(range(rows)), **options() | {"window": 150})


@pytest.mark.parametrize(
    ("size", "columns", "interleaved"), [(128, 96, False), (80, 16, True), (64, None, True)]
)
def test_only_the_rotated_columns_turn_and_grow(scene, size, columns, interleaved):
    rope = {"rope_columns": columns, "rope_magnitude": 1.3, "rope_interleaved": interleaved}
    scene(LENGTHS, heads=6, size=size).assert_agrees(*ROWS, **rope, **norms(size))


@pytest.mark.parametrize(
    ("heads", "size", "page", "dtype"), [(20, 48, 5, FP8), (6, 512, 16, FP8), (2, 512, 3, BF16)]
)
def test_the_options_work_together(scene, heads, size, page, dtype):
    scales = {"k_scale": torch.tensor([0.3, 1.7]), "v_scale": torch.tensor(0.04)}
    options = gemma(size) | (scales if dtype == FP8 else {}) | {"rope_columns": 32}
    options |= {"soft_cap": 3.0, "sinks": 4 + torch.randn(heads), "gated": True}
    scene(LENGTHS, heads=heads, size=size, page=page, dtype=dtype).assert_agrees(*ROWS, **options)


def test_a_v_norm_needs_no_other_norm(scene):
    scene(LENGTHS).assert_agrees(*ROWS, v_norm=True)


def test_gates_may_come_without_keys(scene):
    scene([303, 1, 42]).assert_agrees(*ROWS, write_cache=False, gated=True)


def test_a_sink_may_take_nothing_or_everything_and_padding_ignores_its_gate(scene):
    paged, sinks = scene(LENGTHS), torch.tensor([-math.inf, 1e4] * 4)
    qkv = paged.laid_out(paged.qkv(6), gated=True, k_equals_v=False)[0]
    qkv[4] = math.nan
    y, plain = (paged.run(qkv, *ROWS, gated=True, sinks=each)[0] for each in (sinks, None))
    y, plain = y.view(6, 8, 64), plain.view(6, 8, 64)
    assert torch.equal(y[:, ::2], plain[:, ::2])
    assert y[:, 1::2].abs().max() < 1e-20
    assert not y[4].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soft_cap": 0}, "soft_cap is 0"),
        ({"sinks": meta(2)}, r"sinks has shape \[2\]; expected \[6\]"),
        ({"rope_columns": 24}, "rope_columns is 24; expected a multiple of 16 up to .* 64"),
        ({"rope_columns": 80}, "rope_columns is 80"),
        ({"rope_columns": 32, "rope_frequencies": meta(32, dtype=torch.float32)}, r"\[16\]"),
        ({"rope_magnitude": 2, "rope_cos": meta(1, 8), "rope_sin": meta(1, 8)}, "rope_magnitude"),
        ({"gated": True}, r"640 columns; expected \(2 × heads \+ 2 × 2\) × 64"),
        ({"v_norm": True, "write_cache": False}, "v_norm is given"),
        ({"k_equals_v": 1}, "k_equals_v is 1"),
    ],
)
def test_bad_options_are_named(options, message):
    indices = meta(1, dtype=torch.int32), meta(1, 2, dtype=torch.int32)
    with pytest.raises(ArgumentError, match=message):
        gp.ops.attention(meta(1, 640), meta(2, 16, 2, 64), meta(2, 16, 2, 64), *indices, **options)
