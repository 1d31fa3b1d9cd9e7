"""Several real processes against one: over gloo, and over NCCL with the ranks sharing a GPU."""

import re
import signal

import pytest
import torch
from support import models, rank_work, ranks, smollm
from support.models import distance, logits_of, oracle, tokens
from support.pipelines import edited_copy
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import ArgumentError

pytestmark = pytest.mark.slow

AS_CLOSE = 1.5
"""Of our error with one rank. Each rank rounds its part of a sum to bf16, and so does each add."""

each_count = pytest.mark.parametrize("count", [2, 4])
each_kind = pytest.mark.parametrize("kind", rank_work.DIMS)


def row_errors(logits, expected):
    return (logits.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


@each_kind
@each_count
@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.015), ("fp8", 0.1), ("int4", 0.015)])
def test_ranks_give_one_ranks_logits_for_a_seeded_model(device, kind, count, precision, most):
    """In FP8 the two runs soon round independently, by 2.7% in each of eight products.

    Rounding may also swap two of a token's experts.
    """
    ids = tokens(12)
    alone = rank_work.seeded_model(None, device, kind, precision, ids)
    first, *others = ranks.results(
        count, rank_work.seeded_model, kind, precision, ids, device=device
    )
    for path in ("logits", "prefilled"):
        errors = row_errors(first[path], alone[path])
        assert errors.quantile(1 if kind == "llama" else 0.75) < most, errors
    for found in (first, *others):
        assert torch.equal(found["logits"], first["logits"])
        assert torch.equal(found["programmatic"], first["logits"])
        assert found["drawn"] == first["drawn"]

    shapes = first["shapes"]
    assert shapes["qkv.0"] == (64 * (8 // count + 2), 256)
    assert shapes["keys.0"][2] == 1
    assert shapes["head"] == (512 // count, 256)
    assert shapes["down.1"] == ((256, 512 // count) if kind == "llama" else (8 // count, 256, 128))


@each_count
def test_ranks_are_as_close_to_transformers_as_one_is(tmp_path, count):
    """The vocabulary of 515 is left whole. Every expert is chosen, so none can be swapped."""
    changes = {
        "llama": {"vocab_size": 515},
        "mistral": {"sliding_window": 9, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
        "phi3": {"sliding_window": 9, "pad_token_id": None},
        "qwen2": {"tie_word_embeddings": True},
        "qwen3": {"head_dim": 32, "num_key_value_heads": 4},
        "qwen3_moe": {"moe_intermediate_size": 160, "num_experts": 4, "num_experts_per_tok": 4},
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    }
    folders, ids = [tmp_path / kind for kind in changes], tokens(24)
    for kind, folder in zip(changes, folders, strict=True):
        sizes = models.SIZES | {"hidden_size": 256, "num_attention_heads": 8} | changes[kind]
        models.seeded(AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    alone = rank_work.checkpoint_logits(None, "cpu", folders, ids)
    split = ranks.results(count, rank_work.checkpoint_logits, folders, ids)[-1]
    for folder, one, several in zip(folders, alone, split, strict=True):
        exact = logits_of(oracle(folder), ids)
        assert distance(several, exact) < AS_CLOSE * distance(one, exact) < 0.1, folder.name


def test_smollm2_is_split_by_three_ranks():
    folder, ids = smollm.first_layers(), tokens(16)
    (one,) = rank_work.checkpoint_logits(None, "cpu", [folder], ids)
    (several,) = ranks.results(3, rank_work.checkpoint_logits, [folder], ids)[0]
    exact = logits_of(oracle(folder), ids)
    assert distance(several, exact) < AS_CLOSE * distance(one, exact) < 0.1


def test_what_cannot_work_is_refused_on_every_rank_and_the_group_lives_on(tmp_path):
    model = smollm.first_layers()
    ungathered = edited_copy(tmp_path, "llama", "- {name: gather", "# {name: gather")
    first, second = ranks.results(2, rank_work.refusals, model, ungathered)
    for case, cause in {"bad id": "has the id 1000", "no file": "x: no such file"}.items():
        assert cause in second[case]
        assert first[case] == f"rank 1 failed, so all stop: {second[case]}"
    for found in (first, second):
        assert "gives a rank 256 of the 512 logits" in found["ungathered"]
        assert found["model"].startswith(f"{model}: ")
        assert "heads is 9, which 2 ranks cannot share equally; use 1 or 3 ranks" in found["model"]
        assert "rmsnorm-gemm does not say how 2 ranks are to divide it" in found["unsplit"]
        assert "rank 1 was given other steps, dims, params, precision or seed" in found["seeds"]
        assert "rank 1 was given other arguments of generate than rank 0" in found["prompts"]
        assert len(found["afterwards"][0]) == 2


def test_a_capture_would_know_the_group_of_either_kind_of_collective():
    assert ranks.results(2, rank_work.ranks_seen_by_the_guard)[1] == ["rank 1 of 2"] * 2


def test_every_rank_learns_what_holds_on_any(device):
    assert ranks.results(2, rank_work.on_any_rank, device=device) == [[False, True, True, True]] * 2


def test_a_group_that_is_none_is_refused():
    with pytest.raises(ArgumentError, match=r"group is 2; expected a torch\.distributed process"):
        gp.load("llama", group=2)


def test_a_sum_leaves_the_callers_input_and_other_names_alone(tmp_path):
    (tmp_path / "sum.yaml").write_text("""\
version: 1
dims: {width: 32}
split: {width: evenly}
inputs: {x: {shape: [2, share(width)], dtype: bf16}}
steps:
  - {op: slice, x: x, out: view}
  - {op: all_gather, x: x, columns: width, out: joined}
  - {op: all_reduce, x: x, out: x}
outputs: [x, view, joined]
""")
    found = ranks.results(2, rank_work.pipeline_outputs, tmp_path / "sum.yaml")
    for rank, (given, outputs) in enumerate(found):
        assert given.unique().tolist() == outputs["view"].unique().tolist() == [rank + 1]
        assert outputs["x"].unique().tolist() == [3]
        assert outputs["joined"].tolist() == [[1] * 16 + [2] * 16] * 2


@each_kind
@pytest.mark.hopper
def test_with_one_rank_the_marks_add_no_node(device, kind):
    graph = rank_work.edges(None, device, kind)
    assert len(graph.nodes) == 2 + 2 * (5 if kind == "llama" else 6)
    assert {edge.kind for edge in graph.edges} == {"programmatic"}


@each_kind
@pytest.mark.programmatic
def test_the_collectives_are_in_the_graph_with_plain_edges_into_them(device, kind):
    graph = ranks.results(2, rank_work.edges, kind, device=device)[0]
    theirs = [node for node in graph.nodes if re.match("nccl|all_", node.name)]
    assert len(theirs) == 2 * 2 + 1, graph.to_dot()
    assert {edge.kind for edge in graph.edges if edge.target in theirs} == {"plain"}
    assert {e.kind for e in graph.edges if e.target.name == "attention"} == {"programmatic"}
    assert {node.kind for node in graph.nodes}.isdisjoint({"memcpy"}), graph.to_dot()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_a_wrapped_step_may_hold_a_collective_of_its_own(count):
    graph = ranks.results(count, rank_work.own_collective, device="cuda:0")[0]
    (theirs,) = [n for n in graph.nodes if n.kind == "kernel" and n.name != "rmsnorm"]
    assert re.search("nccl|onerank", theirs.symbol, re.IGNORECASE)
    assert {edge.kind for edge in graph.edges if edge.target == theirs} == {"plain"}


@pytest.mark.gpu
def test_a_chosen_expert_counts_only_on_the_rank_that_holds_it():
    found = ranks.results(2, rank_work.experts_read, device="cuda:0")
    assert sum(found) == pytest.approx(2 * 2, abs=0.2), found  # Two layers choose two each.


@pytest.mark.gpu
def test_ranks_measure_trace_and_check_in_step():
    first, second = ranks.results(2, rank_work.measured, device="cuda:0", seconds=200)
    assert first[0].programmatic.median_us == second[0].programmatic.median_us
    for _, trace, report in (first, second):
        assert sum(span.name.startswith("nccl") for span in trace.programmatic.spans) == 5
        assert report.ok, report


def test_a_rank_that_dies_ends_the_others_with_a_message(device):
    count = 2 if device.type == "cuda" else 4
    *others, dead = ranks.launch(count, rank_work.last_rank_dies, device=device, group_seconds=30)
    assert dead.status == -signal.SIGKILL, dead.output
    for rank, ending in enumerate(others):
        assert ending.status == 1, ending.output
        assert re.search(f"rank {rank} of {count} .* If one has died", ending.output)
