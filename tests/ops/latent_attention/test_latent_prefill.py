"""`latent_attention` with `query_starts`, whose prompts are expanded and whose decodes are not."""

import pytest
import torch
from support.latent_attention import DEEPSEEK, SMALL, Scene
from support.ops import assert_edges_keep_the_bits, bf16, meta

import graphpdl as gp
from graphpdl.ops.latent_attention import heuristics
from graphpdl.runtime.jit.program import intercepting, memory_of

# For each sequence, the tokens in the cache and the new rows.
BATCHES = {
    "a short prompt": [(0, 40)],
    "drafts": [(300, 5), (7, 0), (64, 1), (900, 4)],
    "a prompt": [(0, 300)],
    "a later chunk": [(333, 200)],
    "mixed": [(500, 1), (20, 150), (9, 0), (0, 17), (260, 16), (130, 140)],
    "more slots than a launch takes": [(row, 11 + row % 7) for row in range(45)],
}


def scene_of(device, batch, sizes=SMALL, **options):
    """With each row's sequence and position."""
    room = max(map(sum, batch))
    scene = Scene(device, [cached for cached, _ in batch], sizes, room=room, ragged=True, **options)
    rows = [(s, cached + i) for s, (cached, new) in enumerate(batch) for i in range(new)]
    return scene, *map(list, zip(*rows, strict=True))


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_a_batch_agrees(device, batch):
    scene, *rows = scene_of(device, batch)
    scene.assert_agrees(*rows, kv_norm=1 + bf16(80, scale=0.3), rope_magnitude=1.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page"), [(16, 64), (128, 16)])
def test_deepseeks_sizes_agree(heads, page):
    batch = [(700, 1), (300, 700), (40, 3)]
    scene, *rows = scene_of("cuda", batch, DEEPSEEK | {"heads": heads}, page=page)
    scene.assert_agrees(*rows, kv_norm=1 + bf16(512, scale=0.3), rope_interleaved=True)


@pytest.mark.gpu
def test_heads_agree_when_they_are_expanded_in_passes(monkeypatch):
    monkeypatch.setattr(heuristics, "_LEAST_EXPANDED_BYTES", 0)
    scene, *rows = scene_of("cuda", [(600, 200)], page=7)
    scene.assert_agrees(*rows)


def test_sequences_may_share_pages_of_a_cache_smaller_than_their_tables(device):
    scene, *rows = scene_of(device, [(160, 100), (160, 90)])
    scene.tables[1, :10] = scene.tables[0, :10]
    scene.tables = torch.nn.functional.pad(scene.tables, (0, 50), value=-1)
    scene.assert_agrees(*rows)


@pytest.mark.parametrize("rows", [3, 150])
def test_a_page_out_of_range_spoils_only_its_own_sequence(device, rows):
    scene, sequences, positions = scene_of(device, [(100, rows), (100, rows)])
    q, kv = scene.rows(2 * rows)
    right = scene.attended(
        q, scene.written(kv, sequences, positions, None, {}), sequences, positions, None, {}
    )[:rows]
    scene.tables = torch.nn.functional.pad(scene.tables, (0, 50), value=-1)
    scene.tables[1, [1, 2, 6]] = torch.tensor([-1, 2**31 - 1, len(scene.cache)]).int()
    y, _ = scene.run(q, kv, sequences, positions)
    assert ((y[:rows] - right).norm(dim=1) <= 2**-7 * right.norm(dim=1)).all()


def test_values_wider_than_keys_agree(device):
    scene, *rows = scene_of(device, [(10, 200)], SMALL | {"value": 64})
    scene.assert_agrees(*rows)


@pytest.mark.parametrize("count", [30, 200])
def test_rows_outside_every_sequence_are_padding(device, count):
    scene, sequences, positions = scene_of(device, [(0, count), (50, 8)])
    q, kv = scene.rows(count + 8)
    starts = torch.tensor([2, count, 1], dtype=torch.int32)
    positions[5] = -1
    scene.cache.nan_to_num_()
    y, cache = scene.run(q, kv, sequences, positions, query_starts=starts)
    real = [position if 2 <= row < count else -1 for row, position in enumerate(positions)]
    expected = scene.written(kv, sequences, real, None, {})
    torch.testing.assert_close(cache, expected, rtol=2**-7, atol=1e-3)
    right = scene.attended(q, expected, sequences, real, None, {})
    assert ((y - right).norm(dim=1) <= 2**-7 * right.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.programmatic
def test_the_kernels_are_safe_to_start_early():
    scene, *rows = scene_of("cuda", BATCHES["mixed"])
    arguments = scene.arguments(*scene.rows(len(rows[0])), *rows)

    def attend(q):
        return gp.ops.latent_attention(**arguments | {"q": gp.ops.add(q, q)})

    assert_edges_keep_the_bits(attend, arguments["q"])
    report = gp.check(gp.wrap(attend), arguments["q"])
    assert report.ok, str(report)


def launches_of(rows, sequences, context, cached):
    calls, shapes = [], ([rows], [sequences, context // 64], [sequences + 1])
    indices = [meta(*shape, dtype=torch.int32) for shape in shapes]
    tensors = meta(rows, 128 * 192), meta(rows, 576), meta(cached // 64, 64, 576)
    with intercepting(calls.append):
        gp.ops.latent_attention(*tensors, *indices, kv_up=meta(128 * 256, 512), heads=128)
    return calls


@pytest.mark.parametrize(("sequences", "context"), [(1, 8192), (1, 163_840), (256, 163_840)])
def test_no_temporary_outgrows_both_the_chunk_and_the_cache(sequences, context):
    calls = launches_of(8192, sequences, context, cached=context)
    assert any(call.program.name == "latent_expand" for call in calls)
    largest = max(t.untyped_storage().nbytes() for c in calls for t in memory_of(c.arguments))
    assert largest <= 2 * max(2.1 * 8192 * 128 * 192, context * 576)


def test_a_short_prompt_beside_a_large_cache_takes_few_launches():
    assert len(launches_of(256, 8, 32768, cached=8 * 32768)) == 4
