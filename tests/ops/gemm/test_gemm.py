import itertools

import pytest
import torch
from support.ops import RATIOS, Guarded, assert_safe_behind_a_slow_producer, bf16
from support.products import FP8, activated, assert_rounds_to, group_ids, product, scaled

import graphpdl as gp
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import Fp8
from graphpdl.ops import gemm
from graphpdl.ops.epilogue import ACTIVATIONS, IDENTITY, Epilogue
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime import launches
from graphpdl.runtime.inspect import sass

pytestmark = pytest.mark.hopper

PRECISIONS = pytest.mark.parametrize("precision", ["fp8", "bf16"])
SWIGLU = ACTIVATIONS["swiglu"]
CUDA = torch.device("cuda", 0)


def operands(precision, left, right, device, scale_rows=128):
    """Activations and a Weight, and both in float64."""
    if precision == "bf16":
        a, b = (torch.randn(shape, device=device).bfloat16() for shape in (left, right))
        return Plain(a), gp.Weight(b), a.double(), b.double()
    *a, exact_a = scaled(*left, device=device)
    *b, exact_b = scaled(*right, device=device, scale_rows=scale_rows)
    return Fp8(*a), gp.Weight(*b), exact_a, exact_b


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_groups_are_right(y, before, ids, exact_a, exact_b, swiglu=False):
    for group, matrix in enumerate(exact_b):
        expected = product(exact_a[ids == group], matrix)
        assert_rounds_to(y[ids == group], *activated("swiglu", *expected) if swiglu else expected)
    none = (ids < 0) | (ids >= len(exact_b))
    assert torch.equal(y[none], before[none])


def assert_masked_is_right(y, before, counts, exact_a, exact_b):
    kept = torch.arange(y.shape[1], device=y.device) < counts[:, None]
    assert_rounds_to(y[kept], *(part[kept] for part in product(exact_a, exact_b)))
    assert torch.equal(y[~kept], before[~kept])


@PRECISIONS
@pytest.mark.parametrize("shape", [(1, 1, 16), (63, 1000, 592), (130, 1001, 208), (300, 72, 4096)])
def test_dense_sizes_need_not_fill_a_tile(device, precision, shape):
    tokens, rows, columns = shape
    a, weight, *exact = operands(precision, (tokens, columns), (rows, columns), device)
    guarded = Guarded((tokens, rows), device, gap=8)
    assert_rounds_to(gemm.dense(a, weight, out=guarded.out), *product(*exact))
    assert guarded.intact()


