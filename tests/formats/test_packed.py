"""What every format does, and the arithmetic of the 4-bit ones."""

import io

import pytest
import torch
from support.four_bit import E2M1, int4, paired
from support.ops import bf16
from support.pipelines import SMALL_LLAMA, edited, load_text

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.formats import FORMATS
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.weight import packed_of
from graphpdl.pipeline.loading.parts import cut, kept

CPU = torch.device("cpu")
each_format = pytest.mark.parametrize("format", ["int4", "mxfp4"])


@pytest.mark.parametrize(("columns", "group"), [(256, 128), (576, 64), (96, 32)])
def test_int4_rounds_to_the_nearest_of_16_steps_over_a_groups_range(columns, group, monkeypatch):
    monkeypatch.setattr("graphpdl.formats.packed._AT_ONCE", 1)
    matrix = bf16(2, 19, columns) + 0.5
    matrix[0, 0], matrix[0, 1], matrix[0, 2] = 0, matrix[0, 1].abs(), -matrix[0, 2].abs()
    weight = gp.Weight.quantize(matrix, format="int4")
    assert (weight.shape, weight.data.shape) == (matrix.shape, (2, 19, columns // 2))
    assert weight.nbytes == matrix.numel() // 2 + 3 * matrix.numel() // group
    groups = matrix.float().unflatten(-1, (-1, group))
    step = (groups.amax(-1, True).clamp(min=0) - groups.amin(-1, True).clamp(max=0)) / 15
    # A scale that bf16 rounds down leaves the last of 15 steps short.
    allowed = step * (0.5 + 16 * 2**-8)
    assert ((weight.dequantize().view_as(groups) - groups).abs() <= allowed).all()


def test_mxfp4_follows_the_ocp_rule():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.9, 0.26, 2.4, 5.1, 0, 0.5, 1.5, 3, 4]
    nearest = [0, 1, 1, 2, 2, 4, 4, 6, 0.5, 2, 6, 0, 0.5, 1.5, 3, 4]
    row, meant = (torch.tensor([*each, *(-value for value in each)]) for each in (ties, nearest))
    powers = torch.tensor([[1], [2.0**-20], [2.0**100], [0]])
    weight = gp.Weight.quantize(row * powers, format="mxfp4")
    assert weight.scales.tolist() == [[127], [107], [227], [0]]
    assert torch.equal(weight.dequantize(), meant * powers)
    assert weight.nbytes == 4 * 17


def test_every_code_and_scale_has_its_value(device):
    codes, scales = torch.arange(32).expand(256, 32) % 16, torch.arange(256)[:, None]
    found = Mxfp4(paired(codes), scales.byte()).copied_to(device).dequantize().cpu()
    assert torch.equal(found[:255], (E2M1[codes] * 2 ** (scales.double() - 127)).float()[:255])
    assert found[255].isnan().all()
    orders = torch.stack([torch.randperm(128) for _ in range(3)])
    for options in ({"zeros": False}, {"order": orders}, {"group": 128, "dtype": torch.bfloat16}):
        weight, meant = int4(3, 5, 128, device=device, **options)
        assert torch.equal(weight.dequantize().cpu(), meant)


@each_format
def test_what_cannot_be_rounded_is_named(format, tmp_path):
    with pytest.raises(ArgumentError, match=f"{format} needs a positive multiple of 32 .*, not 48"):
        gp.Weight.quantize(bf16(4, 48), format)
    with pytest.raises(ArgumentError, match="NaN or infinity"):
        gp.Weight.quantize(bf16(4, 32).index_fill(1, torch.tensor(3), torch.nan), format)
    with pytest.raises(PipelineError, match=rf"mlp.yaml:\d+: weight 'gate_up.0': {format} needs"):
        load_text(tmp_path, edited("fp8", format), dims={"hidden": 48})


def test_a_saved_weight_keeps_its_zero_points_and_act_order():
    weights = [int4(6, 64, order=torch.randperm(64))[0], gp.Weight.quantize(bf16(6, 64), "mxfp4")]
    torch.save(weights, file := io.BytesIO())
    with torch.serialization.safe_globals([gp.Weight]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for weight, again in zip(weights, loaded, strict=True):
        assert torch.equal(again.dequantize(), weight.dequantize())
    assert repr(loaded[0]) == "Weight([6, 64], int4, scales=[6, 2], device='cpu')"


@pytest.mark.parametrize("options", [{}, {"zeros": False}, {"order": torch.arange(128).roll(7)}])
def test_copy_rounds_into_the_layout_that_the_weight_has(options):
    (weight, _), new = int4(6, 128, **options), bf16(6, 128)
    address = weight.data.data_ptr()
    rounded = weight.copy_(new).dequantize()
    assert weight.data.data_ptr() == address
    assert (rounded - new).abs().max() < 0.51 * new.abs().max() / 7
    with pytest.raises(ArgumentError, match="NaN"):
        weight.copy_(new / 0)
    with pytest.raises(ArgumentError, match="the weight has int4 scales"):
        weight.copy_(new.to(torch.float8_e4m3fn), torch.ones(6, 1))
    weight.scales = weight.scales * 2
    assert torch.equal(weight.dequantize(), 2 * rounded)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8"])
@pytest.mark.parametrize(("axis", "span"), [(-2, range(100, 300)), (-1, range(160, 256))])
def test_a_share_of_joined_parts_keeps_its_values(format, axis, span):
    parts = [FORMATS[format].pack(bf16(rows, 256)) for rows in (256, 64)]
    expected = torch.cat([part.dequantize() for part in parts]).narrow(axis, span.start, len(span))
    share = kept(FORMATS[format], cut(parts, axis, [span]), tuple(expected.shape), CPU)
    assert torch.equal(share.dequantize(), expected)


def test_a_weight_is_not_moved_by_its_own_values():
    weight = gp.Weight.quantize(bf16(64, 512, scale=0.02), "int4")
    before = weight.dequantize()
    assert torch.equal(weight.copy_(before.bfloat16()).dequantize(), before)


def test_a_subclass_quantises_to_4_bits():
    class Own(gp.Weight):
        pass

    weight = Own.quantize(matrix := bf16(8, 64), "int4")
    assert type(weight) is Own
    assert torch.equal(weight.dequantize(), gp.Weight.quantize(matrix, "int4").dequantize())


def test_each_expert_keeps_its_act_order_in_a_share():
    stack, meant = int4(4, 8, 64, order=torch.rand(4, 64).argsort())
    assert torch.equal(packed_of(stack).narrow(-3, range(2, 4)).dequantize(), meant[2:])


def test_int4_parts_of_different_layouts_join_exactly_unless_their_orders_differ():
    layouts = [{"group": 128, "zeros": False}, {"dtype": torch.bfloat16}]
    weights, meant = zip(*(int4(4, 128, **each) for each in layouts), strict=True)
    parts = list(map(packed_of, weights))
    assert torch.equal(FORMATS["int4"].join(parts, (8, 128)).dequantize(), torch.cat(meant))
    shuffled, its_meant = int4(4, 128, order=torch.randperm(128))
    parts[1] = packed_of(shuffled)
    stack = FORMATS["int4"].join(parts, (2, 4, 128))
    assert torch.equal(stack.dequantize(), torch.stack([meant[0], its_meant]))
    with pytest.raises(ArgumentError, match="differ in their act-order"):
        FORMATS["int4"].join(parts, (8, 128))


@each_format
def test_it_is_a_precision(format):
    wide = gp.load("llama", SMALL_LLAMA, precision="bf16", device="cpu")
    given = {name: weight.data for name, weight in wide.weights.items()}
    for weights in (None, given):
        pipe = gp.load("llama", SMALL_LLAMA, weights=weights, precision=format, device="cpu")
        packed = {name: w for name, w in pipe.weights.items() if w.scales is not None}
        assert len(packed) == 4 * SMALL_LLAMA["layers"]
        for name, weight in packed.items():
            found, expected = weight.dequantize(), gp.Weight.quantize(given[name], format)
            assert weight.nbytes == expected.nbytes
            if weights:
                assert torch.equal(found, expected.dequantize())
            else:
                assert 0.85 < found.std() / expected.dequantize().std() < 1.15
                assert len(found.unique(dim=0)) == len(found)
        assert gp.Decoder(pipe).logits([1, 2]).isfinite().all()


def test_quantize_takes_bf16_and_names_the_formats():
    matrix = torch.randn(4, 16)
    assert torch.equal(gp.Weight.quantize(matrix, format="bf16").data, matrix.bfloat16())
    with pytest.raises(ArgumentError, match="'int3'; expected 'fp8' or 'bf16' or 'int4' or 'mxfp4"):
        gp.Weight.quantize(matrix, format="int3")
