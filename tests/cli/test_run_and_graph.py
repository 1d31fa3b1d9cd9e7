import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.ops import bf16
from support.pipelines import MLP, edited

import graphpdl as gp
from graphpdl.cli import common
from graphpdl.errors import ArgumentError
from graphpdl.pipeline import registry


@pytest.fixture
def command(tmp_path, monkeypatch, cli):
    """Runs the command line beside mlp.yaml, for its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.yaml").write_text(MLP)
    return lambda line: cli(*line.split())


def test_help_does_not_import_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "graphpdl", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "run" in done.stdout
    assert "torch" not in done.stderr


def test_an_imported_module_gives_a_pipeline_its_op(command, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    (tmp_path / "sevens.py").write_text(
        "import graphpdl\ngraphpdl.register_op('sevens', lambda x: x.new_full(x.shape, 7))"
    )
    own = edited("outputs:", "  - {op: sevens, x: x, out: x}\noutputs:")
    (tmp_path / "own.yaml").write_text(own)
    assert "--import MODULE" in command("run own.yaml")[2]
    assert "expected a module's name" in command("--import sevens.py run own.yaml")[2]
    assert "from 7 to 7" in command("run own.yaml --import sevens")[1]
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.delitem(sys.modules, "sevens")
    assert "from 7 to 7" in command("--import sevens run own.yaml")[1]


READERS = {
    "y.npy": lambda path: torch.from_numpy(np.load(path)),
    "y.npz": lambda path: torch.from_numpy(np.load(path)["x"]),
    "y.pt": lambda path: torch.load(path)["x"],
    "y.safetensors": lambda path: load_file(path)["x"],
}


@pytest.mark.parametrize("file", READERS)
@pytest.mark.programmatic
def test_run_saves_what_the_library_gives_and_reads_it_back(command, device, file):
    x, pipe = bf16(4, 128), gp.load("mlp.yaml", device=device, seed=3)
    np.save("x.npy", x.float().numpy())
    for source in ("x.npy", file):
        line = f"run mlp.yaml --input x={source} --output {file} --seed 3 --device {device} --json"
        status, out, err = command(line)
        assert status == 0, err
        x = pipe(x=x.to(device))["x"].cpu()
        assert torch.equal(READERS[file](file).bfloat16(), x)
    document = json.loads(out)
    assert document["replayed"] == (device.type == "cuda")
    assert document["outputs"]["x"]["max"] == x.max().item()
    assert [(group["kind"], group["count"]) for group in document["edges"]] == [("programmatic", 3)]


def test_run_on_a_cpu_shows_the_planned_edges_and_claims_no_replay(command):
    status, out, _ = command("run gemm_chain --dim layers=1 --dim tokens=2 --device cpu")
    assert status == 0
    for phrase in ("[2, 2048]", "Planned for Hopper", "3 programmatic", "nothing was replayed"):
        assert phrase in out


def test_run_past_the_largest_bucket_says_that_nothing_was_replayed(command):
    np.save("x.npy", np.ones((5, 128)))
    status, out, _ = command("run mlp.yaml --input x=x.npy --device cpu")
    assert status == 0
    assert "past the largest bucket" in out


@pytest.mark.programmatic
def test_graph_gives_each_edge_a_kind_and_a_reason(command, device):
    for flag, kind in [("", "programmatic"), ("--no-pdl", "plain")]:
        line = f"graph mlp.yaml --device {device} {flag}"
        document = json.loads(command(f"{line} --json")[1])
        assert [edge["kind"] for edge in document["edges"]] == [kind] * 3
        assert document["edges"][0]["reason"] in command(line)[1]
    assert command("graph mlp.yaml --dot")[1].startswith("digraph")


def test_names_are_printed_as_they_were_written(command, tmp_path):
    (tmp_path / "odd.yaml").write_text(edited("name: mlp", "name: '[/red] :smile: {0}'"))
    for name in ("run", "graph"):
        assert "[/red] :smile: {0}" in command(f"{name} odd.yaml --device cpu")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "run wrong.yaml",
            "wrong.yaml:14: linear: x has 128 columns but weight 'down' expects 256",
        ),
        ("graph nothing.yaml", "nothing.yaml: no such file"),
        ("run .", "Is a directory"),
        ("run mlp.yaml --dim tokens", "expected the form --dim tokens=4"),
        ("run mlp.yaml --dim tokens=four", "expected a whole number"),
        ("run mlp.yaml --dim token=4", "did you mean 'tokens'"),
        ("run mlp.yaml --dim tokens=0", "expected sizes from 1 up"),
        ("run mlp.yaml --weights mlp.yaml", "cannot be read as safetensors"),
        ("run mlp.yaml --input x=none.npy", "No such file"),
        ("run mlp.yaml --input x=text.pt", "text.pt: cannot be read"),
        ("run mlp.yaml --input x=narrow.npy", "input 'x' has shape [1, 3]"),
        ("run mlp.yaml --input y=narrow.npy", "no input 'y'"),
        ("run mlp.yaml --output y.txt", ".safetensors"),
        ("run mlp.yaml --output none/y.npy", "a folder that exists"),
        ("graph mlp.yaml --dot", "choose one"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(command, tmp_path, line, message):
    (tmp_path / "wrong.yaml").write_text(edited("x: h,", "x: x,"))
    (tmp_path / "text.pt").write_text("hello")
    np.save("narrow.npy", np.ones((1, 3)))
    status, out, err = command(f"{line} --json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_module_colon_function_gives_a_step_and_its_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_steps.py").write_text(
        "import torch, graphpdl as gp\n"
        "def make(): return gp.wrap(lambda x, y: x + y), (torch.ones(1), torch.ones(1))\n"
        "def bare(): return print, ()\n"
    )
    subject = common.open_step("my_steps:make")
    assert subject.step(*subject.args, **subject.kwargs) == 2
    for target, message in [("my_steps:bare", "gp.wrap"), ("my_steps:none", "no function 'none'")]:
        with pytest.raises(ArgumentError, match=message):
            common.open_step(target)


UNUSUAL = {
    "sparse": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "quantised": lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8),
    "parameter": torch.nn.Parameter,
}
UNUSABLE = {
    "meta tensor": lambda x: x.to("meta"),
    "nested tensor": lambda x: torch.nested.nested_tensor(list(x)),
    "cannot hold": lambda x: x.to(torch.uint8).view(torch.float4_e2m1fn_x2),
    "cannot be read": lambda x: torch.sparse_coo_tensor(
        [[0], [10**9]], [1.0], x.shape, check_invariants=False
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_tensor_gives_the_result_of_its_values(command, kind):
    x = torch.randint(-2, 3, (4, 128)).float()
    torch.save(UNUSUAL[kind](x), "x.pt")
    status, _, err = command("run mlp.yaml --input x=x.pt --output y.npy --device cpu")
    assert status == 0, err
    expected = gp.load("mlp.yaml", device="cpu")(x=x.bfloat16())["x"]
    assert np.load("y.npy").tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("words", UNUSABLE)
def test_a_tensor_without_usable_values_is_one_message(command, words):
    torch.save(UNUSABLE[words](torch.ones(4, 128)), "x.pt")
    status, out, err = command("run mlp.yaml --input x=x.pt --device cpu")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err
