import math

import pytest
import torch
from support.attention import Scene
from support.ops import bf16

import graphpdl as gp
from graphpdl.errors import ArgumentError

LLAMA3 = {"rope_theta": 5e5, "rope_factor": 32.0, "rope_original_context": 64}


@pytest.mark.parametrize("position", [0, 1, 15, 16, 127, 128, 129, 300, 1023, 1024, 5000])
def test_one_row_agrees_at_any_length_of_context(device, position):
    Scene(device, [position], room=5001).assert_agrees([0], [position], **LLAMA3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page"),
    [(9, 3, 64, 16), (32, 4, 128, 32), (4, 4, 16, 1), (14, 2, 80, 5), (12, 1, 256, 256)],
)
def test_any_grouping_head_size_and_block_size_agree(device, heads, kv_heads, size, page):
    lengths = [300, 0, 41]
    Scene(device, lengths, heads, kv_heads, size, page).assert_agrees([0, 1, 2], lengths)


@pytest.mark.parametrize("names", [("q_norm",), ("k_norm",), ("q_norm", "k_norm")])
def test_heads_are_normalised_before_they_are_rotated(device, names):
    gains = {name: 1 + bf16(128) / 4 for name in names}
    Scene(device, [70], size=128).assert_agrees([0], [70], scale=0.05, **gains)


@pytest.mark.parametrize("rows", [2, 40, 64, 65, 200])
def test_rows_of_one_sequence_see_each_other_causally(device, rows):
    positions = (torch.randperm(rows) + 23).tolist()
    Scene(device, [23], room=300).assert_agrees([0] * rows, positions, k_norm=1 + bf16(64) / 4)


def test_a_batch_may_mix_prompts_decoding_and_padding(device):
    scene = Scene(device, [5, 90, 0], room=128)
    scene.assert_agrees([0, 1, 0, 2, 1, 0, 2], [5, 90, 6, 0, -1, 7, 1])


@pytest.mark.parametrize("position", [-1, -7, 48, 2**40])
def test_padding_and_positions_past_the_table_write_nothing_and_give_zeros(device, position):
    scene = Scene(device, [40])
    y, caches = scene.run(scene.qkv(1).fill_(math.nan), [0], [position])
    assert not y.any()
    assert torch.equal(caches.view(torch.int16), scene.caches.view(torch.int16))


@pytest.mark.parametrize("block", [-1, 3, 2**31 - 1])
def test_a_block_id_out_of_range_is_never_written(device, block):
    scene = Scene(device, [40])
    scene.tables[0, 2] = block
    _, caches = scene.run(scene.qkv(1), [0], [40])
    assert torch.equal(caches.view(torch.int16), scene.caches.view(torch.int16))


def test_interleaved_caches_and_strided_arguments_give_the_same_bits(device):
    scene = Scene(device, [50, 20])
    qkv = scene.qkv(2)
    expected, expected_caches = scene.run(qkv, [0, 1], [50, 20])
    both = scene.caches.transpose(0, 1).contiguous().to(device)
    wide = torch.cat([bf16(2, 3), qkv], dim=1).to(device)
    positions = torch.tensor([50, 0, 20], dtype=torch.int32, device=device)[::2]
    tables = scene.tables.long().to(device)
    y = gp.ops.attention(wide[:, 3:], both[:, 0], both[:, 1], positions, tables)
    assert torch.equal(y.cpu(), expected)
    torch.testing.assert_close(both.transpose(0, 1).cpu(), expected_caches, equal_nan=True)


def test_no_rows_give_no_rows(device):
    scene = Scene(device, [3])
    nothing = torch.zeros(0, 1, dtype=torch.int32, device=device)
    y = gp.ops.attention(scene.qkv(0).to(device), *scene.caches.to(device), nothing[:, 0], nothing)
    assert y.shape == (0, 8 * 64)


@pytest.mark.gpu
@pytest.mark.programmatic
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_a_slow_producer_changes_no_bit(rows):
    scene = Scene("cuda", [200], room=300)
    k_cache, v_cache = scene.caches.nan_to_num().cuda()
    step = gp.wrap(lambda qkv, at, tables: gp.ops.attention(qkv, k_cache, v_cache, at, tables))
    arguments = scene.qkv(rows), torch.arange(rows) + 200, scene.tables.repeat(rows, 1)
    report = gp.check(step, *(tensor.cuda() for tensor in arguments))
    assert report.ok, report.findings
    assert set(report.passed) == {"attention", *["attention_write"] * (rows > 64)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": bf16(1, 700)}, r"qkv has 700 columns; expected \(heads \+ 2 × 2\) × 64"),
        ({"qkv": bf16(1, 7 * 64)}, "heads a multiple of the caches' 2 kv heads"),
        ({"v_cache": bf16(2, 16, 2, 64)}, r"v_cache has shape \[2, 16, 2, 64\]"),
        ({"v_cache": bf16(1, 2, 16, 64).transpose(1, 2)}, "v_cache has strides"),
        ({"k_cache": bf16(1, 4, 1, 24), "v_cache": bf16(1, 4, 1, 24)}, "head size 24"),
        ({"positions": torch.zeros(1)}, "positions is float32; convert it to int32 or int64"),
        ({"block_tables": torch.zeros(2, 1).int()}, r"block_tables has shape \[2, 1\]"),
        ({"q_norm": bf16(32)}, r"q_norm has shape \[32\]; expected \[64\]"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"rope_high_freq_factor": 1}, "expected more than rope_low_freq_factor"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = {
        "qkv": bf16(1, 12 * 64),
        "k_cache": bf16(1, 16, 2, 64),
        "v_cache": bf16(1, 16, 2, 64),
        "positions": torch.zeros(1).int(),
        "block_tables": torch.zeros(1, 1).int(),
    }
    with pytest.raises(ArgumentError, match=message):
        gp.ops.attention(**good | change)
