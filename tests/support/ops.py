"""Operands, guards and comparisons that the tests of the ops share."""

import math

import pytest
import torch
from support.cards import CARD, EDGE_WITH_THE_FLAG

import graphpdl as gp

ROUNDING = 2.0**-8
"""The most that one rounding to bf16 changes a value, as a share of it."""
RATIOS = (None, -1, 0, 0.3, 0.5, 1)

_GUARD = 1024
_MARK = 0x5A


def bf16(*shape, device="cpu", scale=1.0):
    """Drawn on the CPU, so that every device gets the same values."""
    return (torch.randn(shape) * scale).bfloat16().to(device)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def exact(value):
    """A tensor, or a Weight's values, in float64 on the CPU."""
    return (value.data if isinstance(value, gp.Weight) else value).detach().cpu().double()


def assert_within(actual, expected, allowed):
    assert actual.shape == expected.shape
    wrong = ~((exact(actual) - expected).abs() <= allowed)
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {wrong.numel()} values are off, between {places.amin(0).tolist()} "
            f"and {places.amax(0).tolist()}. At {first}: {actual[first].item()}, expected "
            f"{expected[first].item():.6g} ± {allowed.expand_as(expected)[first].item():.3g}"
        )


class Guarded:
    """An output `out` with marked bytes before it, after it, and in a `gap` after each row."""

    def __init__(self, shape, device, dtype=torch.bfloat16, gap=0):
        *rows, columns = shape
        size = (2 * _GUARD + math.prod(rows) * (columns + gap)) * dtype.itemsize
        self._bytes = torch.full([size], _MARK, dtype=torch.uint8, device=device)
        self._view = lambda memory: memory.view(dtype)[_GUARD:-_GUARD].view(*rows, columns + gap)[
            ..., :columns
        ]
        self.out = self._view(self._bytes)

    def intact(self):
        marks = torch.full_like(self._bytes, _MARK)
        self._view(marks).copy_(self.out)
        return torch.equal(marks, self._bytes)


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _spaced(gap):
    def lay_out(tensor):
        *rows, columns = tensor.shape
        return tensor.new_empty(*rows, columns + gap)[..., :columns].copy_(tensor)

    return lay_out


def _every_other(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


LAYOUTS = {
    "misaligned": _misaligned,
    "aligned gaps": _spaced(16),
    "odd gaps": _spaced(3),
    "every other": _every_other,
}
"""Each gives the same values in other memory."""


def assert_edges_keep_the_bits(function, *args):
    """For a function of two or more ops in a row."""
    expected = function(*args)
    step = gp.wrap(function)
    for flag in (False, True, False):
        with gp.pdl(flag):
            for call in range(4):
                assert torch.equal(step(*args), expected), f"call {call} with pdl={flag}"
            kinds = {edge.kind for edge in step.graph(*args).edges}
            assert kinds == {EDGE_WITH_THE_FLAG if flag else "plain"}


def assert_safe_behind_a_slow_producer(names, function, *args):
    if CARD and not CARD.has_pdl:
        pytest.skip("needs programmatic edges")
    report = gp.check(gp.wrap(function), *args)
    assert report.ok, str(report)
    assert sorted(report.passed) == sorted(names.split()), str(report)
