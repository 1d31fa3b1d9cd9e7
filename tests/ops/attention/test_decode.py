"""How a call with a table for each row shares its work, whatever the lengths."""

import pytest
import torch
from support.attention import FP8, Scene
from support.ops import meta

import graphpdl as gp
from graphpdl.runtime.jit.program import intercepting, memory_of

MIXES = {
    "one long among short": [3, 40, 9000, 17, 255, 256, 0, 31],
    "several split": [700, 2100, 1500, 16, 2100],
    "more rows than workers": [(37 * row * row) % 300 for row in range(64)],
    "many rows": [(53 * row) % 200 for row in range(150)],
    "more rows than a launch takes": [row % 41 for row in range(600)],
}


def padded(lengths):
    return [-1 if row % 7 in (3, 4) else length for row, length in enumerate(lengths)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("lengths", MIXES.values(), ids=MIXES)
def test_rows_agree_beside_any_neighbours(device, lengths, dtype):
    scene = Scene(device, lengths, heads=8, kv_heads=4, dtype=dtype)
    scene.assert_agrees(list(range(len(lengths))), padded(lengths))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(8, 1, 128), (40, 2, 128), (8, 1, 256), (140, 140, 16)]
)
def test_a_long_row_agrees_when_it_is_split_over_the_whole_gpu(device, heads, kv_heads, size):
    length = 20_000 if kv_heads < 4 else 900
    Scene(device, [length], heads, kv_heads, size).assert_agrees([0], [length])


def test_a_split_row_keeps_to_its_window(device):
    scene = Scene(device, [6000, 100])
    scene.forget(0, 6001 - 2500)
    scene.assert_agrees([0, 1], [6000, 100], window=2500)


def test_draft_rows_see_each_other_when_their_context_is_split(device):
    Scene(device, [3000, 1990], room=3100).assert_agrees(
        [0, 1, 0, 0, 1], [3002, 1991, 3000, 3001, 1990]
    )


@pytest.mark.gpu
def test_one_graph_follows_the_lengths_and_repeats_its_bits():
    scene = Scene("cuda", [4000] * 6)
    caches, tables, qkv = scene.caches.cuda(), scene.tables.cuda(), scene.qkv(6).cuda()

    def attend(positions):
        return gp.ops.attention(qkv, *caches, positions, tables)

    step = gp.wrap(attend)
    for lengths in ([5] * 6, [4000, 1, -1, 2, 3, 90], [3999] * 6, [-1] * 6, [0, 0, 0, 0, 0, 3000]):
        positions = torch.tensor(lengths, device="cuda")
        expected = attend(positions)
        assert all(torch.equal(step(positions), expected) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.programmatic
@pytest.mark.parametrize("lengths", [[3000], [3000, 20, 700], [200] * 70])
def test_wrong_guesses_before_the_wait_change_no_bit(lengths):
    scene = Scene("cuda", lengths)
    k_cache, v_cache = scene.caches.nan_to_num().cuda()
    step = gp.wrap(lambda qkv, at, tables: gp.ops.attention(qkv, k_cache, v_cache, at, tables))
    arguments = scene.qkv(len(lengths)), torch.tensor(lengths), scene.tables
    report = gp.check(step, *(tensor.cuda() for tensor in arguments))
    assert report.ok, report.findings


def test_the_workspace_does_not_grow_with_the_rows_or_the_context():
    def workspace(rows, blocks):
        calls, caches = [], [meta(64, 16, 8, 128) for _ in range(2)]
        indices = meta(rows, dtype=torch.int64), meta(rows, blocks, dtype=torch.int32)
        with intercepting(calls.append):
            gp.ops.attention(meta(rows, 48 * 128), *caches, *indices)
        tensors = memory_of(calls[-1].arguments)
        return sum(each.nbytes for each in tensors if each.dtype == torch.float32)

    assert 0 < workspace(16, 256) == workspace(4096, 65536) < 1 << 20


@pytest.mark.parametrize(("kv_heads", "blocks"), [(8, 2), (8, 64), (4, 2048), (1, 64), (3, 512)])
def test_no_number_of_rows_needs_a_kernel_that_the_powers_of_two_do_not(kv_heads, blocks):
    def programs(counts):
        calls, caches = [], [meta(64, 64, kv_heads, 128) for _ in range(2)]
        with intercepting(calls.append):
            for rows in counts:
                indices = meta(rows, dtype=torch.int64), meta(rows, blocks, dtype=torch.int64)
                gp.ops.attention(meta(rows, 6 * kv_heads * 128), *caches, *indices)
        return {call.program for call in calls}

    assert programs([*range(1, 140), 300, 1000]) <= programs(1 << n for n in range(10))
