import itertools

import pytest
import torch
from support.pipelines import small_pipeline

import graphpdl as gp
from graphpdl.errors import ArgumentError, DeviceError

SPIN_NS = 20_000
SOURCE = """
#include <graphpdl/measure/clock.cuh>
#include <graphpdl/pdl.cuh>

__device__ void spin(unsigned ns) {
  for (const unsigned start = graphpdl::clock_ns(); graphpdl::clock_ns() - start < ns;) {}
}

__global__ void staged(float* y, unsigned before_ns, unsigned after_ns) {
  spin(before_ns);
  graphpdl::wait();
  if (threadIdx.x == 1 && threadIdx.y == 2) graphpdl::trigger();
  spin(after_ns);
  *y = 1;
}

__global__ void unaware(float* y, unsigned ns) { spin(ns), *y = 2; }
"""

pytestmark = pytest.mark.usefixtures("small_ceiling_buffer")


def test_a_cpu_is_refused():
    with pytest.raises(DeviceError, match=r"GPU|CUDA"):
        gp.trace(small_pipeline("cpu"))


def test_bad_arguments_name_the_cure():
    with pytest.raises(ArgumentError, match=r"gp\.wrap"):
        gp.trace(lambda: None)
    with pytest.raises(ArgumentError, match="reset is True"):
        gp.trace(small_pipeline("cpu"), reset=True)


@pytest.mark.gpu
@pytest.mark.programmatic
def test_a_users_kernels_show_the_phases_that_they_were_given():
    staged, unaware = gp.Kernel(SOURCE, "staged", waits=True), gp.Kernel(SOURCE, "unaware")

    @gp.wrap
    def three(x):
        y = torch.empty_like(x)
        staged.launch((2, 3, 2), (16, 3, 2), y, 0, 3 * SPIN_NS)
        staged.launch(4, (16, 3), y, SPIN_NS, SPIN_NS)
        unaware.launch(1, 1, y, SPIN_NS)
        return y

    found = gp.trace(three, torch.zeros(1, device="cuda"))
    assert (found.name, found.missing_nodes) == ("three", 0)
    assert 0 < found.clock_resolution_ns < 2000
    for timeline in (found.plain, found.programmatic):
        first, second, third = timeline.spans
        assert [span.blocks for span in timeline.spans] == [12, 4, 1]
        assert first.end_ns - first.trigger_ns >= 2 * SPIN_NS
        assert second.prefetched_ns[0] - second.start_ns >= SPIN_NS
        assert second.waited_ns[0] >= first.end_ns
        assert third.waited_ns == third.entry_ns
        assert third.end_ns - third.start_ns >= SPIN_NS
        assert third.trigger_ns is None
    assert found.plain.spans[1].start_ns >= found.plain.spans[0].end_ns
    assert found.programmatic.spans[1].start_ns >= found.programmatic.spans[0].trigger_ns - 2000
    assert found.programmatic.spans[1].start_ns < found.programmatic.spans[0].end_ns


@pytest.mark.gpu
def test_a_pipeline_keeps_its_names_its_values_and_the_flag(tmp_path):
    pipe = small_pipeline("cuda")
    x = torch.randn(2, 256, dtype=torch.bfloat16, device="cuda")
    before = pipe(x=x)["y"]
    found = gp.trace(pipe, tokens=2)
    assert [span.step for span in found.programmatic.spans] == ["h", "y"]
    assert found.programmatic.spans[1].weight_bytes == pipe.weights["w"].nbytes
    assert found.dims == {"tokens": 2, "hidden": 256, "width": 512}
    assert not gp.get_pdl()
    assert torch.equal(pipe(x=x)["y"], before)
    found.save(tmp_path / "saved.json")
    assert gp.Trace.load(tmp_path / "saved.json") == found


@pytest.mark.gpu
def test_the_traced_build_computes_the_same_bits():
    weight = gp.Weight.quantize(torch.randn(512, 256, device="cuda"))
    x = torch.randn(2, 256, dtype=torch.bfloat16, device="cuda")
    y = torch.empty(2, 512, dtype=torch.bfloat16, device="cuda")
    step = gp.wrap(lambda x, y: gp.ops.linear(x, weight, out=y), static=["y"])
    gp.trace(step, x, y, reset=y.zero_)  # Its last replay is a traced one.
    assert torch.equal(y, gp.ops.linear(x, weight))


@pytest.mark.gpu
def test_torchs_kernels_lie_between_ours():
    gain = gp.Weight(torch.ones(256, dtype=torch.bfloat16, device="cuda"))
    step = gp.wrap(lambda x: gp.ops.rmsnorm(gp.ops.rmsnorm(x, gain).sin().clone(), gain))
    found = gp.trace(step, torch.randn(2, 256, dtype=torch.bfloat16, device="cuda"))
    print(found, found.plain)
    assert found.missing_nodes == 0
    assert [span.blocks for span in found.plain.spans] == [2, 0, 0, 2]
    assert "elementwise" in found.plain.spans[1].name
    assert all(a.start_ns < b.start_ns for a, b in itertools.pairwise(found.plain.spans))


@pytest.mark.gpu
def test_a_step_of_torch_alone_is_traced():
    found = gp.trace(gp.wrap(lambda x: x.sin().cos()), torch.ones(8, device="cuda"))
    assert [span.blocks for span in found.programmatic.spans] == [0, 0]
    assert found.programmatic.spans[0].start_ns == 0
