import dataclasses
import subprocess
import sys

import pytest
import torch
from support.pipelines import SMALL_LLAMA, small_pipeline

import graphpdl as gp
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.measure.latency import Latency, Measurement

pytestmark = pytest.mark.usefixtures("small_ceiling_buffer")


@pytest.mark.slow
def test_measure_is_both_the_function_and_its_package():
    script = (
        "import sys, graphpdl as gp\n"
        "assert 'torch' not in sys.modules\n"
        "import inspect, graphpdl.measure.tune as t\n"
        "from graphpdl.measure.latency import measure\n"
        "assert callable(t.tune) and callable(gp.measure)\n"
        "assert inspect.signature(gp.measure) == inspect.signature(measure)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_cpu_time_is_never_given_as_a_latency():
    with pytest.raises(DeviceError, match=r"GPU|CUDA"):
        gp.measure(small_pipeline("cpu"))
    with pytest.raises(DeviceError, match=r"GPU|CUDA"):
        gp.measure(gp.wrap(lambda x: x + 1), torch.ones(1))


def test_bad_arguments_name_the_cure():
    with pytest.raises(ArgumentError, match=r"gp\.wrap"):
        gp.measure(lambda: None)
    with pytest.raises(ArgumentError, match=r"gp\.load"):
        gp.measure("gemm_chain")
    with pytest.raises(ArgumentError, match="by name"):
        gp.measure(small_pipeline("cpu"), torch.ones(1))
    with pytest.raises(ArgumentError, match="reset is True"):
        gp.measure(small_pipeline("cpu"), reset=True)


def test_the_text_says_what_is_not_known():
    def latency(median_us, weight_bytes=10**9):
        return Latency._of([[median_us]], weight_bytes, ceiling=2.5e12)

    found = Measurement(
        "H100", latency(625.0), latency(500.0), 1.25, (1.2, 1.3), 20, 64, 0, 63, 63,
        10**9, 2.5e12, 0, "flooded", 3.0,
    )  # fmt: skip
    row = ["programmatic", "500.0", "500.0", "0.0", "2000", "80.0%"]
    assert str(found).splitlines()[2].split() == row
    for words, change in {
        "lower bound": {"foreign_kernels": 3},
        "and 3.0 MB of KV cache": {"cache_bytes": 3 * 10**6},
        "no measurable difference": {"speedup_interval": (0.99, 1.3)},
        "bytes read are unknown": {"weight_bytes": 0, "plain": latency(625.0, 0)},
    }.items():
        assert words not in str(found)
        assert words in str(dataclasses.replace(found, **change))


@pytest.mark.gpu
def test_the_kv_cache_counts_in_the_rates_of_measure_and_trace():
    pipe = gp.load("llama", SMALL_LLAMA, kv_cache="fp8")
    token = sum(cache[0, 0].nbytes for cache in pipe.state.values())
    found = gp.measure(pipe, tokens=2)
    assert found.cache_bytes == 2 * 128 * token
    read = found.plain.bytes_per_second * found.plain.median_us / 1e6
    assert read == pytest.approx(found.weight_bytes + found.cache_bytes)
    rows = {"positions": [8, 9, 10, 4], "query_starts": [0, 3, 4]}
    given = {name: torch.tensor(values, device="cuda") for name, values in rows.items()}
    assert gp.measure(pipe, **given).cache_bytes == (11 + 5) * token
    for inputs, tokens in [({"tokens": 2}, 2 * 128), (given, 11 + 5)]:
        trace = gp.trace(pipe, **inputs)
        [loss] = [loss for loss in trace.losses() if loss.cache_bytes]
        assert (loss.step, loss.cache_bytes) == ("attention", tokens * token)
        assert loss.name in ("attention", "attention_prefill")
        assert loss.ideal_us == pytest.approx(tokens * token / trace.ceiling_bytes_per_second * 1e6)


@pytest.mark.gpu
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.programmatic
def test_a_small_pipeline_is_measured_with_l2_cleared(flag):
    pipe = small_pipeline("cuda")
    gp.set_pdl(flag)
    found = gp.measure(pipe, tokens=1)
    assert gp.get_pdl() is flag
    assert (found.kernels, found.foreign_kernels, found.programmatic_edges) == (2, 0, 1), found
    assert found.weight_bytes == 256 * 2 + 512 * 256 + 4 * 2 * 4
    assert found.eviction_bytes > torch.cuda.get_device_properties(0).L2_cache_size
    assert "KV cache" not in str(found)
    assert found.plain.replays == found.programmatic.replays >= 18
    assert 0 < found.plain.median_us <= found.plain.p99_us
    assert found.speedup_interval[0] <= found.speedup <= found.speedup_interval[1]


@pytest.mark.gpu
def test_reset_comes_before_every_replay():
    counter, most = torch.zeros(2, 1, device="cuda")

    def count(x):
        most.copy_(most.maximum(counter.add_(1)))
        return x + counter

    step, x = gp.wrap(count), torch.ones(1, device="cuda")
    step(x), step(x), most.zero_()
    found = gp.measure(step, x, reset=counter.zero_)
    assert most.item() == 1
    assert found.foreign_kernels == found.kernels > 0
    assert found.plain.bytes_per_second is None


@pytest.mark.gpu
def test_the_flag_is_restored_when_reset_fails():
    def reset():
        if gp.get_pdl():
            raise KeyError

    with pytest.raises(KeyError):
        gp.measure(small_pipeline("cuda"), reset=reset)
    assert not gp.get_pdl()
