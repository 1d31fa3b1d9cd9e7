"""`accelerate` and the compile backend on 4-bit weights."""

import copy
import io

import pytest
import torch
from support import models
from support.backend import compiled, error, fusions
from support.four_bit import int4
from support.ops import bf16
from torch import nn
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.integrations import backend

SIZES = models.SIZES | {"num_hidden_layers": 1, "intermediate_size": 64}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def accelerated(family, format, device="cpu"):
    """The model, and a bf16 one with the same values."""
    model = models.seeded(AutoConfig.for_model(family, **SIZES, **EXPERTS), device)
    wide = copy.deepcopy(model)
    done = gp.accelerate(model, format)
    wide.load_state_dict(model.state_dict())
    return model, wide, done


@pytest.mark.parametrize(
    ("family", "format", "kind"),
    [("llama", "mxfp4", "linear"), ("mixtral", "int4", "experts"), ("gpt2", "int4", "linear, t")],
)
def test_an_accelerated_model_computes_with_its_rounded_weights(device, family, format, kind):
    model, wide, done = accelerated(family, format, device)
    assert any(each.startswith(f"{format} {kind}") for each in done.swapped.values())
    ids = torch.tensor([[5, 9, 77]], device=device)
    assert error(model(ids).logits, wide(ids).logits) < 0.03


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_layer_keeps_its_bits_when_it_is_cast_and_saved(format):
    layer, x = nn.Linear(64, 8, bias=False, dtype=torch.bfloat16), bf16(2, 64)
    expected = gp.ops.linear(x, gp.Weight.quantize(layer.weight, format))
    gp.accelerate(layer, format)
    torch.save(layer.half().bfloat16(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected)
    layer.weight = new = bf16(8, 64)
    assert torch.equal(layer(x), gp.ops.linear(x, gp.Weight.quantize(new, format)))


def test_a_layer_that_does_not_fill_its_groups_is_skipped():
    done = gp.accelerate(nn.Linear(48, 8, dtype=torch.bfloat16), "int4")
    assert "int4 needs a positive multiple of 32 columns, not 48" in done.skipped[""]


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_backend_fuses_into_them(device, inductor, monkeypatch):
    if not inductor:
        monkeypatch.setattr(backend.pieces, "compile_part", lambda module, *_: module.forward)
    layer = accelerated("mixtral", "int4", device)[0].model.layers[0]
    shuffled = int4(192, 192, order=torch.randperm(192), device=device)[0]

    def block(x):
        x = x + layer.self_attn.o_proj(layer.input_layernorm(x))
        return gp.ops.linear(x + layer.mlp(layer.post_attention_layernorm(x)), shuffled)

    torch.compiler.reset()
    x = bf16(1, 1, 192, device=device)
    with gp.explain() as explanation, gp.wrap(compiled(block)) as step:
        for _ in range(3):
            assert error(step(x), block(x)) < 0.015
    assert {"linear norm residual", "linear"} <= set(fusions(explanation)), explanation
