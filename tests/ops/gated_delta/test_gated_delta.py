"""`gated_delta` against its formulas in float64, in decode and in prefill."""

import pytest
import torch
from support.gated_delta import Layer, assert_near
from support.ops import LAYOUTS, RATIOS, assert_edges_keep_the_bits, exact

import graphpdl as gp
from graphpdl.ops.dispatch import steered

SHAPES = {
    "small": {},
    "wide": {"key_heads": 1, "group": 3, "sizes": (128, 128), "hidden": 2064},
    "narrow": {"key_heads": 3, "group": 1, "sizes": (16, 16), "width": 2},
    "large group": {"key_heads": 2, "group": 9, "sizes": (80, 32), "width": 3},
}
FORMS = pytest.mark.parametrize("starts", [None, [0, 1, 2]], ids=["decode", "prefill"])


@pytest.mark.parametrize("shape", SHAPES)
def test_decode_follows_the_formulas_from_states_of_nan(device, shape):
    layer = Layer(device, **SHAPES[shape])
    for step in range(7):
        layer.check([step, step - 2, -1], [3, 0, 3], eps=1e-3)
    layer.check([0, 5], [3, 0])  # A new sequence takes over a slot.


@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_chunks_and_decodes_follow_the_formulas(device, shape):
    layer = Layer(device, **SHAPES[shape])
    layer.check([*range(133), 0, 0, 1], [2, 1, 0, 3], [0, 133, 133, 134, 136], eps=1e-3)
    layer.check([133, 1, 2], [2, 0, 3], eps=1e-3)
    layer.check([134, *range(2, 34), *range(3, 36)], [2, 0, 3], [0, 1, 33, 66], eps=1e-3)
    layer.check([0, 1, 34], [2, 0], [0, 2, 3], eps=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "hidden"), [(32, 4096), (48, 5120)])
