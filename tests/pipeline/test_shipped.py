"""The shipped pipelines against plain torch, and against transformers on real weights."""

import pytest
import torch
import torch.nn.functional as F
from support import smollm
from support.ops import bf16
from support.pipelines import load_text
from transformers import AutoModelForCausalLM

import graphpdl as gp
from graphpdl.runtime.shipped import PIPELINES

# e4m3 rounds a value by about 2.6% (rms), and independent roundings add in squares.
ROUNDING = 0.027


def error_of(result, expected):
    """The worst row's relative error."""
    return ((result.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def dequantized(pipe):
    return {name: weight.dequantize().cpu() for name, weight in pipe.weights.items()}


def test_the_stack_is_the_pair_again_and_again(device):
    stack = gp.load("rmsnorm_gemm_stack", {"hidden": 256, "layers": 3}, device=device)
    expected = x = bf16(4, 256, device=device)
    for layer in range(3):
        weights = {name: stack.weights[f"{name}.{layer}"] for name in ("gain", "w")}
        pair = gp.load(
            "rmsnorm_gemm", {"hidden": 256, "width": 256}, weights=weights, device=device
        )
        expected = pair(x=expected)["y"]
    assert torch.equal(stack(x=x)["x"], expected)


def test_rmsnorm_gemm_is_a_norm_and_a_product(device):
    pipe, x = gp.load("rmsnorm_gemm", {"hidden": 256, "width": 192}, device=device), bf16(4, 256)
    w = dequantized(pipe)
    expected = F.rms_norm(x.float(), [256], w["gain"], 1e-6) @ w["w"].T
    assert error_of(pipe(x=x.to(device))["y"], expected) < 1.5 * ROUNDING


@pytest.mark.programmatic
def test_gemm_chain_is_a_llama_layer_without_attention(device):
    dims = {"layers": 2, "hidden": 256, "q": 128, "kv": 64, "width": 512}
    pipe, given = gp.load("gemm_chain", dims, device=device), bf16(4, 256)
    w, x = dequantized(pipe), given.float()
    for i in range(2):
        q = (F.rms_norm(x, [256], w[f"qkv_gain.{i}"], 1e-5) @ w[f"qkv.{i}"].T)[:, :128]
        x = x + q @ w[f"o.{i}"].T
        gate_up = F.rms_norm(x, [256], w[f"mlp_gain.{i}"], 1e-5) @ w[f"gate_up.{i}"].T
        x = x + (F.silu(gate_up[:, :512]) * gate_up[:, 512:]) @ w[f"down.{i}"].T
    with gp.pdl(True):
        results = [pipe(x=given.to(device))["x"] for _ in range(3)]
        kinds = [edge.kind for edge in pipe.graph(tokens=4).edges]
    assert error_of(results[0], x) < 2 * ROUNDING
    assert torch.equal(results[0], results[2])
    assert kinds == ["programmatic"] * 7


class Mlps:
    """transformers' MLP layers in float32, and the hidden states that reach them in the model."""

    def __init__(self, folder, layers):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
        model.requires_grad_(False)
        states = model(torch.arange(260, 4096, 240)[None], output_hidden_states=True).hidden_states
        self.layers = model.layers[:layers]
        self.inputs = [each[0].bfloat16() for each in states[:layers]]
        config = model.config
        self.dims = {"hidden": config.hidden_size, "width": config.intermediate_size}

    def added(self, i, x):
        return self.layers[i].mlp(self.layers[i].post_attention_layernorm(x))

    def stack(self, dtype=torch.float32):
        self.layers.to(dtype)
        x = self.inputs[0].to(dtype)
        for i in range(len(self.layers)):
            x = x + self.added(i, x)
        self.layers.float()
        return x.float().flatten()


def replayed(pipe, x):
    with gp.pdl(True):
        first, _, third = (pipe(x=x.to(pipe.device))["x"] for _ in range(3))
    assert torch.equal(first, third)
    return third.float().cpu()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("locate", "layers", "where"),
    [
        (smollm.whole, 30, "cpu"),
        pytest.param(smollm.first_layers, 3, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_mlp_stack_agrees_with_the_mlps_of_smollm2(tmp_path, locate, layers, where):
    folder = locate()
    mlps = Mlps(folder, layers)
    options = {"dims": {**mlps.dims, "layers": layers}, "weights": folder, "device": where}
    pipe = gp.load("mlp_stack", **options)

    # What each layer adds. Six FP8 roundings reach it, of both operands of gate, up and down.
    chained = first = mlps.inputs[0]
    for i, x in enumerate(mlps.inputs):
        weights = {f"{n}.0": pipe.weights[f"{n}.{i}"] for n in ("gain", "gate_up", "down")}
        layer = gp.load("mlp_stack", {**mlps.dims, "layers": 1}, weights, device=where)
        added = replayed(layer, x) - x.float()
        assert error_of(added.flatten(), mlps.added(i, x.float()).flatten()) < 3 * ROUNDING, i
        chained = replayed(layer, chained).bfloat16()
    assert torch.equal(replayed(pipe, first), chained.float())

    # Without attention between them the layers amplify rounding, in transformers too. So the
    # whole stack is compared in bf16, against what that precision costs transformers.
    in_bf16 = PIPELINES["mlp_stack"].read_text().replace("fp8", "bf16")
    result, exact = replayed(load_text(tmp_path, in_bf16, **options), first), mlps.stack()
    assert error_of(result.flatten(), exact) < 2 * error_of(mlps.stack(torch.bfloat16), exact)
