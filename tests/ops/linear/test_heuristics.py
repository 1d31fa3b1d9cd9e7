import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import Fp8
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.epilogue import ACTIVATIONS, IDENTITY
from graphpdl.ops.linear import heuristics
from graphpdl.ops.linear.heuristics import Problem
from graphpdl.ops.linear.pacing import pacing as packed_pacing
from graphpdl.ops.scheduling import Scheduling


@st.composite
def problems(draw):
    fp8, norm, bias, residual = (draw(st.booleans()) for _ in range(4))
    format, activation = (
        Fp8 if fp8 else Plain,
        draw(st.sampled_from([IDENTITY, *ACTIVATIONS.values()])),
    )
    rows = draw(st.integers(1, 80_000)) * activation.halves
    columns = 16 * draw(st.integers(1, 4096))
    scale_rows = draw(st.sampled_from([0, 1, 64, 128])) if fp8 else 0
    scale_columns = -(-columns // 128) if scale_rows else 0
    tokens = draw(st.integers(1, 32))
    return Problem(
        tokens, rows, columns, format, scale_rows, scale_columns, norm, bias, activation, residual
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(problems(), st.sampled_from([1, 16, 78, 114, 132]))
def test_every_candidate_covers_the_problem_in_half_an_sm(problem, sm_count):
    for config in heuristics.candidates(problem, sm_count):
        geometry = config.geometry
        clusters = geometry.grid[0] // config.split
        tile_rows = 64 * config.row_groups // config.fold
        assert (clusters - 1) * config.cluster_tiles * tile_rows < problem.rows
        assert clusters * config.cluster_tiles * tile_rows >= problem.rows
        assert config.split * config.steps * config.step_bytes >= problem.row_bytes
        assert 2 * (geometry.shared_bytes + 1024) <= 228 * 1024


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=12)
@given(problems())
def test_the_kernel_accepts_what_is_chosen(problem):
    """Its static assertions check the tiling and the size of its shared memory."""
    assert (
        specialised("linear", "linear/sm90/linear.cuh", heuristics.configure(problem, 132))
        .binary()
        .cubin
    )


GATE_UP = heuristics.configure(
    Problem(1, 16384, 2048, Fp8, 128, 16, True, True, ACTIVATIONS["swiglu"], True), 132
)


def pacing(overlap=None, prefetch=None, weight=True, gain=True):
    names = ("early", "early_gain", "early_in_flight", "in_flight", "unissued", "unconsumed")
    names += ("lead", "cycles")
    values = struct.unpack(
        "8i", packed_pacing(GATE_UP, Scheduling(True, overlap, prefetch), weight, gain)
    )
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize(("ratio", "stages"), [(-1, 0), (0, 0), (0.25, 4), (1, 16), (None, 16)])
def test_the_prefetch_ratio_is_a_share_of_a_ctas_stages(ratio, stages):
    assert GATE_UP.cta_stages == 16
    assert pacing(prefetch=ratio)["early"] == stages
    assert pacing(prefetch=ratio)["early_gain"] == (stages > 0)
    assert (pacing(prefetch=ratio)["lead"] > 0) == (stages == 16)


@pytest.mark.parametrize(
    ("ratio", "left"), [(-1, (-1, -1)), (0, (16, -1)), (0.75, (-1, 4)), (1, (-1, 0))]
)
def test_the_overlap_ratio_is_the_share_done_before_the_trigger(ratio, left):
    assert (pacing(overlap=ratio)["unissued"], pacing(overlap=ratio)["unconsumed"]) == left


def test_no_ratio_lets_a_raw_tensor_be_read_early():
    assert pacing(prefetch=1, weight=False)["early"] == 0
    assert pacing(prefetch=1, weight=False)["lead"] == 0
    assert pacing(prefetch=1, gain=False)["early_gain"] == 0
