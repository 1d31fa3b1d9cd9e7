import pytest
import torch
from support.ops import bf16
from support.pipelines import MLP, edited, load_text

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.pipeline import as_step

ACCUMULATOR = """
    version: 1
    inputs: {x: {shape: [4, 128], dtype: bf16}}
    weights: {w: {shape: [128, 128], dtype: bf16}}
    state: {total: {shape: [4, 128], dtype: bf16}}
    steps: [{op: linear, x: x, weight: w, residual: total, out: total}]
    outputs: [total]
"""


def by_hand(weights, x):
    for i in range(2):
        gate_up, gain, down = (weights[f"{name}.{i}"] for name in ("gate_up", "gain", "down"))
        h = gp.ops.linear(x, gate_up, norm=gain, eps=1e-5, activation="swiglu")
        x = gp.ops.linear(h, down, residual=x)
    return x


@pytest.mark.parametrize("pdl", [False, True])
def test_a_pipeline_gives_what_its_op_calls_give_and_keeps_its_input(tmp_path, device, pdl):
    pipe = load_text(tmp_path, MLP, device)
    for tokens in (4, 1, 4, 3, 4, 1, 5):
        x = bf16(tokens, 256, device=device)[:, ::2]
        kept = x.clone()
        with gp.pdl(pdl):
            result = pipe(x=x)["x"]
        padded = torch.cat([x, x[:1]]) if tokens == 3 else x
        assert torch.equal(result, by_hand(pipe.weights, padded)[:tokens]), tokens
        assert torch.equal(x, kept)


def test_state_takes_one_step_for_each_call_and_none_for_a_graph(tmp_path, device):
    total = torch.zeros(4, 128, dtype=torch.bfloat16, device=device)
    pipe = load_text(
        tmp_path, ACCUMULATOR, device, weights={"w": torch.eye(128)}, state={"total": total}
    )
    pipe.graph()
    results = [pipe(x=torch.ones_like(total))["total"] for _ in range(4)]
    assert [result.unique().tolist() for result in results] == [[1], [2], [3], [4]]
    assert pipe.state["total"] is total
    assert total.unique().tolist() == [4]


def test_a_graph_that_exists_is_shown_without_saving_the_state(tmp_path, device, monkeypatch):
    pipe = load_text(tmp_path, ACCUMULATOR, device)
    first = pipe.graph()
    total, to_host = pipe.state["total"], torch.Tensor.cpu

    def watched(tensor):
        assert tensor is not total
        return to_host(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", watched)
    assert len(pipe.graph().nodes) == len(first.nodes)


def test_an_output_without_the_bucketed_dim_is_never_trimmed(tmp_path, device):
    text = """
        version: 1
        dims: {tokens: [1, 4]}
        inputs: {x: {shape: [tokens, 128], dtype: bf16}, table: {shape: [4, 128], dtype: bf16}}
        weights: {gain: {shape: [128], dtype: bf16}}
        steps:
          - {op: rmsnorm, x: x, weight: gain, out: y}
          - {op: slice, x: table, stop: 8, out: part}
        outputs: [y, part]
    """
    pipe, table = load_text(tmp_path, text, device), bf16(4, 128, device=device)
    for tokens in (3, 3, 3, 0):
        outputs = pipe(x=bf16(tokens, 128, device=device), table=table)
        assert outputs["y"].shape == (tokens, 128)
        assert torch.equal(outputs["part"], table[:, :8])


def test_nested_repeats_give_each_round_its_own_state(tmp_path):
    text = """
        version: 1
        inputs: {x: {shape: [16], dtype: bf16}}
        weights: {w: {shape: [16, 16], dtype: bf16}}
        steps:
          - repeat: 2
            steps:
              - repeat: 2
                state: {seen: {shape: [16], dtype: bf16}}
                steps:
                  - {op: slice, x: x, out: seen}
                  - {op: linear, x: x, weight: w, out: x}
        outputs: [x]
    """
    pipe = load_text(tmp_path, text, weights={"w": 2 * torch.eye(16)})
    assert pipe(x=torch.ones(16).bfloat16())["x"][0] == 16
    seen = {name: tensor[0].item() for name, tensor in pipe.state.items()}
    assert seen == {"seen.0.0": 1, "seen.0.1": 2, "seen.1.0": 4, "seen.1.1": 8}


def test_slice_takes_columns_and_launches_nothing(tmp_path):
    text = """
        version: 1
        dims: {n: 4}
        inputs: {x: {shape: [2, 16], dtype: bf16}}
        steps: [{op: slice, x: x, start: n, stop: 3 * n, out: y}]
        outputs: [y]
    """
    pipe, x = load_text(tmp_path, text), bf16(2, 16)
    assert torch.equal(pipe(x=x)["y"], x[:, 4:12])
    assert [node.name for node in pipe.graph().nodes] == ["clone"]  # Of the output.
    with pytest.raises(PipelineError, match=r":5: slice: .* stop is 18.* <= 16"):
        load_text(tmp_path, text, dims={"n": 6})


@pytest.mark.programmatic
def test_the_graph_names_its_steps_and_follows_the_flag(tmp_path, device):
    pipe = load_text(tmp_path, edited("out: h", "out: h, name: up, pdl: false"), device)
    assert {edge.kind for edge in pipe.graph(tokens=4).edges} == {"plain"}
    with gp.pdl(True):
        graph = pipe.graph(tokens=4)
    assert graph.planned == (device.type == "cpu")
    assert [node.label for node in graph.nodes] == ["up.0", "x.0", "up.1", "x.1"]
    assert [edge.kind for edge in graph.edges] == ["programmatic", "plain", "programmatic"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "needs the input 'x'"),
        ({"X": bf16(1, 128)}, "no input 'X'; did you mean 'x'"),
        ({"x": [1.0]}, "input 'x' is a list"),
        ({"x": torch.zeros(1, 128)}, "input 'x' is torch.float32; expected bf16"),
        ({"x": bf16(1, 64)}, r"input 'x' has shape \[1, 64\]; expected \[any, 128\]"),
        ({"x": bf16()}, r"has shape \[\]"),
        ({"x": bf16(1, 128, device="meta")}, "is on meta but the pipeline is on cpu"),
    ],
)
def test_a_wrong_input_is_named(tmp_path, inputs, message):
    with pytest.raises(ArgumentError, match=message):
        load_text(tmp_path, MLP)(**inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"layer": 1}}, "did you mean 'layers'"),
        ({"dims": {"layers": 1.5}}, "expected a whole number"),
        ({"state": {"cache": bf16(1)}}, "no state 'cache'"),
        ({"weights": 3}, "weights is a int"),
        ({"seed": "a"}, "seed is 'a'"),
        ({"progress": 3}, "progress is 3; expected a function"),
        ({"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        load_text(tmp_path, MLP, **options)


def test_as_step_seeds_inputs_for_the_bucket_asked_for(tmp_path):
    pipe = load_text(tmp_path, MLP)
    assert as_step(pipe)[2]["x"].shape == (1, 128)
    step, args, kwargs = as_step(pipe, tokens=4)
    assert torch.equal(step(*args, **kwargs)["x"], by_hand(pipe.weights, kwargs["x"]))
    with pytest.raises(ArgumentError, match="past the largest bucket, 4"):
        pipe.graph(tokens=5)
    with pytest.raises(ArgumentError, match="'hidden' is fixed at 128"):
        pipe.graph(hidden=64)


def test_an_unknown_name_suggests_a_shipped_pipeline():
    with pytest.raises(PipelineError, match="did you mean 'gemm_chain'"):
        gp.load("gem_chain")
