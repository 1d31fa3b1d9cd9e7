from dataclasses import replace

import pytest
import torch
from support.cards import CARD, OTHERS

import graphpdl as gp
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.graph.edges import Link, decide
from graphpdl.ops.dispatch import target_of
from graphpdl.runtime import device as devices
from graphpdl.runtime import driver, environment
from graphpdl.runtime.device import H100, as_chosen, resolve, runs_kernels, why_references
from graphpdl.runtime.jit.compiler import architecture_of
from graphpdl.runtime.jit.program import Geometry, Program

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _no_notice_given_yet_and_no_choice(monkeypatch):
    monkeypatch.delenv(environment.KERNELS, raising=False)
    monkeypatch.delenv(environment.CAPABILITY, raising=False)
    runs_kernels.cache_clear()
    yield
    runs_kernels.cache_clear()


@pytest.mark.parametrize(
    ("capability", "cuda", "why"),
    [
        ((7, 5), "13.0", "capability 7.5 and the kernels need 8.0 to 12.x"),
        ((13, 0), "13.0", "capability 13.0 and the kernels need 8.0 to 12.x"),
        ((12, 9), "13.0", "capability 12.9, which needs a later nvidia-cuda-nvrtc"),
        ((8, 0), "12.8", "built for CUDA 12.8"),
        ((12, 0), "12.8", "built for CUDA 12.8"),
    ],
)
def test_a_card_without_kernels_gets_one_notice(monkeypatch, caplog, capability, cuda, why):
    monkeypatch.setattr(devices, "gpu_of", lambda _: replace(H100, capability=capability))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert [target_of(CUDA) for _ in range(3)] == [None] * 3
    (notice,) = caplog.messages
    assert why in notice
    assert "the torch references run, with plain edges" in notice


@pytest.mark.parametrize("card", OTHERS.values(), ids=OTHERS)
def test_ampere_and_later_get_the_portable_kernels(card):
    assert why_references(as_chosen(card), "13.0") is None
    assert not as_chosen(card).is_hopper


def test_the_environment_chooses_among_hoppers_paths(monkeypatch):
    found = {}
    for value in ("", "auto", "portable", "reference"):
        monkeypatch.setenv("GRAPHPDL_KERNELS", value)
        gpu = as_chosen(H100)
        found[value] = gpu.is_hopper, why_references(gpu, "13.0")
        assert target_of(torch.device("meta")) == H100
    assert found == {
        "": (True, None),
        "auto": (True, None),
        "portable": (False, None),
        "reference": (False, "GRAPHPDL_KERNELS is reference"),
    }


def test_a_stand_in_gets_the_older_cards_ptx_and_shared_memory_and_no_pdl(monkeypatch):
    monkeypatch.setenv("GRAPHPDL_CAPABILITY", "8.6")
    gpu = as_chosen(H100)
    assert (architecture_of(gpu), gpu.shared_bytes) == ("compute_86", 99 << 10)
    assert (gpu.is_hopper, gpu.has_pdl) == (False, False)
    assert decide(Link("kernel", "kernel", waits=True), True, gpu.capability)[0] == "plain"
    with pytest.raises(DeviceError, match=r"is 8\.6, but A100 has only 8\.0"):
        as_chosen(OTHERS["8.0"])
    monkeypatch.setenv("GRAPHPDL_CAPABILITY", "8.0")
    assert as_chosen(OTHERS["8.9"]).shared_bytes == 99 << 10


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("GRAPHPDL_KERNELS", "hopper", "auto, portable or reference"),
        ("GRAPHPDL_CAPABILITY", "80", "8.0, 8.6, 8.7 or 8.9"),
    ],
)
def test_a_bad_choice_is_named_even_on_a_cpu(monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ArgumentError, match=f"{variable} is '{value}'; expected {expected}"):
        gp.ops.sample(torch.ones(2, 16).bfloat16())


def test_compute_capability_8_gets_plain_edges_whatever_the_flag():
    assert decide(Link("kernel", "kernel", waits=True), True, (8, 0))[0] == "plain"


def test_a_cpu_gets_one_notice_for_all_ops(caplog):
    x = torch.ones(2, 16).bfloat16()
    gp.ops.sample(gp.ops.linear(gp.ops.rmsnorm(x, x[0]), x))
    (notice,) = caplog.messages
    assert "on cpu the torch references run" in notice


def test_meta_tensors_are_planned_for_hopper_in_silence(caplog):
    assert target_of(torch.device("meta")).is_hopper
    assert not caplog.messages


@pytest.mark.parametrize("version", ["12.8", None])
def test_hopper_with_another_cuda_is_an_error_and_no_fallback(monkeypatch, version):
    monkeypatch.setattr(devices, "gpu_of", lambda _: H100)
    monkeypatch.setattr(torch.version, "cuda", version)
    with pytest.raises(DeviceError, match=f"built for CUDA {version}.*need CUDA 13"):
        target_of(CUDA)


def test_the_default_device_is_the_gpu_if_there_is_one():
    assert resolve(None) == (CUDA if torch.cuda.is_available() else torch.device("cpu"))
    assert resolve("cpu:0") == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "meta", "", "cuda:x", -1, 1.5])
def test_an_unknown_device_is_named(name):
    with pytest.raises(ArgumentError, match=f"device is {name!r}; expected 'cpu', 'cuda'"):
        resolve(name)


def test_a_missing_gpu_is_named():
    count = torch.cuda.device_count()
    with pytest.raises(DeviceError, match=f"torch sees {count} GPUs"):
        resolve(f"cuda:{count}")


@pytest.mark.gpu
def test_a_card_gets_its_kernels_in_silence(caplog):
    assert resolve("cuda") == resolve(0) == CUDA
    assert target_of(CUDA).sm_count == torch.cuda.get_device_properties(0).multi_processor_count
    assert not caplog.messages


@pytest.mark.gpu
def test_a_launch_cannot_exceed_the_cards_shared_memory():
    program = Program("__global__ void idle() {}", "idle", "idle", waits=False)
    program.launch(CUDA, Geometry((1, 1, 1), (32, 1, 1), CARD.shared_bytes), [])
    with pytest.raises(DeviceError, match="cuLaunchKernelEx"):
        program.launch(CUDA, Geometry((1, 1, 1), (32, 1, 1), CARD.shared_bytes + 1024), [])


@pytest.mark.gpu
@pytest.mark.hopper
def test_an_h100_sxm_is_the_card_that_meta_tensors_plan_for():
    if CARD.name != "NVIDIA H100 80GB HBM3":
        pytest.skip("needs an H100 SXM")
    assert replace(CARD, name=H100.name) == H100
    assert driver.peak_rates(0) == (H100.memory_gb_s, H100.clock_mhz)


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_driver_counts_the_clusters_that_fit():
    ones, pairs, eights = driver.clusters_held(0, [1, 2, 8])
    assert (ones, pairs) == (CARD.sm_count, CARD.sm_count // 2)
    assert 0 < eights <= CARD.sm_count // 8
