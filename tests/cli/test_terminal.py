"""Users' text stays text, and output that cannot be written is one message."""

import io
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from rich.text import Text
from support.pipelines import edited

from graphpdl.cli import main, terminal
from graphpdl.measure import sweep

ODD = "e\x1b[2J\x9b\r\x07\u202e[/red]"
SHOWN = r"e\x1b[2J\x9b\r\x07\u202e[/red]"


def is_text(output):
    return output.replace("\n", "").isprintable()


@pytest.fixture
def odd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = edited("name: mlp", f"name: {json.dumps(ODD)}")
    step = json.dumps(f"{ODD}\nforged")
    (tmp_path / "odd.yaml").write_text(edited("out: h}", f"out: h, name: {step}}}", text))
    return "odd.yaml", "--device", "cpu"


@pytest.mark.parametrize("name", ["run", "graph", "bench"])
def test_names_are_shown_with_escapes(cli, odd, name):
    status, out, err = cli(name, *odd)
    assert status == 0, err
    assert SHOWN in out
    assert is_text(out + err)
    assert "\nforged" not in out


def test_json_keeps_the_exact_name(cli, odd):
    assert json.loads(cli("graph", *odd, "--json")[1])["pipeline"] == ODD


@pytest.mark.parametrize("arguments", [[ODD], ["odd.yaml", ODD], ["odd.yaml", f"--{ODD}"]])
def test_errors_quote_the_command_line_as_text(cli, odd, arguments):
    status, _, err = cli("run", *arguments)
    assert status == 2
    assert "\x1b[2J" not in err
    assert r"\x1b[2J" in err


def test_prints_warnings_and_log_records_need_no_care(tmp_path):
    (tmp_path / "noisy.py").write_text(
        f"import logging, warnings\nodd = {ODD!a}\nprint(odd, 'µs')\n"
        "warnings.warn(odd + ' warned')\n"
        "warnings.warn('graphpdl: ' + odd)\n"
        "logging.getLogger('graphpdl').warning('%s logged', odd)\nraise SystemExit(0)"
    )
    done = subprocess.run(
        [sys.executable, "-m", "graphpdl", "schema", "--import", "noisy"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.stdout == f"{SHOWN} \\xb5s\n", done.stderr
    assert f"{SHOWN} warned" in done.stderr
    assert f"graphpdl: {SHOWN}" in done.stderr.splitlines()
    assert f"{SHOWN} logged" in done.stderr


def test_our_own_styles_get_through(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with terminal.escaping():
        type(terminal.stdout)(stderr=False).print(Text("a\x1b[2J", "bold"))
    assert screen.getvalue() == "\x1b[1ma\\x1b[2J\x1b[0m\n"


def test_a_plot_draws_names_as_text():
    times = {"median_us": 1.0}
    point = {"name": f"$\\nope$ {ODD}", "gpu": "H100", "dims": {"$\\no$": 1}, "speedup": 1}
    point |= {"plain": times, "programmatic": times, "speedup_interval": (1, 1)}
    point |= {"weight_bytes": 0, "ceiling_bytes_per_second": 1}
    drawn = sweep.picture("$\\no$", [point], ".svg")
    assert ElementTree.fromstring(drawn).tag.endswith("svg")
    assert b"$\\nope$" in drawn


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def full_disk():
    return open("/dev/full", "w")


@pytest.mark.parametrize(("sink", "status"), [(full_disk, 2), (closed_pipe, 141)])
def test_a_full_disk_is_one_message_and_a_closed_pipe_none(odd, capsys, monkeypatch, sink, status):
    message = "error: cannot write to stdout: No space left on device; the output is incomplete\n"
    for arguments in (["schema"], ["graph", *odd], ["run", *odd, "--json"], ["run", "--help"]):
        with sink() as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            with pytest.raises(SystemExit, match=f"^{status}$"):
                main(arguments)
        assert capsys.readouterr().err == (message if status == 2 else "")


def test_the_status_is_2_even_if_the_message_is_lost_too():
    with full_disk() as both:
        arguments = [sys.executable, "-m", "graphpdl", "--version"]
        assert subprocess.run(arguments, stdout=both, stderr=both).returncode == 2