@pytest.mark.gpu
@PRECISIONS
@pytest.mark.parametrize(
    "shape",
    [
        *((64, 2048, 8192), (64, 3072, 2048), (48, 50000, 256), (128, 2112, 7168)),
        *((128, 7168, 2048), (512, 4096, 1024), (2900, 7168, 400), (4096, 2112, 640)),
    ],
    ids=str,
)
@pytest.mark.parametrize("fused", [False, True], ids=["bare", "fused"])
def test_every_kind_of_tiling_is_right(precision, shape, fused):
    tokens, rows, columns = shape
    a, weight, *exact = operands(precision, (tokens, columns), (rows, columns), CUDA)
    value, slack = product(*exact)
    epilogue = Epilogue()
    if fused:
        factors, bias = torch.rand(tokens, 1, device=CUDA), bf16(rows, device=CUDA)
        residual = bf16(tokens, rows // 2, device=CUDA)
        value, slack = activated("swiglu", value * factors + bias, slack * factors)
        value, epilogue = value + residual, Epilogue(SWIGLU, bias, residual, factors[:, 0])
    y = gemm.dense(a, weight, epilogue)
    assert_rounds_to(y, value, slack)
    assert torch.equal(gemm.dense(a, weight, epilogue), y)


@pytest.mark.parametrize("swiglu", [False, True], ids=["plain", "swiglu"])
@pytest.mark.parametrize("scales", [(128, 3), (32, 3), (4, 3), (1, 3), (1, 1), (400, 1)], ids=str)
def test_scales_may_be_per_block_finer_per_row_or_per_expert(device, scales, swiglu):
    scale_rows, across = scales
    *a, exact_a = scaled(192, 384, device=device)
    values, grid, exact_b = scaled(3, 400, 384, device=device, scale_rows=scale_rows)
    weight = gp.Weight(values, grid[..., :across])
    if across == 1:
        exact_b = values.float().double() * grid[..., :1]
    ids = group_ids([64, 5, 40], 64, device)
    before = bf16(192, 200 if swiglu else 400, device=device)
    y = gemm.contiguous(
        Fp8(*a), weight, ids, 64, Epilogue(SWIGLU if swiglu else IDENTITY), out=before.clone()
    )
    assert_groups_are_right(y, before, ids, exact_a, exact_b, swiglu)


@PRECISIONS
@pytest.mark.parametrize("alignment", [64, 128])
@pytest.mark.parametrize(
    "counts", [(300, 0, 1, 128, 129), (0, 0, 0, 0, 7), (0, 0, 0, 0, 0)], ids=str
)
def test_contiguous_groups_use_their_own_weights(device, precision, alignment, counts):
    ids = torch.cat([group_ids(counts, alignment, device), int32([-1] * 1000, device)])[:1000]
    a, weight, exact_a, exact_b = operands(precision, (1000, 272), (5, 336, 272), device)
    factors = torch.rand(1000, device=device)
    a.values.view(torch.uint8)[ids < 0] = 0xFF  # NaN in either format.
    guarded = Guarded((1000, 168), device)
    before = guarded.out.clone()
    y = gemm.contiguous(
        a, weight, ids, alignment, Epilogue(SWIGLU, factors=factors), out=guarded.out
    )
    assert_groups_are_right(y, before, ids, exact_a * factors[:, None], exact_b, swiglu=True)
    assert guarded.intact()


@pytest.mark.gpu
@pytest.mark.parametrize("alignment", [64, 128])
@pytest.mark.parametrize("sm_count", [None, 5, 1])
def test_a_block_goes_through_many_tiles_and_gaps(alignment, sm_count):
    runs = torch.randint(-1, 6, [77]).int()
    runs[20:60] = runs[20:60].sort().values
    ids = runs.repeat_interleave(alignment).to(CUDA)
    a, weight, *exact = operands("fp8", (len(ids), 512), (6, 2048, 512), CUDA)
    before = bf16(len(ids), 2048, device=CUDA)
    scheduling = Scheduling(sm_count=sm_count)
    y = gemm.contiguous(a, weight, ids, alignment, out=before.clone(), scheduling=scheduling)
    assert_groups_are_right(y, before, ids, *exact)


def test_fewer_rows_than_a_tile_are_right(device):
    a, weight, *exact = operands("fp8", (5, 256), (3, 128, 256), device)
    ids, before = int32([2, 2, 2, -1, -1], device), bf16(5, 128, device=device)
    assert_groups_are_right(
        gemm.contiguous(a, weight, ids, 128, out=before.clone()), before, ids, *exact
    )


def test_a_group_out_of_range_is_no_group(device):
    a, weight, *exact = operands("fp8", (640, 256), (3, 128, 256), device)
    ids = int32([3, 1, 2**31 - 1, -(2**31), -2], device).repeat_interleave(128)
    ids[250:256] = 99
    before = bf16(640, 128, device=device)
    y = gemm.contiguous(a, weight, ids, 128, out=before.clone())
    assert_groups_are_right(y, before, ids, *exact)


@PRECISIONS
@pytest.mark.parametrize("expected_rows", [8, 200])
@pytest.mark.parametrize(
    "counts", [(200, 0, 1, 64, 129), (0, 0, 0, 0, 0), (-1, 2**31 - 1, -(2**31), 201, 3)], ids=str
)
def test_masked_rows_are_untouched_whatever_the_counts(device, precision, expected_rows, counts):
    a, weight, *exact = operands(precision, (5, 200, 272), (5, 200, 272), device)
    guarded, counts = Guarded((5, 200, 200), device), int32(counts, device)
    before = guarded.out.clone()
    gemm.masked(a, weight, counts, expected_rows, guarded.out)
    assert_masked_is_right(guarded.out, before, counts, *exact)
    assert guarded.intact()


def test_masked_rows_are_untouched_in_a_strided_result(device):
    a, weight, *exact = operands("fp8", (70, 6, 128), (70, 64, 128), device)
    counts = torch.randint(0, 7, [70]).int().to(device)
    out = bf16(70, 64, 6, device=device).mT
    before = out.clone()
    assert_masked_is_right(gemm.masked(a, weight, counts, 3, out), before, counts, *exact)


@pytest.mark.gpu
def test_the_last_expert_of_a_weight_past_32_bit_offsets_is_right():
    experts, rows, columns = 130, 4096, 4096
    *last, exact_b = scaled(rows, columns, device=CUDA, scale_rows=128)
    values = torch.zeros(experts, rows, columns, dtype=FP8, device=CUDA)
    scales = torch.zeros(experts, 32, 32, device=CUDA)
    values[-1], scales[-1] = last
    weight = gp.Weight(values, scales, copy=False)
    *a, exact_a = scaled(experts, 8, columns, device=CUDA)
    counts, out = int32([0] * (experts - 1) + [8], CUDA), bf16(experts, 8, rows, device=CUDA)
    expected = product(exact_a[-1], exact_b)
    assert_rounds_to(gemm.masked(Fp8(*a), weight, counts, 8, out)[-1], *expected)
    ids = int32([experts - 1] * 8, CUDA)
    assert_rounds_to(gemm.contiguous(Fp8(a[0][-1], a[1][-1]), weight, ids, 64), *expected)


@pytest.mark.gpu
def test_every_replay_reads_new_sizes():
    a, weight, exact_a, exact_b = operands("fp8", (40, 128, 512), (40, 256, 512), CUDA)
    flat = Fp8(a.values.flatten(0, 1), a.scales.flatten(0, 1))
    before = bf16(40, 128, 256, device=CUDA)

    def step(wanted):
        first, second, counts = before.clone(), before.flatten(0, 1).clone(), wanted + 0
        gemm.masked(a, weight, counts, 16, first)
        rows, groups = torch.arange(128, device=CUDA), torch.arange(40, device=CUDA)[:, None]
        ids = torch.where(rows < counts[:, None], groups, -1).flatten().int()
        return first, gemm.contiguous(flat, weight, ids, 128, out=second)

    wrapped = gp.wrap(step)
    with gp.pdl(True):
        for most in (128, 128, 1, 0, 70, 3, 128):
            counts = torch.randint(0, most + 1, [40]).int().to(CUDA)
            for y in wrapped(counts):
                assert_masked_is_right(y.view_as(before), before, counts, exact_a, exact_b)


@pytest.mark.gpu
@pytest.mark.parametrize("grouping", ["dense", "contiguous", "masked", "empty"])
def test_a_slow_producer_changes_nothing(grouping):
    a, weight, *_ = operands("fp8", (2, 256, 512), (2, 256, 512), CUDA)
    raw = Fp8(weight.data, weight.scales)

    def step(values, scales, table):
        out = torch.zeros(2, 256, 256, dtype=torch.bfloat16, device=CUDA)
        first = Fp8(values[0], scales[0])
        if grouping == "dense":
            return gemm.dense(first, raw.expert(0))
        if grouping == "contiguous":
            return gemm.contiguous(first, weight, table, 128, out=out[0])
        return gemm.masked(Fp8(values, scales), raw, table, 8, out)

    table = {"contiguous": [1] * 256, "masked": [9, 200]}.get(grouping, [0, 0])
    assert_safe_behind_a_slow_producer("gemm", step, a.values, a.scales, int32(table, CUDA))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 2048])
