"""`accelerate` and the compile backend on lossless weights."""

import copy
import io

import pytest
import torch
from support import models
from support.backend import compiled, error, fusions
from support.ops import bf16
from support.outliers import same_bits, spiked, wild
from torch import nn
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.integrations import backend

SIZES = models.SIZES | {"num_hidden_layers": 1, "intermediate_size": 64}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def tiny(family, device):
    return models.seeded(AutoConfig.for_model(family, **SIZES, **EXPERTS), device)


@pytest.mark.parametrize("compresses", [True, False])
@pytest.mark.parametrize(
    ("family", "name", "kind"),
    [
        ("llama", "lm_head.weight", "linear"),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", "experts"),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", "linear, transposed"),
    ],
)
def test_a_model_keeps_its_bits(device, family, name, kind, compresses):
    model = tiny(family, device)
    if not compresses:
        model.get_parameter(name).copy_(wild(*model.get_parameter(name).shape))
    wide = copy.deepcopy(model)
    outcome = gp.accelerate(model, "lossless").swapped[name.rpartition(".")[0]]
    if compresses:
        assert outcome == f"lossless {kind}"
    else:
        assert outcome.startswith(f"bf16 {kind}, since")
        assert outcome.endswith("not compress")
    state, expected = model.state_dict(), wide.state_dict()
    assert state.keys() == expected.keys()
    assert all(same_bits(state[key], expected[key]) for key in expected)
    ids = torch.tensor([[5, 9, 77]], device=device)
    assert error(model(ids).logits, wide(ids).logits) < 0.03


def test_a_layer_keeps_its_bits_when_it_is_cast_saved_and_loaded():
    layer, weight = nn.Linear(64, 32, bias=False, dtype=torch.bfloat16), spiked(32, 64)
    weight.view(torch.int16)[0, 0] = -3  # A NaN with a payload.
    layer.weight.data = weight.clone()
    gp.accelerate(layer, "lossless")
    torch.save(layer.half().bfloat16(), file := io.BytesIO())
    assert same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=False).weight, weight)
    layer.to("meta").load_state_dict({"weight": (new := bf16(32, 64))}, assign=True)
    with pytest.raises(ArgumentError, match="more exceptions"):
        layer.weight = wild(32, 64)
    assert torch.equal(layer(x := bf16(2, 64)), gp.ops.linear(x, new))


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_backend_fuses_into_them(device, inductor, monkeypatch):
    if not inductor:
        monkeypatch.setattr(backend.pieces, "compile_part", lambda module, *_: module.forward)
    gp.accelerate(layer := tiny("mixtral", device).model.layers[0], "lossless")
    table = gp.Weight.quantize(bf16(50, 192, device=device), "lossless")

    def block(ids):
        x = gp.ops.embedding(ids, table)
        x = x + layer.self_attn.o_proj(layer.input_layernorm(x))
        return gp.ops.linear(x + layer.mlp(layer.post_attention_layernorm(x)), table)

    torch.compiler.reset()
    ids = torch.tensor([[7]], device=device)
    with gp.explain() as explanation, gp.wrap(compiled(block)) as step:
        for _ in range(3):
            assert error(step(ids), block(ids)) < 0.015
    found = set(fusions(explanation))
    assert {"linear norm residual", "linear"} <= found, explanation
    assert any(each.startswith("moe") for each in found), explanation
