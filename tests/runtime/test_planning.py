"""A planned graph has torch's kernels and copies, and so the edges of a captured one."""

import pytest
import torch
import torch.nn.functional as F
from support.pipelines import load_text

import graphpdl as gp

BETWEEN = """
    version: 1
    dims: {tokens: [4]}
    inputs: {x: {shape: [tokens, 128], dtype: bf16}}
    weights: {w: {shape: [128, 128], dtype: fp8}}
    steps:
      - {op: linear, x: x, weight: w, out: h}
      - {op: between, x: h, out: g}
      - {op: linear, x: g, weight: w, out: y}
    outputs: [y]
"""
OPS = {
    "gelu": (lambda x: F.gelu(x), ["kernel"]),
    "in place": (lambda x: x.mul_(2), ["kernel"]),
    "casts": (lambda x: x.float().bfloat16(), ["kernel", "kernel"]),
    "clone": (lambda x: x.clone(), ["memcpy"]),
    "allocation": (lambda x: torch.empty_like(x).copy_(x), ["memcpy"]),
    "views": (lambda x: x.reshape(-1).view(4, 128).T.T.contiguous().to(x.dtype).detach(), []),
    "no elements": (lambda x: (x[:0] + 1, x)[1], []),
    "strides that linear cannot read": (lambda x: x.view(128, 4).T, ["kernel"]),
    "inference mode": (
        torch.inference_mode()(lambda x: x.T.contiguous().T.contiguous()),
        ["kernel"] * 2,
    ),
}


def shape_of(graph):
    return [node.kind for node in graph.nodes], [(edge.kind, edge.reason) for edge in graph.edges]


def graph_of(tmp_path, device="cpu", text=BETWEEN):
    with gp.pdl(True):
        return load_text(tmp_path, text, device).graph()


@pytest.mark.parametrize("op", OPS)
def test_torchs_work_becomes_nodes_that_do_not_wait(op, tmp_path):
    function, kinds = OPS[op]
    gp.register_op("between", function)
    graph = graph_of(tmp_path)
    assert [node.kind for node in graph.nodes] == ["kernel", *kinds, "kernel"]
    last = "plain" if kinds == ["memcpy"] else "programmatic"
    assert [edge.kind for edge in graph.edges] == ["plain"] * len(kinds) + [last]


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.programmatic
def test_the_planned_graph_is_the_captured_one(op, tmp_path):
    gp.register_op("between", OPS[op][0])
    planned, captured = graph_of(tmp_path), graph_of(tmp_path, "cuda")
    assert (planned.planned, captured.planned) == (True, False)
    assert shape_of(planned) == shape_of(captured)


@pytest.mark.parametrize(
    ("function", "meta", "name"),
    [
        (lambda x: F.gelu(x), None, "gelu"),
        (torch.compile(lambda x: F.gelu(x), fullgraph=True, backend="eager"), None, "gelu"),
        (lambda x: x / x.max().item(), lambda x: torch.empty_like(x), "between"),
        (lambda x: gp.ops.rmsnorm(x, x[0]), None, "rmsnorm"),
    ],
)
def test_a_node_is_named_after_its_op_and_labelled_with_its_step(function, meta, name, tmp_path):
    gp.register_op("between", function, meta)
    nodes = [(node.name, node.label) for node in graph_of(tmp_path).nodes]
    assert nodes == [("linear", "h"), (name, "g"), ("linear", "y")]


def test_copies_into_a_state_and_out_of_it_are_nodes(tmp_path, device):
    gp.register_op("between", lambda x: F.gelu(x))
    text = BETWEEN.replace(
        "    steps:", "    state: {g: {shape: [4, 128], dtype: bf16}}\n    steps:"
    )
    graph = graph_of(tmp_path, device, text.replace("[y]", "[y, g]"))
    assert [node.kind for node in graph.nodes] == ["kernel", "kernel", "memcpy", "kernel", "memcpy"]
