import json
import math
from pathlib import Path

import pytest
import torch
from support.cards import OTHERS
from support.pipelines import SMALL_ARGUMENTS

import graphpdl as gp
from graphpdl.errors import CompileError
from graphpdl.measure import agreement
from graphpdl.runtime import diagnosis
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.diagnosis import what_has_run_on, what_runs_on
from graphpdl.runtime.jit import toolchain

RACY = """
import torch, graphpdl as gp
from support import planted

def make():
    x, w = torch.empty(2, 128, device="meta")
    return gp.wrap(lambda x: planted.add("warp_skips_wait", x + 1, w)), (x,)
"""
SMALL = [*SMALL_ARGUMENTS, "--dim", "tokens=1,4"]


@pytest.mark.slow
@pytest.mark.programmatic
def test_check_covers_every_bucket(cli, device):
    status, printed, _ = cli("check", *SMALL, "--device", str(device), "--json")
    runs = json.loads(printed)["runs"]
    assert status == 0, printed
    assert [run["dims"] for run in runs] == [{"tokens": 1}, {"tokens": 4}]
    assert [len(run["passed" if device.type == "cuda" else "unchecked"]) for run in runs] == [2, 2]


def test_strict_fails_on_what_is_unchecked(cli):
    status, printed, _ = cli("check", *SMALL, "--device", "cpu", "--strict")
    assert status == 1
    assert "unchecked: rmsnorm, linear" in printed


def test_a_race_fails_the_command(cli, tmp_path, monkeypatch):
    (tmp_path / "racy_step.py").write_text(RACY)
    monkeypatch.syspath_prepend(tmp_path)
    status, printed, _ = cli("check", "racy_step:make")
    assert status == 1
    assert "race: warp_skips_wait" in printed


@pytest.mark.slow
def test_doctor_says_what_will_run(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHPDL_CACHE_DIR", str(tmp_path / "[bold]"))
    status, printed, _ = cli("doctor")
    assert status == 0, printed
    assert gp.__version__ in printed
    assert str(tmp_path / "[bold]") in printed
    assert ("nothing is replayed" in printed) == (not torch.cuda.is_available())


@pytest.mark.gpu
def test_doctor_finds_nothing_wrong_and_compares_each_op(cli):
    facts = json.loads(cli("doctor", "--json")[1])["facts"]
    assert [fact for fact in facts if fact["status"] != "ok"] == []
    compared = next(fact["detail"] for fact in facts if fact["name"] == "cuda:0 ops")
    assert all(case.name in compared for case in agreement._cases()), compared


def test_doctor_names_a_misspelt_variable(cli, monkeypatch):
    monkeypatch.setenv("GRAPHPDL_KERNELS", "fast")
    status, printed, _ = cli("doctor", "--json")
    first = json.loads(printed)["facts"][0]
    assert (status, first["status"]) == (1, "broken")
    assert "GRAPHPDL_KERNELS is 'fast'" in first["detail"]


def test_the_comparison_credits_no_reference_as_a_kernel():
    assert agreement.compare(torch.device("cpu")) == ("ok", "these agree with the references: ")


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_the_comparison_names_a_wrong_result(monkeypatch, factor):
    factors = iter([1, factor])
    case = agreement._Case("halves", lambda x: x * next(factors), {"x": torch.ones(4)})
    monkeypatch.setattr(agreement, "_cases", lambda: [case])
    status, words = agreement.compare(torch.device("cpu"))
    assert status == "broken"
    assert words.startswith(f"halves is {factor - 1:.1%} off")


@pytest.mark.slow
def test_doctor_reports_a_missing_tool_and_goes_on(cli, monkeypatch):
    def missing():
        raise CompileError("nvdisasm was not found")

    monkeypatch.setattr(toolchain, "find_nvdisasm", missing)
    status, printed, _ = cli("doctor", "--json")
    statuses = {fact["name"]: fact["status"] for fact in json.loads(printed)["facts"]}
    assert (status, statuses["disassembler"], statuses["compiler"]) == (1, "broken", "ok")


def test_doctor_shows_where_the_shipped_pipelines_lie(cli):
    facts = {fact["name"]: fact for fact in json.loads(cli("doctor", "--json")[1])["facts"]}
    assert Path(facts["pipelines"]["detail"], "models", "llama.yaml").is_file()


@pytest.mark.parametrize(
    ("capability", "cuda", "status", "ending"),
    [
        ((7, 5), "13.0", "limited", "7.5 and the kernels need 8.0 to 12.x"),
        ((8, 0), "13.0", "ok", "the portable kernels run, in graphs with plain edges"),
        ((8, 9), "12.8", "limited", "for CUDA 12.8 and the kernels need a CUDA 13 build"),
        ((9, 0), "13.0", "ok", "Hopper's own kernels run, in graphs with programmatic edges"),
        ((9, 0), "12.8", "broken", "install a CUDA 13 build of torch 2.11 or later"),
        ((10, 0), "13.0", "ok", "the portable kernels run, in graphs with programmatic edges"),
        ((12, 0), "12.8", "limited", "for CUDA 12.8 and the kernels need a CUDA 13 build"),
    ],
)
def test_each_generation_is_told_what_it_gets(capability, cuda, status, ending):
    found, words = what_runs_on(Gpu("card", capability, 100, 0), cuda)
    assert found == status
    assert words.endswith(ending)


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("NVIDIA H100 80GB HBM3", "2.11.0+cu130", "is tested on this card"),
        ("NVIDIA H100 80GB HBM3", "2.13.0+cu130", "This torch is untried"),
        ("NVIDIA H100 PCIe", "2.11.0+cu130", "This card is untried"),
        ("NVIDIA H200", "2.11.0+cu130", "This card is untried"),
    ],
)
def test_only_one_card_with_one_torch_is_called_tested(name, version, words):
    assert words in what_has_run_on(Gpu(name, (9, 0), 132, 0), version)


def test_a_portable_card_is_told_what_was_run_and_what_only_compiled():
    ada, thor = (what_has_run_on(Gpu("card", each, 1, 0), "2.11.0") for each in [(8, 9), (11, 0)])
    assert thor.startswith("This card is untried")
    assert thor.endswith("also ran from PTX for 8.0 and 8.6")
    assert ada == f"{thor}. For 8.9 the tests compile and inspect them"
    assert {card.capability for card in OTHERS.values()} == set(diagnosis._INSPECTED)


def test_the_test_for_other_cards_passes_where_torch_works(device):
    assert diagnosis._fault_of(device, kernels=False) is None


def test_a_card_that_torch_has_no_code_for_is_told_so(monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")

    monkeypatch.setattr(torch, "full", fail)
    fault = diagnosis._fault_of(torch.device("cpu"), kernels=False)
    assert "no kernel image is available); check that this torch" in fault
