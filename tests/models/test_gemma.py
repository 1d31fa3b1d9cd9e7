"""Gemma 3 and Gemma 4, against transformers."""

import copy
import json

import pytest
import torch
from support import four_bit, models, rank_work, ranks
from support.models import assert_as_close, distance, logits_of, opened, oracle, tokens
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.models.files import pipeline_for
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.pipeline import unread_tensors

SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = models.SIZES | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 32,
    "sliding_window": 12,
    "rms_norm_eps": 1e-4,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 50,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 40.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3000.0},
    },
}
UNTRUNCATED = {"rope_type": "yarn", "factor": 4.0, "truncate": False}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4}  # So none can tie.
TINY = {
    "3": GEMMA3,
    "3, capped and untied": GEMMA3 | {"final_logit_softcapping": 3.0, "tie_word_embeddings": False},
    "4": GEMMA4,
    "4, with values of its own": GEMMA4 | {"attention_k_eq_v": False},
    "4, with experts": GEMMA4 | EXPERTS | {"moe_intermediate_size": 64},
    "4, unified": GEMMA4 | {"model_type": "gemma4_unified_text"},
}
# The text_config of two published models, but for the keys that make no difference.
GEMMA3_12B = {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_hidden_layers": 48,
    "num_key_value_heads": 8,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
GEMMA4_26B = {
    "model_type": "gemma4_text",
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_size": 2816,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 2112,
    "layer_types": ([SLIDING] * 5 + [FULL]) * 5,
    "moe_intermediate_size": 704,
    "num_attention_heads": 16,
    "num_experts": 128,
    "num_global_key_value_heads": 2,
    "num_hidden_layers": 30,
    "num_key_value_heads": 8,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
    "sliding_window": 1024,
    "top_k_experts": 8,
    "use_bidirectional_attention": "vision",
    "vocab_size": 262144,
}
needs_gemma4 = pytest.mark.skipif(
    "gemma4_text" not in CONFIG_MAPPING, reason="this transformers has no Gemma 4"
)


def seeded(fields, device="cpu"):
    if fields["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {fields['model_type']}")
    model = models.seeded(AutoConfig.for_model(**copy.deepcopy(fields)), device)
    for layer in model.model.layers if "gemma4" in fields["model_type"] else ():
        layer.layer_scalar.uniform_(0.5, 0.9)
        layer.self_attn.q_norm.weight.mul_(layer.self_attn.head_dim**-0.5)  # It has no other scale.
        if hasattr(layer, "router"):
            layer.router.scale.mul_(20)
    return model


def assert_agrees(folder, device="cpu", chunks=(1, 24)):
    decoder = opened(folder, device=device)
    assert not unread_tensors(decoder.pipeline)
    exact, narrow = oracle(folder), oracle(folder, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(36), chunks, most=0.05)


@pytest.mark.parametrize("kind", TINY)
def test_each_agrees_past_its_window(tmp_path, device, kind):
    seeded(SIZES | TINY[kind]).save_pretrained(tmp_path)
    assert_agrees(tmp_path, device)


@needs_gemma4
def test_gemma_4s_published_config_means_what_transformers_reads(tmp_path):
    """It has no per_layer_config, and the last layer is a full one whatever it says."""
    seeded(SIZES | GEMMA4).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(SIZES | GEMMA4 | {"layer_types": [SLIDING] * 3})
    )
    assert_agrees(tmp_path, chunks=[36])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["3", "4, with experts"])
