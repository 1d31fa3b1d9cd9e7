"""`attention` at the edges: bad pages, junk in padding and workspaces, and large offsets."""

import math
from functools import partial

import pytest
import torch
from support.attention import FP8, Scene
from support.ops import bf16

import graphpdl as gp
from graphpdl.runtime.jit.program import intercepting
from graphpdl.runtime.launches import recording

FORMS = pytest.mark.parametrize("ragged", [False, True], ids=["by_row", "ragged"])


@pytest.fixture(params=[False, True], ids=["by_row", "ragged"])
def scene(request, device):
    return partial(Scene, device, ragged=request.param)


def test_a_page_out_of_range_spares_the_rows_before_it(scene):
    paged = scene([14], room=40)
    paged.caches = torch.cat([torch.full_like(paged.caches[:, :1], math.nan), paged.caches], dim=1)
    paged.tables += 1
    call = paged.qkv(4), [0] * 4, [14, 15, 16, 17]
    expected, _ = paged.run(*call)
    paged.tables[0, 1] = -1
    y, _ = paged.run(*call)
    assert torch.equal(y[:2], expected[:2])


@pytest.mark.parametrize("padding", [[0, 0], [-1, -1], [2, 6], [0, 5]], ids=str)
def test_the_sequences_end_where_query_starts_descends(device, padding):
    paged = Scene(device, [5, 20, 7, 9], room=32, ragged=True)
    call = paged.qkv(6), [0, 0, 0, 1, 2, 3], [5, 6, 7, 20, 7, 9]
    (y, caches), (expected, its_caches) = (
        paged.run(*call, query_starts=torch.tensor([0, 3, 4, *tail], device=device))
        for tail in (padding, [4, 4])
    )
    assert y[:4].any(1).all()
    assert not y[4:].any()
    assert torch.equal(y, expected)
    assert torch.equal(caches.view(torch.int16), its_caches.view(torch.int16))


def test_rows_that_take_several_launches_are_all_written_first():
    with torch.device("meta"), recording() as record:
        caches = torch.empty(2, 8, 1024, 2, 64, dtype=torch.bfloat16)
        indices = torch.empty(40, dtype=torch.int32), torch.empty(40, 2**20, dtype=torch.int32)
        gp.ops.attention(torch.empty(40, 12 * 64, dtype=torch.bfloat16), *caches, *indices)
    assert [launch.program.name for launch in record] == ["attention_write"] + 3 * ["attention"]


def test_a_page_id_is_not_cut_to_32_bits(scene):
    paged = scene([40])
    paged.tables = paged.tables.long() + 2**32
    _, caches = paged.run(paged.qkv(1), [0], [40])
    assert torch.equal(caches.view(torch.int16), paged.caches.view(torch.int16))


def test_the_pages_before_a_window_may_be_freed(scene):
    paged = scene([300], room=400)
    call = paged.qkv(3), [0] * 3, [300, 301, 302]
    expected, _ = paged.run(*call, window=37)
    paged.forget(0, 301 - 37)
    paged.tables[0, : (301 - 37) // paged.page] = -1
    assert torch.equal(paged.run(*call, window=37)[0], expected)


def test_what_a_padding_row_holds_changes_no_bit(scene):
    paged = scene([3000], room=3100)
    qkv, places = paged.qkv(3), ([0] * 3, [3000, -1, 3001])
    expected, _ = paged.run(qkv, *places)
    for junk in (300 * qkv[1], math.inf, math.nan):
        qkv[1] = junk
        assert torch.equal(paged.run(qkv, *places)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_row_agrees_though_late_scores_dwarf_the_first(device, dtype):
    Scene(device, [20_000], dtype=dtype).assert_agrees([0], [20_000], rope=False, scale=2.0)


def test_a_static_cache_is_one_page_for_each_sequence(scene):
    """In prefill one box then holds a step, so one CTA of a pair has nothing to load."""
    paged = scene([600], room=760, page=768, layout="head-major")
    paged.assert_agrees([0] * 160, list(range(600, 760)))


@pytest.mark.gpu
@FORMS
def test_what_the_workspaces_held_changes_no_bit(ragged):
    lengths = [3, 40, 9000, 17, 255, 256, 0, 2100]
    paged, spoilt = Scene("cuda", lengths, ragged=ragged), set()
    call = paged.qkv(len(lengths)), list(range(len(lengths))), lengths

    def spoil(launch):
        for name, value in zip(launch.program.parameter_names, launch.arguments, strict=True):
            if name in {"partials", "tickets", "plan"} - spoilt and value is not None:
                value.view(torch.uint8).fill_(0xFF)
                spoilt.add(name)
        launch.launch()

    expected, _ = paged.run(*call)
    with intercepting(spoil):
        y, _ = paged.run(*call)
    assert spoilt == {"partials", "plan" if ragged else "tickets"}
    assert torch.equal(y, expected)


@pytest.mark.gpu
@FORMS
def test_pages_more_than_32_bits_of_elements_apart_give_the_same_bits(ragged):
    near = bf16(2, 3, 16, 2, 64).cuda()
    memory = torch.empty(2**32 + near.numel(), dtype=torch.bfloat16, device="cuda")
    far = memory.as_strided(near.shape, (2048, 2**31, 128, 64, 1)).copy_(near)
    tables = torch.tensor([[1, 0, 2]] * (1 if ragged else 2), dtype=torch.int32, device="cuda")
    starts = torch.tensor([0, 2], device="cuda") if ragged else None
    qkv, positions = bf16(2, 12 * 64).cuda(), torch.tensor([40, 41], device="cuda")
    y, expected = (gp.ops.attention(qkv, *each, positions, tables, starts) for each in (far, near))
    assert torch.equal(y, expected)
    assert torch.equal(far, near)


@pytest.mark.gpu
@FORMS
def test_a_window_at_the_end_of_the_longest_table_agrees_with_one_at_its_start(ragged):
    caches, qkv = bf16(2, 16, 16, 2, 64).cuda(), bf16(1, 12 * 64).cuda()
    starts = torch.tensor([0, 1], device="cuda") if ragged else None

    def attend(pages):
        tables = torch.full((1, pages), -1, dtype=torch.int32, device="cuda")
        tables[0, -16:] = torch.arange(16)
        positions = torch.tensor([16 * pages - 1], device="cuda")
        return gp.ops.attention(qkv, *caches.clone(), positions, tables, starts, 200, rope=False)

    assert torch.equal(attend(2**26), attend(16))