def test_every_ratio_gives_the_same_bits(tokens):
    a, weight, *_ = operands("fp8", (tokens, 2048), (3072, 2048), CUDA)
    stack = gp.Weight(weight.data[None], weight.scales[None])
    ids = int32([0] * tokens, CUDA)

    def both(scheduling):
        grouped = gemm.contiguous(a, stack, ids, 128, scheduling=scheduling)
        return torch.stack([gemm.dense(a, weight, scheduling=scheduling), grouped])

    expected = both(Scheduling(pdl=False))
    with gp.pdl(True):
        for ratios in itertools.product(RATIOS, RATIOS):
            assert torch.equal(both(Scheduling(True, *ratios)), expected), ratios


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 4096])
def test_grouped_kernels_touch_nothing_before_their_wait(rows):
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    a = Fp8(meta(8, rows, 2048, dtype=FP8), meta(8, rows, 16))
    weight = gp.Weight.quantize(meta(8, 4096, 2048))
    out = meta(8, rows, 4096, dtype=torch.bfloat16)
    with launches.recording() as record:
        gemm.masked(a, weight, meta(8, dtype=torch.int32), rows, out)
        first = Fp8(a.values[0], a.scales[0])
        gemm.contiguous(first, weight, meta(rows, dtype=torch.int32), 128, Epilogue(SWIGLU))
    assert len(record) == 2
    for launch in record:
        report = sass.inspect(launch.program.binary())
        assert report.waits
        assert not report.early_accesses


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(64, 16384), (64, 24576), (512, 4096)], ids=str)
def test_wide_bf16_tiles_have_the_registers_to_compile(shape):
    a, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in shape)
    with launches.recording() as record:
        gemm.dense(Plain(a), weight)
    assert sass.inspect(record[0].program.binary()).waits
