import json

import pytest
import torch

import graphpdl as gp
from graphpdl.cli import main
from graphpdl.errors import CompileError
from graphpdl.runtime import toolchain
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.diagnosis import what_runs_on

RACY = """
import torch, graphpdl as gp
from support import planted

def make():
    x, w = torch.empty(2, 128, device="meta")
    return gp.wrap(lambda x: planted.add("warp_skips_wait", x + 1, w)), (x,)
"""
SMALL = ["rmsnorm_gemm", "--dim", "hidden=256", "--dim", "width=512", "--dim", "tokens=1,4"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, capsys.readouterr().out

    return run


def test_check_covers_every_bucket(command, device):
    status, printed = command("check", *SMALL, "--device", str(device), "--json")
    runs = json.loads(printed)["runs"]
    assert status == 0, printed
    assert [run["dims"] for run in runs] == [{"tokens": 1}, {"tokens": 4}]
    assert [len(run["passed" if device.type == "cuda" else "unchecked"]) for run in runs] == [2, 2]


def test_strict_fails_on_what_is_unchecked(command):
    status, printed = command("check", *SMALL, "--device", "cpu", "--strict")
    assert status == 1
    assert "unchecked: rmsnorm, linear" in printed


def test_a_race_fails_the_command(command, tmp_path, monkeypatch):
    (tmp_path / "racy_step.py").write_text(RACY)
    monkeypatch.syspath_prepend(tmp_path)
    status, printed = command("check", "racy_step:make")
    assert status == 1
    assert "race: warp_skips_wait" in printed


def test_doctor_says_what_will_run(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHPDL_CACHE_DIR", str(tmp_path / "[bold]"))
    status, printed = command("doctor")
    assert status == 0, printed
    assert gp.__version__ in printed
    assert str(tmp_path / "[bold]") in printed
    assert ("nothing is replayed" in printed) == (not torch.cuda.is_available())


@pytest.mark.gpu
def test_doctor_finds_nothing_wrong_on_hopper(command):
    facts = json.loads(command("doctor", "--json")[1])["facts"]
    assert [fact for fact in facts if fact["status"] != "ok"] == []


def test_doctor_reports_a_missing_tool_and_goes_on(command, monkeypatch):
    def missing():
        raise CompileError("nvdisasm was not found")

    monkeypatch.setattr(toolchain, "find_nvdisasm", missing)
    status, printed = command("doctor", "--json")
    statuses = {fact["name"]: fact["status"] for fact in json.loads(printed)["facts"]}
    assert (status, statuses["disassembler"], statuses["compiler"]) == (1, "broken", "ok")


@pytest.mark.parametrize(
    ("capability", "words"),
    [((8, 0), "plain edges"), ((9, 0), "the kernels run"), ((10, 0), "only your own kernels")],
)
def test_each_generation_is_told_what_it_gets(capability, words):
    assert words in what_runs_on(Gpu("card", capability, 100, 0))
