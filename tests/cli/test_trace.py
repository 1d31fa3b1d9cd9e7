import json
from functools import partial
from pathlib import Path

import pytest
from support.pipelines import SMALL_ARGUMENTS

import graphpdl as gp

SAVED = str(Path(__file__).parents[2] / "traces" / "llama.json")


@pytest.fixture
def trace(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(cli, "trace")


def test_a_saved_trace_is_summarised_and_nothing_is_written(trace, tmp_path):
    status, out, _ = trace(SAVED)
    assert status == 0
    assert all(words in out for words in ("gate_up (linear)", "lost µs", "ticks every", "costs"))
    assert not list(tmp_path.iterdir())


def test_a_saved_trace_is_drawn(trace, tmp_path):
    status, out, _ = trace(SAVED, "--picture", "layer.svg", "--kernels", "6:11", "--json")
    assert status == 0
    assert json.loads(out)["picture"] == "layer.svg"
    drawn = (tmp_path / "layer.svg").read_text()
    assert "qkv.1" in drawn
    assert "qkv.0" not in drawn


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.json"], "absent.json"),
        ([SAVED, "--dim", "tokens=2"], "saved trace"),
        ([SAVED, "--kernels", "0:2"], "--picture"),
        ([SAVED, "--picture", "a.png", "--kernels", "7"], "FROM:TO"),
        ([SAVED, "--picture", "a.png", "--kernels", "90:99"], "17 kernels"),
        ([SAVED, "--picture", "a.bmp"], ".png"),
        ([*SMALL_ARGUMENTS, "--output", "mine.yaml"], ".json"),
        ([*SMALL_ARGUMENTS, "--output", "absent/a.json"], "a folder that exists"),
        ([*SMALL_ARGUMENTS, "--device", "cpu"], "takes a CUDA GPU"),
    ],
)
def test_bad_input_exits_with_one_message(trace, tmp_path, arguments, words):
    status, out, err = trace(*arguments)
    assert (status, out) == (2, "")
    assert words in err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_recording_leaves_a_trace_and_a_picture(trace, tmp_path):
    status, out, err = trace(*SMALL_ARGUMENTS, "--dim", "tokens=2", "--json")
    assert status == 0, err
    document = json.loads(out)
    assert gp.Trace.load(document["saved"]).dims["tokens"] == 2
    assert (tmp_path / document["picture"]).read_bytes().startswith(b"\x89PNG")