@pytest.mark.parametrize("storage", ["block", "awq"])
def test_a_quantised_checkpoint_keeps_its_values(tmp_path, kind, storage):
    model = seeded(SIZES | TINY[kind])
    model.save_pretrained(tmp_path)

    def one_by_one(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "experts.down_proj"))]:
            stem, _, name = key.rpartition(".")
            module = stem.replace("experts", "moe.experts") if storage == "awq" else stem
            names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
            for expert, matrix in enumerate(tensors.pop(key)):
                for own, part in zip(names, matrix.chunk(len(names)), strict=True):
                    tensors[f"{module}.{expert}.{own}.weight"] = part.clone()

    models.edit_tensors(tmp_path, one_by_one)
    meant = (four_bit if storage == "awq" else models).quantise(tmp_path, storage, skip="router")
    pipe = opened(tmp_path).pipeline
    assert not unread_tensors(pipe)
    assert pipe.weights["qkv.2"].scales is not None
    wide = gp.load(pipe.name, None, meant, device="cpu", config=model.config.to_dict())
    for name, weight in pipe.weights.items():
        assert weight.dequantize().to(wide.weights[name].dtype).equal(wide.weights[name].data), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["3", "4, with experts"])
def test_two_ranks_agree(tmp_path, kind):
    seeded(SIZES | TINY[kind]).save_pretrained(tmp_path)
    ids = tokens(24)
    exact = logits_of(oracle(tmp_path), ids)
    theirs = distance(logits_of(oracle(tmp_path, torch.bfloat16), ids), exact)
    (found,), _ = ranks.results(2, rank_work.checkpoint_logits, [tmp_path], ids)
    assert distance(found, exact) < 1.5 * theirs


@pytest.mark.parametrize("text", [GEMMA3_12B, pytest.param(GEMMA4_26B, marks=needs_gemma4)])
def test_the_shipped_sizes_are_those_of_a_published_model(text):
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    path = pipeline_for(config)
    own, published = (read_plan(path, None, None, each)[1] for each in (None, config))
    assert own.spec.dims == published.spec.dims
    for ours, theirs in zip(own.calls, published.calls, strict=True):
        assert (ours.label, ours.step.scalars) == (theirs.label, theirs.step.scalars)
    windowed = [c.label for c in own.calls if c.tensors.get("block_tables") == "window_tables"]
    assert windowed[:6] == [f"attention.{layer}" for layer in (0, 1, 2, 3, 4, 6)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GEMMA3_12B | {"use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
        (GEMMA3_12B | {"attn_logit_softcapping": 50}, "attn_logit_softcapping = 50"),
        (GEMMA3_12B | {"rope_scaling": UNTRUNCATED}, "full_attention.truncate = false"),
        (GEMMA3_12B | {"per_layer_config": {"1": {"head_dim": 64}}}, "per_layer_config"),
        (GEMMA4_26B | {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input = 256"),
        (GEMMA4_26B | {"num_kv_shared_layers": 20}, "num_kv_shared_layers = 20"),
        (GEMMA4_26B | {"use_bidirectional_attention": "all"}, 'bidirectional_attention = "all"'),
        (GEMMA4_26B | {"per_layer_config": {"5": {"head_dim": 64}}}, "of one type must be alike"),
        (GEMMA4_26B | {"per_layer_config": {"5": {"sliding_window": 4}}}, "own sliding_window"),
        (GEMMA4_26B | {"per_layer_config": {"0": {"head_dim": 64}}}, "layer 0 its own head_dim"),
        (GEMMA4_26B | {"per_layer_config": [1]}, "expected settings under layers' numbers"),
    ],
)
def test_what_is_not_built_is_refused_from_the_config(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("text", [GEMMA3_12B, GEMMA4_26B], ids=["3", "4"])
def test_two_layers_agree_at_full_width(text):
    """Gemma 4 has 8 experts, all of them chosen, since rounding could swap two."""
    fewer = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "vocab_size": 8192}
    model = seeded(text | fewer | ({"num_experts": 8} if "num_experts" in text else {}), "cuda")
    with torch.device("cuda"):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    config, dims = model.config.to_dict(), {"tokens": 1, "context": 1100}
    pipe = gp.load(pipeline_for(config), dims, model.state_dict(), config=config)
    ids = tokens(1100, 8192)
    assert_as_close(gp.Decoder(pipe), exact, model, ids, [1, 512], slice(1000, None), most=0.05)
