"""`attention` with `query_starts`."""

import math

import pytest
import torch
from support.attention import FP8, LAYOUTS, Scene
from support.ops import bf16

import graphpdl as gp

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])


def batch(device, spans, **options):
    """A scene with its rows' sequences and positions, from each sequence's (cached, new) tokens."""
    room = max(cached + new for cached, new in spans)
    scene = Scene(device, [cached for cached, _ in spans], room=room, ragged=True, **options)
    rows = [(i, cached + row) for i, (cached, new) in enumerate(spans) for row in range(new)]
    return scene, *map(list, zip(*rows, strict=True))


def assert_agrees(device, spans, scene_options=None, **options):
    scene, sequences, positions = batch(device, spans, **scene_options or {})
    scene.assert_agrees(sequences, positions, **options)


MIXED = [(0, 70), (700, 1), (5, 0), (130, 5), (0, 1), (255, 34)]
BATCHES = {
    "one token": [(0, 1)],
    "a prompt": [(0, 700)],
    "a chunk after a long prefix": [(5000, 40)],
    "draft rows": [(900 + 37 * i, 5) for i in range(6)],
    "a long decode among short prompts": [(0, 9), (6000, 1), (0, 17), (0, 16)],
    "many decodes": [(i % 7 * 10, int(i % 11 > 0)) for i in range(300)],
    "everything": MIXED,
}


@DTYPES
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_agrees(device, name, dtype):
    assert_agrees(device, BATCHES[name], {"size": 128, "page": 64, "dtype": dtype})


@pytest.mark.gpu
@DTYPES
def test_a_cta_may_take_many_tiles_of_one_step_or_a_few(dtype):
    """The portable kernel's loads then run several tiles ahead of its products."""
    assert_agrees("cuda", [(130 * (i % 37 == 0) + i % 5, 1) for i in range(700)], {"dtype": dtype})


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page", "dtype"),
    [
        (9, 3, 64, 16, torch.bfloat16),
        (4, 4, 16, 1, torch.bfloat16),
        (14, 2, 80, 5, FP8),
        (12, 1, 256, 256, torch.bfloat16),
        (4, 2, 208, 6, FP8),
        (130, 1, 32, 48, torch.bfloat16),
        (8, 1, 176, 32, torch.bfloat16),
    ],
)
def test_any_grouping_head_size_and_block_size_agree(device, heads, kv_heads, size, page, dtype):
    shape = {"heads": heads, "kv_heads": kv_heads, "size": size, "page": page, "dtype": dtype}
    assert_agrees(device, MIXED, shape, q_norm=1 + bf16(size) / 4)


@DTYPES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_caches_agrees(device, layout, dtype):
    assert_agrees(device, MIXED, {"layout": layout, "dtype": dtype})


def test_each_kv_head_of_an_fp8_cache_has_its_scales(device):
    scales = {"k_scale": torch.tensor([0.5, -1.5]), "v_scale": torch.tensor([0.03, 2.0])}
    assert_agrees(device, MIXED, {"dtype": FP8}, **scales)


