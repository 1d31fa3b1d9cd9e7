import pytest
from support.ops import meta

import graphpdl as gp
from graphpdl.ops.scheduling import NEVER, Scheduling
from graphpdl.runtime.jit.program import intercepting


@pytest.mark.parametrize(
    ("ratio", "phase"), [(None, 0), (0, 0), (0.3, 1), (0.5, 2), (1, 3), (NEVER, NEVER)]
)
def test_a_row_kernel_triggers_later_as_the_overlap_ratio_grows(ratio, phase):
    scheduling = Scheduling(overlap_ratio=ratio)
    assert (scheduling.trigger_phase, scheduling.triggers) == (phase, ratio != NEVER)


@pytest.mark.parametrize(("ratio", "stages"), [(None, 6), (1, 6), (0.01, 1), (0, 0), (NEVER, 0)])
def test_a_prefetch_ratio_of_zero_means_never(ratio, stages):
    scheduling = Scheduling(prefetch_ratio=ratio)
    assert (scheduling.early_stages(6), scheduling.prefetches) == (stages, stages > 0)


def launches(tokens, **ratios):
    """Of an expert block with a shared expert: each kernel's name, source and plain arguments."""
    fp8, calls = gp.Weight.quantize, []
    experts = gp.Weight(meta(8, 256)), fp8(meta(8, 256, 256)), fp8(meta(8, 256, 128))
    shared = {"shared_gate_up": fp8(meta(256, 256)), "shared_down": fp8(meta(256, 128))}
    with intercepting(calls.append):
        gp.ops.moe(meta(tokens, 256), *experts, top_k=2, **shared, **ratios)
    return [
        (
            c.program.name,
            c.program.source,
            [a for a in c.arguments if isinstance(a, int | float | bytes)],
        )
        for c in calls
    ]


def changed(tokens, **ratios):
    pairs = zip(launches(tokens), launches(tokens, **ratios), strict=True)
    return [usual[0] for usual, other in pairs if usual != other]


@pytest.mark.parametrize("tokens", [1, 100])
def test_prefetching_none_of_the_weights_is_never_prefetching(tokens):
    assert launches(tokens, prefetch_ratio=0) == launches(tokens, prefetch_ratio=-1)


def test_no_prefetch_reaches_every_kernel_that_loads_early():
    assert changed(1, prefetch_ratio=0) == ["moe_router", "moe_gemv_gate_up", "moe_gemv_down"]
    assert changed(4, prefetch_ratio=0) == ["linear", "linear", "moe_router", "moe_down"]


@pytest.mark.parametrize("tokens", [1, 100])
def test_never_triggering_reaches_every_kernel(tokens):
    assert changed(tokens, overlap_ratio=-1) == [name for name, *_ in launches(tokens)]
