import pytest
import torch
from support.ops import (
    LAYOUTS,
    RATIOS,
    Guarded,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    bf16,
)
from support.outliers import same_bits, spiked

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.runtime.jit.program import Call, intercepting
from graphpdl.runtime.launches import recording


@pytest.mark.parametrize("columns", [1, 576, 1001, 14336])
def test_rows_are_copied_and_stay_inside_the_output(device, columns):
    table = gp.Weight(bf16(50, columns, device=device))
    for shape in [(), (0,), (1,), (33,), (300,), (2, 5)]:
        ids, guarded = (
            torch.randint(50, shape).to(device),
            Guarded((*shape, columns), device, gap=8),
        )
        assert gp.ops.embedding(ids, table, out=guarded.out) is guarded.out
        assert torch.equal(guarded.out, table.data[ids]), shape
        assert guarded.intact(), shape


@pytest.mark.parametrize("columns", [32, 576, 40960])
def test_a_lossless_table_gives_its_own_bits(device, columns):
    """In the widest, a row has more exceptions than a CTA has threads."""
    matrix = spiked(9, columns, count=columns // 64 + 2)
    matrix[4, -columns // 32 :] = torch.inf
    table = gp.Weight.quantize(matrix.to(device), "lossless")
    assert table.dtype == torch.uint8
    ids, guarded = torch.arange(-1, 11).view(2, 6), Guarded((2, 6, columns), device, gap=8)
    expected = torch.cat([torch.zeros_like(matrix[:1]), matrix, torch.zeros_like(matrix[:2])])
    gp.ops.embedding(ids.int().to(device), table, out=guarded.out)
    assert same_bits(guarded.out, expected.view(2, 6, columns))
    assert guarded.intact()
    assert same_bits(gp.ops.embedding(torch.tensor(4, device=device), table), matrix[4])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_id_out_of_range_gives_zeros(device, dtype):
    table = torch.full((52, 576), torch.nan, dtype=torch.bfloat16, device=device)[1:-1]
    table[7] = 1
    limits = torch.iinfo(dtype)
    ids = [7, -1, 50, limits.min, limits.max, limits.min + 7]  # The last is 7 in its low bits.
    y = gp.ops.embedding(torch.tensor(ids, dtype=dtype, device=device), table)
    assert (y[0] == 1).all()
    assert (y[1:] == 0).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_may_have_any_layout(device, layout):
    lay_out, table = LAYOUTS[layout], bf16(50, 576, device=device)
    ids, out = torch.randint(50, (2, 3)).to(device), lay_out(bf16(2, 3, 576, device=device))
    assert torch.equal(gp.ops.embedding(lay_out(ids), lay_out(table), out=out), table[ids])


def test_out_may_be_the_table_itself(device):
    table, ids = bf16(3000, 576, device=device), torch.randperm(3000).to(device)
    expected = table[ids]
    assert torch.equal(gp.ops.embedding(ids, table, out=table), expected)


def test_scheduling_changes_no_bit(device):
    table, ids = bf16(50, 576, device=device), torch.randint(50, (3,)).to(device)
    with gp.pdl(True):
        for ratio in RATIOS:
            assert torch.equal(gp.ops.embedding(ids, table, overlap_ratio=ratio), table[ids])


def test_only_the_rows_read_count_as_weight_bytes():
    table, ids = bf16(1000, 64, device="meta"), torch.zeros(3, dtype=torch.int32, device="meta")
    with recording() as launches:
        gp.ops.embedding(ids, gp.Weight(table))
        gp.ops.embedding(ids, table)
        gp.ops.embedding(ids, gp.Weight.quantize(table, "lossless"))
        with intercepting(Call.launch):
            gp.ops.embedding(ids, gp.Weight(table))
    assert [launch.weight_bytes for launch in launches] == [3 * 128, 0, 3 * 96, 3 * 128]


def test_torch_compile_traces_through_it():
    table, ids = gp.Weight(bf16(50, 16)), torch.randint(50, (2, 3))
    function = torch.compile(gp.ops.embedding, backend="aot_eager", fullgraph=True)
    assert torch.equal(function(ids, table), table.data[ids])


@pytest.mark.gpu
def test_a_table_may_have_more_elements_than_32_bits_count():
    table = torch.empty(2**31 // 14336 + 2, 14336, dtype=torch.bfloat16, device="cuda")
    table[-1] = bf16(14336, device="cuda")
    ids = torch.tensor(len(table) - 1, device="cuda")
    assert torch.equal(gp.ops.embedding(ids, table), table[-1])


@pytest.mark.gpu
def test_a_chain_of_lookups_and_choices_keeps_its_bits_with_programmatic_edges():
    table = gp.Weight(bf16(576, 576, device="cuda"))

    def chain(ids):
        for _ in range(4):
            ids = gp.ops.sample(gp.ops.embedding(ids, table))
        return ids

    assert_edges_keep_the_bits(chain, torch.arange(33, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [gp.Weight, torch.clone, lambda t: gp.Weight.quantize(t, "lossless")]
)
def test_a_slow_producer_changes_nothing(kind):
    table, ids = kind(bf16(50, 576, device="cuda")), torch.arange(3, device="cuda")
    assert_safe_behind_a_slow_producer("embedding", lambda i: gp.ops.embedding(i + 1, table), ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [1]}, "ids is a list"),
        ({"ids": torch.ones(2)}, "ids is float32; convert it to int32 or int64"),
        ({"table": gp.Weight.quantize(bf16(4, 16))}, "table is float8_e4m3fn"),
        ({"table": gp.Weight.quantize(bf16(4, 32), "int4")}, "table is uint8"),
        ({"table": bf16(16)}, r"table has shape \[16\]; expected \[vocab, hidden\]"),
        ({"table": bf16(0, 16)}, "at least one row"),
        ({"out": bf16(16)}, r"out has shape \[16\]; expected \[2, 16\]"),
        ({"overlap_ratio": -0.5}, "overlap_ratio is -0.5"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=f"^embedding: .*{message}"):
        gp.ops.embedding(**{"ids": torch.arange(2), "table": bf16(4, 16), **change})
