import pytest
import torch

import graphpdl as gp
from graphpdl.errors import CaptureError

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def doubles_after_waiting(source, target):
    tl.extra.cuda.gdc_wait()
    offsets = tl.arange(0, 256)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


@pytest.mark.programmatic
def test_a_declared_triton_kernel_gets_a_programmatic_edge_and_writes_to_its_argument():
    def function(x, out):
        doubles_after_waiting[(1,)](x + 1, out)

    gp.declare_waits("doubles_after_waiting")
    step = gp.wrap(function)
    with gp.pdl(True):
        for x in torch.randn(4, 256, device="cuda"):
            out = torch.zeros_like(x)
            step(x, out)
            assert out.equal(2 * (x + 1))
        (edge,) = step.graph(x, out).edges
    assert (edge.target.name, edge.kind) == ("doubles_after_waiting", "programmatic")


def test_a_triton_kernel_on_the_default_stream_is_an_error():
    def function(x):
        y = x + 1
        with torch.cuda.stream(torch.cuda.default_stream()):
            doubles_after_waiting[(1,)](y, y)
        return y

    with pytest.raises(CaptureError, match=r"test_triton.py:\d+: a Triton kernel runs on a stream"):
        gp.wrap(function).capture(torch.zeros(256, device="cuda"))
