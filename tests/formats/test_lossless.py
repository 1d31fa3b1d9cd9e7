"""The lossless format keeps every bit, in the layout that the kernels read."""

import io

import numpy as np
import pytest
import torch
from support.ops import bf16, meta
from support.outliers import same_bits, spiked, wild

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.weight import format_of, packed_of, tensors_of, weight_of

EVERY_VALUE = torch.arange(1 << 16).short().view(torch.bfloat16)


def lossless(matrix):
    weight = gp.Weight.quantize(matrix, "lossless")
    assert format_of(weight) is Lossless
    return weight


def as_a_kernel_reads(packed):
    """One matrix by the layout's own words: a product in float64, and then the exceptions."""
    words = packed.highs.numpy().view("<u4")
    halves = np.stack([words, words << 4 | words >> 28], axis=-1) & np.uint32(0x87878787)
    highs = halves.view(np.uint8).reshape(packed.shape).astype(np.uint16)
    codes = torch.from_numpy(highs << 8 | packed.values.numpy()).view(torch.bfloat16)
    exact = codes.double() * packed.scales.double()
    assert torch.equal(exact.bfloat16().double(), exact)
    bits = exact.bfloat16().view(torch.uint16).numpy()
    listed = packed.exceptions.numpy().view(np.uint32)
    for row, own in enumerate(np.split(listed, packed.starts.numpy())[1:-1]):
        columns = (own >> 16).astype(np.int64)
        assert (np.diff(columns) > 0).all()
        assert not bits[row, columns].any()
        bits[row, columns] = own & 0xFFFF
    return torch.from_numpy(bits).view(torch.bfloat16)


def assert_exact(matrix):
    weight = lossless(matrix)
    assert same_bits(weight.dequantize(), matrix)
    own = packed_of(weight).copied_to(torch.device("cpu"))
    assert same_bits(
        torch.stack(list(map(as_a_kernel_reads, own.matrices()))).view_as(matrix), matrix
    )
    return own


def test_every_bit_pattern_survives_beside_its_neighbours_and_as_an_outlier(device, monkeypatch):
    """Beside its neighbours, every value below 2¹⁶ has a code."""
    by_size = EVERY_VALUE.view(-1, 64)[(EVERY_VALUE.view(-1, 64).abs() < 2.0**16).all(1)]
    assert assert_exact(by_size.to(device)).starts[-1] == 0
    monkeypatch.setattr("graphpdl.formats.lossless._WORST_SHARE", 2)
    matrix = bf16(3, 1 << 16)
    matrix[1] = EVERY_VALUE[torch.randperm(1 << 16)]
    assert assert_exact(matrix.to(device)).starts.diff()[1] > 50_000


@pytest.mark.parametrize("seed", range(6))
def test_any_matrix_survives_flush_to_zero(device, seed, monkeypatch):
    monkeypatch.setattr("graphpdl.formats.packed._AT_ONCE", 1)
    random = np.random.default_rng(seed)
    shape = (*[3][: seed % 2], random.integers(20, 40), 32 * random.integers(4, 12))
    fields = random.integers(0, 143, (*shape[:-1], 1)) - random.geometric(0.5, shape) + 1
    bits = fields.clip(0) << 7 | random.integers(0, 128, shape) | random.integers(0, 2, shape) << 15
    bits[random.random(shape) < 0.1] &= 0x8000
    bits[..., 3, :] = 0
    bits[..., 5, :9] = random.integers(0, 1 << 16, 9)
    matrix = torch.from_numpy(bits).short().view(torch.bfloat16).to(device)
    assert_exact(matrix)
    torch.set_flush_denormal(True)
    try:
        found = lossless(matrix).dequantize()
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(found, matrix)