def test_published_shapes_follow_the_formulas(heads, hidden):
    layer = Layer("cuda", 16, heads // 16, (128, 128), hidden=hidden, slots=2)
    layer.check([*range(70), 0], [1, 0], [0, 70, 71])
    layer.check([70, 1], [1, 0])


def test_rounding_does_not_build_up_over_a_long_prompt(device):
    layer = Layer(device, key_heads=1, sizes=(64, 64))
    layer.constants["a_log"] = gp.Weight(torch.tensor([-20.0, -7.0], device=device))
    tokens = 500 if device.type == "cpu" else 4000
    layer.check(list(range(tokens)), [1], [0, tokens])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_anywhere_leaves_the_states_alone(device, dtype):
    layer = Layer(device)
    gaps = [-1] * 35 + [0, 1, -7, 2] + [-1] * 70 + [3, -1, 4, 5, 6, 7] + [-1] * 40
    layer.check([*gaps, -1, 0, 0], [1, 2, 4, -1], [0, 155, 156, 157, 158], dtype=dtype)
    layer.check([-1, 8, -1, 9, -1], [1, 0], [0, 4, 5], dtype=dtype)
    layer.check([-1, 10, 0, 0, -1], [1, 1, 4, -(2**31), 0], dtype=dtype)
    layer.check([-1, 3], [1, 7], dtype=dtype)


@FORMS
def test_an_index_is_not_cut_to_32_bits(device, starts):
    Layer(device).check([0, -(2**32)], [2**32 + 1, 0], starts)


@pytest.mark.parametrize("tail", [[0, 0], [-1, -1], [2, 6], [0, 5]], ids=str)
def test_the_sequences_end_where_query_starts_descends(device, tail):
    owners = [None, 2, 2, 0, None, None]
    Layer(device).check([0, 0, 1, 0, 0, 0], [2, 0, 1, 3], [1, 3, 4, *tail], owners)


def test_many_sequences_are_told_apart(device):
    layer, count = Layer(device, slots=40), 40
    starts = [0, *torch.tensor([i % 3 for i in range(count)]).cumsum(0).tolist()]
    positions = [position for i in range(count) for position in range(i % 3)]
    layer.check(positions, torch.randperm(count).tolist(), starts)


def test_position_0_starts_anew_in_the_middle_of_a_sequence(device):
    layer = Layer(device)
    qkvz, ab = layer.inputs(43)
    y = layer.call(qkvz[:42], ab[:42], [*range(39), 0, 1, 2], [1], [0, 42])
    y = torch.cat([y, layer.call(qkvz[42:], ab[42:], [3], [1])])
    expected, _ = layer.formulas(exact(qkvz[39:]), exact(ab[39:]))
    assert_near(y[39:], expected)


@FORMS
def test_extreme_gates_stay_finite(device, starts):
    layer = Layer(device)
    for position in range(2):
        qkvz, ab = layer.inputs(2)
        y = layer.call(qkvz * position, ab * 1e30, [position] * 2, [0, 1], starts)
        assert y.isfinite().all()
        assert layer.state[:2].isfinite().all()


@pytest.mark.parametrize(("rows", "hidden"), [(2, 64), (40, 64), (2, 5136)])
def test_ab_weight_needs_no_norm_and_may_be_of_any_size(device, rows, hidden):
    layer = Layer(device, hidden=hidden, slots=rows)
    del layer.constants["ab_norm"]
    for position in range(2):
        layer.check([position] * rows, list(range(rows)))


@FORMS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_inputs_gives_the_same_bits(device, layout, starts):
    layer, lay_out = Layer(device, hidden=64), LAYOUTS[layout]
    inputs = [*layer.inputs(2), *torch.tensor([[0, 0], [3, 1]], device=device)]
    expected, state = layer.call(*inputs, starts), layer.state.clone()
    layer.constants = {name: lay_out(each.data) for name, each in layer.constants.items()}
    layer.state = torch.stack([state, state], dim=1)[:, 1].fill_(0)
    starts = starts and lay_out(torch.tensor(starts, device=device))
    y = layer.call(*map(lay_out, inputs), starts, out=lay_out(torch.empty_like(expected)))
    assert torch.equal(y, expected)
    assert torch.equal(layer.state[1::2], state[1::2])


@FORMS
def test_out_may_be_the_gate(device, starts):
    layer = Layer(device)
    qkvz, ab = layer.inputs(2)
    expected = layer.call(qkvz, ab, [0, 0], [0, 1], starts)
    y = layer.call(qkvz, ab, [0, 0], [0, 1], starts, out=qkvz[:, layer.channels :])
    assert torch.equal(y, expected)


def test_no_rows_change_nothing(device):
    layer = Layer(device)
    assert layer.call(*layer.inputs(0), [], []).shape == (0, 4 * 48)
    assert layer.call(*layer.inputs(0), [], [1], [0, 0]).shape == (0, 4 * 48)
    assert layer.state.isnan().all()


@pytest.mark.gpu
def test_the_scans_warps_do_not_change_the_bits():
    layer = Layer("cuda", **SHAPES["wide"])
    call = *layer.inputs(200), list(range(200)), [1], [0, 200]
    with steered({}) as offered:
        expected = layer.call(*call)
    for warps in offered["scan_warps"]:
        with steered({"scan_warps": warps}):
            assert torch.equal(layer.call(*call), expected)


def two_tokens(starts, **options):
    """A step that starts two sequences and goes on by a token, and its inputs."""
    layer = Layer("cuda", **SHAPES["wide"])
    qkvz, x = layer.inputs(2)
    zeros, slots = torch.tensor([[0, 0], [2, 1]], device="cuda")
    ones, starts = zeros + 1, starts and torch.tensor(starts, device="cuda")
    layer.state.zero_(), layer.conv_state.zero_()

    def step(qkvz, x):
        qkvz = gp.ops.add(qkvz, scale=0.5)
        layer.call(qkvz, x, zeros, slots, starts, **options)
        return layer.call(qkvz, x, ones, slots, starts, **options)

    return step, qkvz, x


@pytest.mark.gpu
@FORMS
@pytest.mark.parametrize("ratio", RATIOS)
def test_edges_keep_the_bits(starts, ratio):
    assert_edges_keep_the_bits(*two_tokens(starts, overlap_ratio=ratio))


@pytest.mark.gpu
@pytest.mark.programmatic
@FORMS
def test_it_is_safe_behind_a_slow_producer(starts):
    step, *inputs = two_tokens(starts)
    report = gp.check(gp.wrap(step), *inputs)
    assert report.ok, str(report)
    parts = ["_prepare", "_scan", "_finish"] if starts else [""]
    assert all(report.passed.count(f"gated_delta{part}") == 2 for part in parts), str(report)
