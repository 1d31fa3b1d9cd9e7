import pytest
import torch
from support.ops import (
    LAYOUTS,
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


def assert_right(y, x, gain, bias=None, eps=1e-5):
    scaled = torch.nn.functional.layer_norm(exact(x), x.shape[-1:], exact(gain), eps=eps)
    expected = scaled if bias is None else scaled + exact(bias)
    # float32's errors are a share of the terms, which the mean or the bias may cancel.
    slack = 1e-4 * (scaled.abs() + exact(gain).abs())
    assert_within(y, expected, ROUNDING * expected.abs() + slack)


def weights(columns, device, kind=gp.Weight):
    return [kind(bf16(columns, device=device)) for _ in range(2)]


@pytest.mark.parametrize("columns", [1, 768, 1001, 5120, 14336])
def test_any_size_is_right_and_stays_inside_its_output(device, columns):
    gain, bias = weights(columns, device)
    for rows in [(), (0,), (1,), (33,), (2, 5)]:
        x, guarded = bf16(*rows, columns, device=device), Guarded((*rows, columns), device, gap=8)
        assert gp.ops.layernorm(x, gain, bias, out=guarded.out) is guarded.out
        assert_right(guarded.out, x, gain, bias)
        assert guarded.intact(), rows


def test_the_bias_may_be_left_out_and_eps_goes_under_the_root(device):
    x, (gain, _) = bf16(3, 768, device=device, scale=0.1), weights(768, device)
    assert_right(gp.ops.layernorm(x, gain, eps=0.01), x, gain, eps=0.01)


def test_a_large_mean_or_an_outlier_costs_no_precision_and_nan_keeps_to_its_row(device):
    x, (gain, bias) = bf16(5, 5120, device=device), weights(5120, device)
    x[0], x[1], x[2, 0], x[3, :8], x[4, 99] = x[0] + 200, 3, 3000, 500, torch.nan
    y = gp.ops.layernorm(x, gain, bias)
    assert_right(y[:4], x[:4], gain, bias)
    assert y[4].isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_raw_tensors_in_any_layout_are_right(device, layout):
    operands = bf16(3, 768, device=device), *weights(768, device, torch.clone)
    assert_right(gp.ops.layernorm(*map(LAYOUTS[layout], operands)), *operands)


def test_out_may_be_x(device):
    x, operands = bf16(300, 14336, device=device), weights(14336, device)
    expected = gp.ops.layernorm(x, *operands)
    assert torch.equal(gp.ops.layernorm(x, *operands, out=x), expected)


@pytest.mark.gpu
def test_programmatic_edges_change_no_bit():
    operands = weights(768, "cuda")

    def chain(x):
        for _ in range(8):
            x = gp.ops.layernorm(x, *operands)
        return x

    assert_edges_keep_the_bits(chain, bf16(33, 768, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [gp.Weight, torch.clone])
def test_a_slow_producer_changes_nothing(kind):
    gain, bias = gp.Weight(bf16(768, device="cuda")), kind(bf16(768, device="cuda"))
    assert_safe_behind_a_slow_producer(
        "layernorm", lambda x: gp.ops.layernorm(x + 1, gain, bias), bf16(3, 768, device="cuda")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 16)}, "x is float32; convert it to bfloat16"),
        ({"weight": bf16(8)}, r"weight has shape \[8\]; expected \[16\]"),
        ({"bias": bf16(8)}, r"bias has shape \[8\]; expected \[16\]"),
        ({"bias": 1e-5}, "bias is a float"),
        ({"eps": -1}, "eps is -1"),
        ({"out": bf16(3, 16)}, r"out has shape \[3, 16\]; expected \[2, 16\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=f"^layernorm: .*{message}"):
        gp.ops.layernorm(**{"x": bf16(2, 16), "weight": bf16(16), **change})
