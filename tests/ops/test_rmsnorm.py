import pytest
import torch
from support.ops import (
    LAYOUTS,
    RATIOS,
    ROUNDING,
    Guarded,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    assert_within,
    bf16,
    exact,
)

import graphpdl as gp
from graphpdl.errors import ArgumentError


def assert_right(y, x, gain, eps=1e-6):
    x = exact(x)
    expected = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * exact(gain)
    assert_within(y, expected, (ROUNDING + 1e-5) * expected.abs())


@pytest.fixture
def operands(device):
    return bf16(3, 576, device=device), gp.Weight(bf16(576, device=device))


@pytest.mark.parametrize("columns", [1, 192, 576, 1000, 1001, 4096, 14336])
def test_any_size_is_right_and_stays_inside_its_output(device, columns):
    gain = gp.Weight(bf16(columns, device=device))
    for rows in [(), (0,), (1,), (3,), (33,), (300,), (2, 5)]:
        x, guarded = bf16(*rows, columns, device=device), Guarded((*rows, columns), device, gap=8)
        assert gp.ops.rmsnorm(x, gain, out=guarded.out) is guarded.out
        assert_right(guarded.out, x, gain)
        assert guarded.intact(), rows


@pytest.mark.parametrize(("start", "count"), [(0, 64), (128, 4096), (3, 64), (8, 1001), (6080, 64)])
def test_with_start_the_other_columns_are_copied(device, start, count):
    x, gain = bf16(3, 6144, device=device), gp.Weight(bf16(count, device=device))
    guarded, normed = Guarded(x.shape, device, gap=8), slice(start, start + count)
    y = gp.ops.rmsnorm(x, gain, start=start, out=guarded.out)
    assert_right(y[:, normed], x[:, normed], gain)
    assert guarded.intact()
    assert y.slice_scatter(x[:, normed], 1, start, start + count).equal(x)
    assert gp.ops.rmsnorm(x, gain, start=start, out=x).equal(y)
    with pytest.raises(ArgumentError, match=f"start is 6081; expected .* 0 to {6144 - count}"):
        gp.ops.rmsnorm(x, gain, start=6081)


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_eps_goes_under_the_root(operands, scale):
    x, gain = operands
    assert_right(gp.ops.rmsnorm(x * scale, gain, 1e-5), x * scale, gain, 1e-5)


def test_the_offset_is_added_to_the_weight_before_any_rounding(operands):
    x, gain = operands[0], operands[1].data / 100
    assert_right(gp.ops.rmsnorm(x, gain, offset=1.0), x, exact(gain) + 1)


def test_a_row_of_zeros_or_nan_keeps_to_itself(operands):
    x, gain = operands
    x[0], x[1, 7] = 0, torch.nan
    y = gp.ops.rmsnorm(x, gain)
    assert not y[0].any()
    assert y[1].isnan().all()
    assert_right(y[2], x[2], gain)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_a_tensor_changes_no_bit(operands, layout):
    (x, gain), lay_out = operands, LAYOUTS[layout]
    out = lay_out(torch.zeros_like(x))
    gp.ops.rmsnorm(lay_out(x), lay_out(gain.data), out=out)
    assert torch.equal(out, gp.ops.rmsnorm(x, gain))


@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_x(device, shift):
    memory, gain = bf16(301, 14336, device=device), bf16(14336, device=device)
    expected = gp.ops.rmsnorm(memory[:300], gain)
    assert torch.equal(gp.ops.rmsnorm(memory[:300], gain, out=memory[shift:][:300]), expected)


def test_scheduling_changes_no_bit(operands):
    expected = gp.ops.rmsnorm(*operands, pdl=False)
    with gp.pdl(True):
        for ratio in RATIOS:
            assert torch.equal(gp.ops.rmsnorm(*operands, overlap_ratio=ratio), expected), ratio


@pytest.mark.parametrize("place", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_sees_the_write_to_out_and_no_other(place):
    x, gain, whole = bf16(3, 576, device=place), bf16(576, device=place), bf16(4, 576, device=place)
    before = x._version, gain._version, whole._version
    gp.ops.rmsnorm(x, gain, out=whole[1:])
    assert (x._version, gain._version) == before[:2]
    assert whole._version > before[2]


def test_an_inference_tensor_is_written_only_in_inference_mode(operands):
    with torch.inference_mode():
        out = gp.ops.rmsnorm(*operands, out=torch.zeros_like(operands[0]))
    assert_right(out, *operands)
    with pytest.raises(ArgumentError, match="out was made in inference mode"):
        gp.ops.rmsnorm(*operands, out=out)


def test_parameters_are_read_and_give_no_gradient(operands):
    x, gain = operands
    y = gp.ops.rmsnorm(x.requires_grad_(), torch.nn.Parameter(gain.data))
    assert not y.requires_grad
    assert_right(y, x, gain)


@pytest.mark.gpu
@pytest.mark.parametrize("ratio", [0, 1])
def test_programmatic_edges_change_no_bit(ratio):
    gain = gp.Weight(bf16(576, device="cuda"))

    def chain(x):
        for _ in range(8):
            x = gp.ops.rmsnorm(x, gain, overlap_ratio=ratio)
        return x

    assert_edges_keep_the_bits(chain, bf16(33, 576, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", [gp.Weight, torch.clone])
def test_a_slow_producer_changes_nothing(kind, in_place):
    gain = kind(bf16(576, device="cuda"))

    def step(x):
        h = x + 1
        return gp.ops.rmsnorm(h, gain, out=h if in_place else None)

    assert_safe_behind_a_slow_producer("rmsnorm", step, bf16(3, 576, device="cuda"))


@pytest.mark.gpu
def test_a_replay_copies_back_a_write_that_changed_nothing_at_first():
    gain, x = bf16(576, device="cuda"), bf16(3, 576, device="cuda")
    step = gp.wrap(lambda x, out: gp.ops.rmsnorm(x, gain, out=out).sum())
    out = torch.zeros_like(x)
    for _ in range(3):
        step(torch.zeros_like(x), out)
    step(x, out)
    assert_right(out, x, gain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x is a list; expected a torch.Tensor"),
        ({"x": torch.ones(2, 16)}, "x is float32; convert it to bfloat16"),
        ({"x": bf16()}, "x is a scalar"),
        ({"x": bf16(2, 16).to_sparse()}, "expected a dense tensor"),
        ({"weight": bf16(8)}, r"weight has shape \[8\]; expected \[16\]"),
        ({"weight": bf16(16, device="meta")}, "weight is on meta but x is on cpu"),
        ({"offset": None}, "offset is None"),
        ({"eps": -1}, "eps is -1"),
        ({"eps": "1e-6"}, "eps is '1e-6'"),
        ({"eps": float("nan")}, "eps is nan"),
        ({"eps": 1e39}, r"eps is 1e\+39"),
        ({"eps": 10**400}, "eps is 1000"),
        ({"out": bf16(3, 16)}, r"out has shape \[3, 16\]; expected \[2, 16\]"),
        ({"out": bf16(16).expand(2, 16)}, "out is an expanded view"),
        ({"pdl": 1}, "pdl is 1; expected True or False"),
        ({"overlap_ratio": 1.5}, "overlap_ratio is 1.5; expected 0 to 1, or -1"),
        ({"overlap_ratio": True}, "overlap_ratio is True"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=f"^rmsnorm: .*{message}"):
        gp.ops.rmsnorm(**{"x": bf16(2, 16), "weight": bf16(16), **change})
