"""Families with sinks, gates, soft caps, latent attention and recurrent layers."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version
from support.backend import (
    PROMPT,
    STEPS,
    compare,
    compiled,
    decoded,
    fusions,
    reasons,
    seeded,
    typical_error,
)

import graphpdl as gp

IS_OLD = Version(transformers.__version__) < Version("5.17")
SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
    "pad_token_id": None,
    "eos_token_id": None,
}
FULL = {"layer_types": ["full_attention"] * 2}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DENSE_FIRST = ROUTED | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "gemma2": FULL | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 7,
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 8,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": FULL | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "glm4_moe": DENSE_FIRST | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": DENSE_FIRST
    | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "head_dim": 16}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT
    | {"num_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "phi3": {"partial_rotary_factor": 0.75},
}


def model_of(kind, device):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return seeded(transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind]), device)


ROTATED = "RoPE cache write mask"
ATTENTIONS = {
    "gemma2": {f"{ROTATED} soft cap"},
    "gemma4_text": {f"q norm k norm v norm{tied} {ROTATED}" for tied in ("", " K = V")},
    "gpt_oss": {f"{ROTATED} sinks"},
    "glm4_moe": {f"q norm k norm {ROTATED}"},
    "deepseek_v3": set(),
    "qwen3_5_text": {f"q norm k norm {ROTATED} gate"},
    "qwen3_5_moe_text": {f"q norm k norm {ROTATED} gate"},
    "phi3": {ROTATED},
}
EXPERTS = {
    "gemma4_text": {"norm geglu"},
    "glm4_moe": {"swiglu"},
    "deepseek_v3": {"swiglu"},
    "qwen3_5_moe_text": {"router swiglu residual"},
}
QUICK = ("gpt_oss", "qwen3_5_text")


def parts_of(wanted, explanation):
    names = (name.partition(" ") for name in fusions(explanation))
    return {parts for op, _, parts in names if op == wanted}


@pytest.mark.skipif(IS_OLD, reason="on a CPU, Dynamo cannot trace this transformers' experts")
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in FAMILIES]
)
def test_results_are_right_and_attention_and_experts_are_fused(kind, without_inductor):
    explanation = compare(model_of(kind, "cpu"), 2)
    assert parts_of("attention", explanation) == ATTENTIONS[kind], explanation
    assert parts_of("moe", explanation) == EXPERTS.get(kind, set()), explanation
    assert ("[experts, outputs, inputs]" in reasons(explanation)) == (kind == "gpt_oss")
    assert "whole graph" not in reasons(explanation)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "qwen3_5_text", "phi3"])
def test_they_replay_on_a_gpu(kind):
    with gp.pdl(True):
        explanation = compare(model_of(kind, "cuda"), 2, lambda step: gp.wrap(compiled(step)))
    assert parts_of("attention", explanation) == ATTENTIONS[kind], explanation


def check_gpt_oss_after_accelerate(device, precision, prepare):
    """Its float32 twin is an unmodified model, which gets the weights as they were rounded."""
    model = model_of("gpt_oss", "cpu")
    for layer in model.model.layers:
        layer.mlp.experts.limit = 1.0  # Which these small weights reach.
        for bias in layer.mlp.experts.gate_up_proj_bias, layer.mlp.experts.down_proj_bias:
            bias.data.normal_(std=0.5)
    tokens, plain = (
        torch.randint(400, (2, PROMPT + STEPS)).to(device),
        copy.deepcopy(model.to(device)),
    )
    assert not gp.accelerate(model, precision).skipped
    plain.load_state_dict(model.state_dict())
    eager, exact = decoded(plain, tokens), decoded(plain.float(), tokens)
    with gp.explain() as explanation:
        found = decoded(model, tokens, prepare)
    assert typical_error(found, exact) < 1.5 * typical_error(eager, exact) < 0.2
    assert parts_of("moe", explanation) == {"norm router router bias bias clamped swiglu residual"}
    assert len(explanation.fused) == 2 + 4 * len(model.model.layers), explanation


@pytest.mark.parametrize("precision", ["lossless", pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_gpt_oss_is_four_calls_a_layer_after_accelerate(precision, without_inductor):
    check_gpt_oss_after_accelerate("cpu", precision, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["lossless", "mxfp4"])
def test_gpt_oss_replays_after_accelerate(precision):
    with gp.pdl(True):
        check_gpt_oss_after_accelerate("cuda", precision, lambda step: gp.wrap(compiled(step)))
