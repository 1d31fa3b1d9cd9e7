"""`latent_attention` with a table for each row, against keys and values expanded in float64."""

import math

import pytest
import torch
from support.cards import OTHERS
from support.latent_attention import DEEPSEEK, SMALL, Scene
from support.machine_code import assert_no_spill_or_early_access
from support.ops import (
    LAYOUTS,
    Guarded,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    bf16,
    meta,
)

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.ops.dispatch import steered
from graphpdl.runtime.device import H100, gpu_of
from graphpdl.runtime.jit.program import intercepting

MIXES = {
    "one brief": [127],
    "one long": [9000],
    "one long among short": [3, 40, 5000, 17, 255, 256, 0, 31],
    "more rows than workers": [(37 * row * row) % 300 for row in range(150)],
    "more rows than a launch takes": [row % 41 for row in range(600)],
}
MANY_HEADS = DEEPSEEK | {"heads": 72, "key": 32, "value": 16}
"""Hopper has a kernel of its own for them."""
OPTIONS = {
    "NeoX": lambda: {"rope_theta": 500.0},
    "interleaved": lambda: {"rope_interleaved": True, "kv_norm": bf16(SMALL["rank"]), "scale": 0.1},
    "table": lambda: {"rope_frequencies": torch.rand(8), "rope_magnitude": 1.3},
}
FEW_AND_MANY_HEADS = pytest.mark.parametrize(
    "sizes", [SMALL, MANY_HEADS], ids=["few heads", "many heads"]
)


def padded(lengths):
    return [-1 if row % 7 in (3, 4) else length for row, length in enumerate(lengths)]


