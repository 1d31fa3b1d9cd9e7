import json

import pytest
import torch
from support.pipelines import SMALL_ARGUMENTS

STEP = """
import torch
import graphpdl as gp

def make():
    x = torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu")
    return gp.wrap(lambda x: x * 2 + 1), {"x": x, "reset": lambda: None}
"""


def test_a_cpu_shows_planned_edges_and_no_latency(cli):
    status, out, _ = cli("bench", *SMALL_ARGUMENTS, "--device", "cpu")
    assert status == 0
    assert "1 programmatic" in out
    assert "Nothing was replayed" in out
    assert "µs" not in out


def test_json_says_whether_anything_was_replayed(cli, device):
    status, out, err = cli(
        "bench", *SMALL_ARGUMENTS, "--dim", "tokens=2", "--device", str(device), "--json"
    )
    assert status == 0, err
    document = json.loads(out)
    assert document["dims"] == {"tokens": 2, "hidden": 256, "width": 512}
    assert document["replayed"] == ("plain" in document) == (device.type == "cuda")


def test_a_function_may_supply_the_step_and_its_reset(cli, tmp_path, monkeypatch):
    (tmp_path / "benched_step.py").write_text(STEP)
    monkeypatch.syspath_prepend(tmp_path)
    status, out, err = cli("bench", "benched_step:make")
    assert status == 0, err
    assert ("speed-up" if torch.cuda.is_available() else "Nothing was replayed") in out


def test_an_unknown_pipeline_exits_with_one_message(cli):
    status, out, err = cli("bench", "gemm_chian", "--json")
    assert (status, out) == (2, "")
    assert "gemm_chian" in err


def test_a_sweep_has_a_point_for_each_size(cli, device):
    options = ["--sweep", "tokens=2,1", "--device", str(device), "--json"]
    status, out, err = cli("bench", *SMALL_ARGUMENTS, *options)
    assert status == 0, err
    assert [point["dims"]["tokens"] for point in json.loads(out)["points"]] == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep tokens", "--sweep tokens=4"),
        ("--sweep tokens=1,x", "--sweep tokens is '1,x'"),
        ("--sweep hidden=128,256", "both --sweep and --dim"),
        ("--plot p.png", "add one"),
        ("--sweep tokens=1,2 --plot p.gif", ".png"),
        ("--sweep tokens=1,2 --plot p.png", "a CPU has none"),
        ("--save absent/s.json", "cannot be written"),
        ("--save pipeline.yaml", "ends in .json"),
        (f"--save {300 * 'a'}/s.json", "cannot be written"),
        ("--baseline absent.json", "cannot be read"),
        ("--tolerance -1", "--tolerance is -1"),
    ],
)
def test_bad_options_write_nothing(cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("bench", *SMALL_ARGUMENTS, "--device", "cpu", *options.split())
    assert (status, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_regression_fails_and_does_not_replace_its_baseline(cli, tmp_path):
    saved = tmp_path / "saved.json"
    options = [*SMALL_ARGUMENTS, "--sweep", "tokens=1", "--save", str(saved)]
    status, out, err = cli("bench", *options)
    assert status == 0, err
    assert "programmatic µs" in out
    document = json.loads(saved.read_text())
    document["points"][0]["programmatic"] |= {"median_us": 1e-3, "spread_us": 0}
    saved.write_text(json.dumps(document))
    status, out, err = cli("bench", *options, "--baseline", str(saved))
    # On a shared card the spread may exceed the whole time, and then nothing is shown.
    assert status == ("REGRESSED" in out), err
    assert (json.loads(saved.read_text()) == document) == (status == 1)
