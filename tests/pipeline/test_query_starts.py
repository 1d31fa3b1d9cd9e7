"""A call with `query_starts` against the same rows with a block table each."""

import numpy as np
import pytest
import torch
from support.models import distance
from support.pipelines import RELEASED_LLAMA, SMALL_LLAMA, edited_copy, small_pipeline

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.pipeline import registry

DIMS = SMALL_LLAMA | {"tokens": [4, 16]}


def calls(lengths, device):
    """The inputs with a table for each row, and with one for each sequence."""
    counts = torch.tensor(lengths)
    tables = torch.arange(2 * len(lengths)).flip(0).view(-1, 2)
    rows = {
        "ids": torch.randint(512, (sum(lengths),)),
        "positions": torch.cat([torch.arange(length) for length in lengths]),
    }
    starts = torch.tensor([0, *counts.cumsum(0)])
    each = {"block_tables": tables.repeat_interleave(counts, 0)}
    shared = {"block_tables": tables, "query_starts": starts}
    return [{k: v.to(device) for k, v in (rows | form).items()} for form in (each, shared)]


@pytest.mark.parametrize("pipeline", ["llama", RELEASED_LLAMA], ids=["shipped", "released"])
def test_both_forms_give_the_same_logits_and_cache(device, pipeline):
    one, other = (gp.load(pipeline, DIMS, device=device, precision="bf16") for _ in range(2))
    for lengths in [[5, 0, 1]] * 3 + [[2, 3, 1, 4], [3], [70, 9]]:  # The last is past the buckets.
        each, shared = calls(lengths, device)
        with gp.pdl(True):
            assert distance(other(**shared)["logits"], one(**each)["logits"].float().cpu()) < 0.01
        assert distance(other.state["keys.1"], one.state["keys.1"].float().cpu()) < 0.01
    narrow = shared | {"query_starts": shared["query_starts"].int()}
    assert torch.equal(other(**narrow)["logits"], other(**shared)["logits"])
    assert list(other.inputs) == ["ids", "positions", "block_tables"]


@pytest.mark.programmatic
def test_tools_make_up_a_table_for_each_sequence(device):
    pipe = gp.load("llama", DIMS, device=device)
    starts = torch.tensor([0, 3, 4], device=device)
    assert gp.pipeline.as_step(pipe, query_starts=starts)[2]["block_tables"].shape == (2, 2)
    with gp.pdl(True):
        view = pipe.graph(query_starts=starts)
    assert len(view.nodes) > len(pipe.graph().nodes)
    assert {edge.kind for edge in view.edges} == {"programmatic"}


def test_run_takes_it_from_a_file(cli, tmp_path):
    dims = [f"--dim={name}={size}" for name, size in SMALL_LLAMA.items()]
    found = []
    for form in calls([3, 2], "cpu"):
        torch.manual_seed(0)
        form["ids"] = torch.arange(5)
        np.savez(tmp_path / "in.npz", **form)
        inputs = [f"--input={name}={tmp_path / 'in.npz'}" for name in form]
        output = tmp_path / f"{len(form)}.npy"
        status, _, errors = cli("run", "llama", *dims, *inputs, "--device=cpu", "--output", output)
        assert status == 0, errors
        found.append(torch.from_numpy(np.load(output)))
    assert distance(*found) < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_starts": [0, 5]}, "'query_starts' is a list"),
        ({"query_starts": torch.zeros(3)}, "'query_starts' is torch.float32"),
        ({"query_starts": torch.tensor([0])}, r"expected \[sequences \+ 1\]"),
        ({"query_starts": torch.tensor([[0, 5]])}, r"'query_starts' has shape \[1, 2\]"),
        ({"query_starts": torch.tensor([0, 5])}, r"'block_tables' has .*; expected \[1, 2\]"),
    ],
)
def test_bad_inputs_are_named(change, message):
    with pytest.raises(ArgumentError, match=message):
        gp.load("llama", DIMS, device="cpu")(**calls([3, 2], "cpu")[1] | change)


def test_tables_in_the_other_form_are_explained():
    pipe, (each, shared) = gp.load("llama", DIMS, device="cpu"), calls([3, 2], "cpu")
    with pytest.raises(ArgumentError, match=r"\[2, 2\], a table for each sequence of query_starts"):
        pipe(**shared | each)
    del shared["query_starts"]
    with pytest.raises(ArgumentError, match=r"\[5, 2\], a table for each row; with query_starts"):
        pipe(**shared)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("{op: same, x: block_tables, out: t}", "step 't.0' needs a block table for each row"),
        ("{op: same, x: positions, out: positions}", "'attention.0' takes positions that are not"),
    ],
)
def test_a_pipeline_that_might_compute_something_else_says_why(tmp_path, monkeypatch, step, reason):
    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("same", lambda x: x.clone())
    path = edited_copy(tmp_path, "llama", "  - {name: qkv,", f"  - {step}\n  - {{name: qkv,")
    with pytest.raises(ArgumentError, match=f"takes no query_starts, since .*{reason}"):
        gp.load(path, DIMS, device="cpu")(**calls([3, 2], "cpu")[1])


def test_a_pipeline_without_attention_takes_none():
    with pytest.raises(ArgumentError, match="takes no query_starts, since it has no attention"):
        small_pipeline("cpu")(query_starts=torch.tensor([0, 1]))