def test_each_row_gets_the_scale_that_leaves_the_fewest_exceptions():
    matrix = spiked(24, 1024, count=24)
    matrix[0, :5], matrix[1, :40] = 300, wild(40)
    codes = matrix.double()[..., None] / 2.0 ** torch.arange(128, dtype=torch.float64)
    has_code = (codes.bfloat16().double() == codes) & (codes.abs() < 2.0**-111)
    assert torch.equal(assert_exact(matrix).starts.diff().long(), (~has_code).sum(1).amin(1))


@pytest.mark.parametrize("shape", [(256, 576), (3, 64, 512)])
def test_usual_values_take_12_bits_in_the_planned_layout(shape):
    weight, planned = lossless(bf16(*shape)), lossless(meta(*shape))
    layouts = [[(each.shape, each.dtype) for each in tensors_of(w)] for w in (weight, planned)]
    assert layouts[0] == layouts[1]
    assert 12 < 8 * weight.nbytes / weight.shape.numel() < 12.15
    assert planned.dequantize().shape == shape


@pytest.mark.parametrize(
    "shape", [(64, 64), (2, 64, 64), (4, 48), (1, 65536 + 32), (0, 32), (4, 0)]
)
def test_what_does_not_compress_stays_bf16(shape):
    matrix = bf16(*shape)
    if shape[-1] == 64:
        matrix.view(-1, 64)[-8:] = wild(8, 64)
    assert same_bits(gp.Weight.quantize(matrix, "lossless").data, matrix)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_wider_values_are_rounded_to_bf16_whatever_their_strides(dtype):
    matrix = torch.randn(64, 40, dtype=dtype, requires_grad=True).T
    assert same_bits(lossless(matrix).dequantize(), matrix.bfloat16())


def test_copy_is_in_place_or_changes_nothing(device):
    weight, new = lossless(spiked(2, 64, 128, device=device)), spiked(2, 64, 128)
    addresses = [each.data_ptr() for each in tensors_of(weight)]
    assert same_bits(weight.copy_(new).dequantize(), new)
    with pytest.raises(ArgumentError, match="more exceptions than the 16 for which"):
        weight.copy_(spiked(2, 64, 128, count=60))
    with pytest.raises(ArgumentError, match="codes and scales cannot be set apart"):
        weight.scales = weight.scales * 2
    with pytest.raises(ArgumentError, match="on the meta device"):
        weight.copy_(meta(2, 64, 128))
    assert same_bits(weight.dequantize(), new)
    assert [each.data_ptr() for each in tensors_of(weight)] == addresses


@pytest.mark.parametrize(
    ("axis", "span"), [(-3, range(1, 3)), (-2, range(9, 50)), (-1, range(32, 96)), (-1, range(40))]
)
def test_shares_and_joins_keep_their_bits(axis, span):
    stack = spiked(3, 64, 128, count=30)
    share = Lossless.pack(stack).narrow(axis, span)
    assert same_bits(share.dequantize(), stack.narrow(axis, span.start, len(span)))
    assert same_bits(
        Lossless.join(Lossless.pack(stack).matrices(), (192, 128)).dequantize(), stack.flatten(0, 1)
    )


def test_a_saved_weight_keeps_its_bits():
    torch.save(lossless(matrix := spiked(32, 64)), file := io.BytesIO())
    with torch.serialization.safe_globals([gp.Weight]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert same_bits(loaded.dequantize(), matrix)
    assert repr(loaded) == "Weight([32, 64], lossless, scales=[32, 1], device='cpu')"


def test_tensors_that_do_not_fit_together_are_named():
    values, scales, highs, starts, exceptions = Lossless.pack(bf16(8, 64)).tensors
    with pytest.raises(ArgumentError, match=r"starts are torch.int32 of shape \[8\]; .* \[9\]"):
        weight_of(Lossless(values, scales, highs, starts[:-1], exceptions))


@pytest.mark.gpu
def test_it_dequantises_inside_a_capture():
    weight = lossless(spiked(2, 64, 128, device="cuda"))
    weight.dequantize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = weight.dequantize()
    weight.copy_(new := spiked(2, 64, 128))
    graph.replay()
    assert same_bits(found, new)