@pytest.mark.parametrize("lengths", MIXES.values(), ids=MIXES)
def test_rows_agree_beside_any_neighbours(device, lengths):
    Scene(device, lengths).assert_agrees(list(range(len(lengths))), padded(lengths))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_rope_and_the_norm_agree(device, options):
    Scene(device, [70, 300]).assert_agrees([0, 1], [70, 300], **options())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "lengths"),
    [(16, [128]), (16, [20_000]), (16, [1000, 3] * 32), (40, [700, 64, 2100]), (128, [900, 5])],
    ids=["brief", "long", "many", "40 heads", "128 heads"],
)
def test_deepseeks_sizes_agree(heads, lengths):
    scene = Scene("cuda", lengths, DEEPSEEK | {"heads": heads}, page=64)
    options = {"kv_norm": 1 + bf16(512, scale=0.3), "rope_interleaved": True}
    scene.assert_agrees(list(range(len(lengths))), padded(lengths), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", MIXES.values(), ids=MIXES)
def test_many_heads_agree_beside_any_neighbours(lengths):
    scene = Scene("cuda", lengths, MANY_HEADS, page=7, room=9000 * (len(lengths) == 1))
    scene.assert_agrees(list(range(len(lengths))), padded(lengths))


@pytest.mark.parametrize("page", [1, 7, 256])
def test_any_page_size_agrees(device, page):
    sizes = {"heads": 5, "rank": 128, "rope": 48, "key": 16, "value": 80}
    Scene(device, [300, 33], sizes, page).assert_agrees([0, 1], [300, 33])


@pytest.mark.gpu
@pytest.mark.parametrize("position", [-1, 0, 31, 32, 33, 3071, 3072, 4223, 4224])
def test_a_lone_row_agrees_at_the_ends_of_steps_and_shares(position):
    Scene("cuda", [max(position, 0)], room=4300).assert_agrees([0], [position])


def test_draft_rows_see_each_other(device):
    scene = Scene(device, [600, 190], room=610)
    scene.assert_agrees([0, 1, 0, 0, 1], [602, 191, 600, 601, 190])


def test_a_position_past_the_table_is_padding(device):
    scene = Scene(device, [20, 20])
    y, cache = scene.run(*scene.rows(2), [0, 1], [32, 1 << 40])
    assert not y.any()
    assert torch.equal(cache.view(torch.int16), scene.cache.view(torch.int16))


@FEW_AND_MANY_HEADS
def test_a_nan_stays_in_its_row(device, sizes):
    scene = Scene(device, [40] * 150, sizes)  # So many that rows share a CTA.
    scene.cache[scene.tables[1, 2], 3, 5] = math.nan
    y, _ = scene.run(*scene.rows(150), list(range(150)), [40] * 150)
    assert y[1].isnan().all()
    assert y.isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_change_nothing_and_nothing_else_is_written(device, layout):
    scene = Scene(device, [50, 9])
    arguments = scene.arguments(*scene.rows(2), [0, 1], [50, 9], kv_norm=bf16(80))
    arguments["kv_up"] = arguments["kv_up"].data
    expected = gp.ops.latent_attention(**arguments)
    for name in ("q", "kv", "positions", "block_tables", "kv_up", "kv_norm"):
        arguments[name] = layout(arguments[name])
    arguments["kv_cache"] = LAYOUTS["aligned gaps"](arguments["kv_cache"])
    guarded = Guarded(expected.shape, device, gap=8)
    assert torch.equal(gp.ops.latent_attention(**arguments, out=guarded.out), expected)
    assert guarded.intact()


@pytest.mark.gpu
@FEW_AND_MANY_HEADS
def test_one_graph_follows_the_lengths_and_repeats_its_bits(sizes):
    scene = Scene("cuda", [4000] * 6, sizes)
    arguments = scene.arguments(*scene.rows(6), list(range(6)), [0] * 6)

    def attend(positions):
        return gp.ops.latent_attention(**arguments | {"positions": positions})

    step = gp.wrap(attend)
    for lengths in ([5] * 6, [4000, 1, -1, 2, 3, 90], [3999] * 6, [-1] * 6, [0] * 5 + [3000]):
        positions = torch.tensor(lengths, device="cuda")
        with gp.pdl(True):
            assert all(torch.equal(step(positions), attend(positions)) for _ in range(4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [(DEEPSEEK, [700]), (DEEPSEEK, [700, 40]), (MANY_HEADS, [7000, 40])],
    ids=["one row", "few heads", "many heads"],
)
def test_the_kernels_are_safe_to_start_early(sizes, lengths):
    scene, rows = Scene("cuda", lengths, sizes), list(range(len(lengths)))
    arguments = scene.arguments(*scene.rows(len(rows)), rows, lengths, kv_norm=bf16(512))

    def attend(q):
        return gp.ops.latent_attention(**arguments | {"q": gp.ops.add(q, q)})

    assert_edges_keep_the_bits(attend, arguments["q"])
    is_wide = sizes is MANY_HEADS and gpu_of(arguments["q"].device).is_hopper
    names = f"scaled_add latent_absorb latent_attend{'_wide' * is_wide} latent_project"
    assert_safe_behind_a_slow_producer(names, attend, arguments["q"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "heads", "rows"),
    [(H100, 16, 1), (H100, 128, 64), (OTHERS["8.0"], 128, 64), (OTHERS["12.0"], 16, 1)],
    ids=["Hopper", "Hopper, wide", "8.0", "12.0"],
)
def test_deepseeks_sizes_compile_without_a_spill_or_an_early_access(gpu, heads, rows):
    calls, indices = [], [meta(*shape, dtype=torch.int64) for shape in ([rows], [rows, 64])]
    tensors = meta(rows, heads * 192), meta(rows, 576), meta(64, 64, 576), *indices
    weights = {"kv_up": gp.Weight(meta(heads * 256, 512)), "kv_norm": gp.Weight(meta(512))}
    with steered({}, gpu), intercepting(calls.append):
        gp.ops.latent_attention(*tensors, heads=heads, **weights)
    assert len(calls) == 3
    for call in calls:
        assert_no_spill_or_early_access(call.program, gpu)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 5}, r"q has 144 columns; expected 5 heads × \(key \+ 16\)"),
        ({"kv_up": bf16(96, 80)}, r"kv_up has 96 rows; expected 3 heads × \(32 \+ value\)"),
        ({"kv_up": bf16(240, 96)}, "leaves 0 for the RoPE key"),
        ({"kv_up": bf16(240, 72)}, "kv_up has 72 columns"),
        ({"kv_up": bf16(3, 80, 80)}, r"kv_up has shape \[3, 80, 80\]"),
        ({"kv_up": gp.Weight.quantize(bf16(240, 80))}, "kv_up is float8_e4m3fn; convert it"),
        ({"kv": bf16(1, 80)}, r"kv has shape \[1, 80\]; expected \[1, 96\]"),
        ({"kv_cache": bf16(2, 16, 1, 96)}, r"kv_cache has shape \[2, 16, 1, 96\]"),
        ({"kv_cache": bf16(2, 16, 96).to(torch.float8_e4m3fn)}, "kv_cache is float8_e4m3fn"),
        ({"kv_cache": bf16(2, 16, 99)[..., :96]}, "kv_cache has strides"),
        ({"kv_norm": bf16(96)}, r"kv_norm has shape \[96\]; expected \[80\]"),
        ({"rope_frequencies": torch.rand(16)}, r"expected \[8\]"),
        ({"block_tables": torch.zeros(2, 1).int()}, r"block_tables has shape \[2, 1\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    scene = Scene("cpu", [5])
    with pytest.raises(ArgumentError, match=f"^latent_attention: .*{message}"):
        gp.ops.latent_attention(**scene.arguments(*scene.rows(1), [0], [5]) | change)