@pytest.mark.parametrize(
    "options",
    [
        {"rope": False},
        {"rope_frequencies": torch.linspace(0.5, 0, 32)},
        {"rope_theta": 5e5, "rope_factor": 32.0, "rope_original_context": 64},
        {"k_norm": torch.linspace(0.5, 2, 64).bfloat16()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_heads_are_made_as_without_query_starts(device, options):
    assert_agrees(device, MIXED, **options)


def test_queries_alone_attend_to_what_is_cached(device):
    scene = Scene(device, [400, 50], ragged=True)
    scene.assert_agrees([0] * 40 + [1], [*range(360, 400), 20], write_cache=False)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize(("page", "window"), [(64, None), (16, 1000)])
def test_a_large_chunk_agrees_though_late_scores_dwarf_the_first(page, window, dtype):
    """Only here has each CTA several tiles, of many steps."""
    rows, context, heads, kv_heads, size = 1500, 4096, 32, 8, 128
    q, (k, v) = bf16(rows, heads, size).cuda(), bf16(2, context, kv_heads, size).cuda()
    k[[700, 2900, 3500]] *= torch.tensor([8, 20, 90], device="cuda")[:, None, None]
    k, v = k.to(dtype), v.to(dtype)
    slots = torch.arange(context, device="cuda")
    caches = (each.unflatten(0, (-1, page)) for each in (k, v))
    indices = slots[-rows:], slots[None, : context // page], torch.tensor([0, rows]).cuda()
    y = gp.ops.attention(q.flatten(1), *caches, *indices, window, rope=False, write_cache=False)

    ages = slots[-rows:, None] - slots
    hidden = (ages < 0) | (ages >= (window or context))
    for head, result in enumerate(y.view(q.shape).unbind(1)):
        keys, values = (each[:, head * kv_heads // heads].double() for each in (k, v))
        scores = (q[:, head].double() @ keys.T * size**-0.5).masked_fill(hidden, -math.inf)
        right = scores.softmax(1) @ values
        # Shares and results are rounded to bf16, which is up to 2⁻⁸ each.
        assert ((result - right).norm(dim=1) <= 2**-7 * right.norm(dim=1)).all()


@DTYPES
@pytest.mark.parametrize("window", [1, 7, 128, 300])
def test_a_window_hides_the_nan_before_it(device, window, dtype):
    scene, sequences, positions = batch(device, [(1000, 200), (0, 150), (515, 1)], dtype=dtype)
    scene.forget(0, 1001 - window), scene.forget(2, 516 - window)
    scene.assert_agrees(sequences, positions, window=window)


@DTYPES
def test_rows_keep_their_own_positions_and_nan_between_their_windows_is_hidden(device, dtype):
    scene, positions, window = Scene(device, [900], ragged=True), [890, 3, -1, 400, 421, 130], 20
    unseen = torch.tensor(
        [t for t in range(900) if all(not 0 <= p - t < window for p in positions)]
    )
    scene.caches[:, scene.tables[0, unseen // scene.page], unseen % scene.page] = math.nan
    scene.caches = scene.caches.to(dtype)
    scene.assert_agrees([0] * 6, positions, window=window, write_cache=False)


def test_rows_may_come_in_any_order_with_padding_among_them(device):
    positions = (torch.randperm(200) + 23).tolist()
    positions[10:10], positions[100:100] = [-1] * 3, [-1] * 70
    Scene(device, [23], room=300, ragged=True).assert_agrees([0] * len(positions), positions)


@pytest.mark.parametrize("starts", [[2, 5, 5], [0, 0, 0], [8, 8, 8]])
def test_rows_of_no_sequence_give_zeros(device, starts):
    scene = Scene(device, [40, 40], ragged=True)
    qkv, out = scene.qkv(8, write_cache=False), torch.full((8, 8 * 64), math.nan).bfloat16()
    options = {"query_starts": torch.tensor(starts), "out": out, "write_cache": False}
    y, _ = scene.run(qkv, [0] * 8, [30] * 8, **options)
    assert y.isfinite().all()
    assert y.any(1).tolist() == [starts[0] <= row < starts[-1] for row in range(8)]


def test_the_widths_of_the_indices_change_no_bit(device):
    scene, sequences, positions = batch(device, MIXED)
    qkv, starts = scene.qkv(len(positions)), torch.tensor([0] + [new for _, new in MIXED]).cumsum(0)
    expected, _ = scene.run(qkv, sequences, positions)
    scene.tables = scene.tables.long()
    y, _ = scene.run(qkv, sequences, positions, query_starts=starts.int())
    assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 50])
def test_indices_out_of_order_or_range_write_nothing_out_of_bounds(window):
    memory = torch.zeros(2, 10, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
    out = torch.zeros(302, 8 * 64, dtype=torch.bfloat16, device="cuda")

    def indices(shape, most):
        wild = torch.tensor([-(2**40), -1, 2**31 - 1, 2**31, 2**32 + 1])[torch.randint(5, shape)]
        return torch.randint(most, shape).where(torch.rand(shape) < 0.8, wild).cuda()

    for turn in range(50):
        starts = indices((7,), 320)
        starts[: turn // 6] = starts[: turn // 6].sort().values  # A descent ends the sequences.
        arguments = indices((300,), 700), indices((6, 40), 8), starts, window
        gp.ops.attention(bf16(300, 12 * 64).cuda(), *memory[:, 1:-1], *arguments, out=out[1:-1])
        assert out.isfinite().all()
    assert memory.any()
    assert out.any()
    assert not out[[0, -1]].any()
    assert not memory[:, [0, -1]].any()


@pytest.mark.gpu
def test_a_replay_follows_new_sequences_and_gives_the_bits_of_a_call():
    caches, tables = bf16(2, 4 * 200, 16, 2, 64).cuda(), torch.randperm(800).view(4, -1).cuda()

    def attend(qkv, positions, starts):
        return gp.ops.attention(qkv, *caches, positions, tables, starts)

    step = gp.wrap(attend)
    for _ in range(8):
        starts = torch.randint(97, (5,)).sort().values
        arguments = bf16(96, 12 * 64), torch.randint(3000, ()) + torch.arange(96), starts
        arguments = [tensor.cuda() for tensor in arguments]
        with gp.pdl(True):
            assert torch.equal(step(*arguments), attend(*arguments))


@pytest.mark.gpu
@pytest.mark.programmatic
@DTYPES
def test_a_slow_producer_changes_no_bit(dtype):
    scene, _, positions = batch("cuda", [(2000, 5), (0, 65)])
    k_cache, v_cache = scene.caches.nan_to_num().to("cuda", dtype)
    step = gp.wrap(lambda qkv, *indices: gp.ops.attention(qkv, k_cache, v_cache, *indices))
    arguments = scene.qkv(70), torch.tensor(positions), scene.tables, torch.tensor([0, 5, 70])
    report = gp.check(step, *(tensor.cuda() for tensor in arguments))
    assert report.ok, report.findings
    assert set(report.passed) == {"attention_write", "attention_prefill", "attention_merge"}
