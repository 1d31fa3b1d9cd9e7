"""gpt-oss and GLM's mixture of experts, against transformers."""

import copy
import json

import pytest
import torch
from support import four_bit, models, rank_work, ranks
from support.models import assert_as_close, distance, logits_of, opened, oracle, tokens
from transformers import AutoConfig, AutoModelForCausalLM

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.weight import format_of
from graphpdl.models.files import pipeline_for
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.pipeline import unread_tensors

YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
# Two published configs, but for the keys that make no difference.
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "head_dim": 64,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "rms_norm_eps": 1e-5,
    "rope_scaling": YARN | {"original_max_position_embeddings": 4096},
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "vocab_size": 201088,
}
GLM_4_5_AIR = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "first_k_dense_replace": 1,
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 96,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 46,
    "num_key_value_heads": 8,
    "num_nextn_predict_layers": 1,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "routed_scaling_factor": 1.0,
    "topk_group": 1,
    "use_qk_norm": False,
    "vocab_size": 151552,
}
GPT_OSS = (
    GPT_OSS_20B
    | models.SIZES
    | {
        "intermediate_size": 192,  # A square `down` hides a missing transpose from every check.
        "head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 12,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "rope_scaling": YARN | {"original_max_position_embeddings": 16},
        "max_position_embeddings": 512,
        "rope_theta": 300.0,
    }
)
GLM = (
    GLM_4_5_AIR
    | models.SIZES
    | {
        "head_dim": 64,
        "moe_intermediate_size": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "rope_theta": 300.0,
    }
)
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
TINY = {
    "gpt-oss": GPT_OSS,
    "glm": GLM,
    "glm, otherwise": GLM | GROUPED | {"use_qk_norm": True, "attention_bias": False},
}


def seeded(fields, device="cpu"):
    """Biases settle each layer's choice of experts, since rounding could otherwise swap two."""
    model = models.seeded(AutoConfig.for_model(**copy.deepcopy(fields)), device)
    for mlp in (layer.mlp for layer in model.model.layers):
        if hasattr(mlp, "router"):
            count = len(mlp.router.bias)
            mlp.router.bias.copy_(-20 * (torch.randperm(count) >= mlp.router.top_k))
            mlp.router.bias.add_(torch.randn_like(mlp.router.bias), alpha=0.5)
            mlp.experts.gate_up_proj_bias.normal_(std=4)  # One in twelve passes the limit.
            mlp.experts.down_proj_bias.normal_(std=2)
        elif hasattr(mlp, "gate"):
            bias = mlp.gate.e_score_correction_bias
            bias.copy_(2.0 ** (1 + torch.randperm(len(bias))))
    return model


def as_published(folder):
    """Rewrites gpt-oss's experts in MXFP4. Returns what transformers makes of the tensors."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    meant = {}

    def change(tensors):
        meant.update(tensors)
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, columns, rows = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = blocks, scales
            meant[key] = convert_moe_packed_tensors(blocks, scales).cpu()

    models.edit_tensors(folder, change)
    wide = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": wide}
    models.edit_config(folder, quantization_config=quantization)
    return meant


def in_float32(model):
    with torch.device(model.device):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    return exact.eval()


@pytest.mark.parametrize("kind", TINY)
def test_each_agrees_past_its_window_and_ropes_original_length(tmp_path, device, kind):
    seeded(TINY[kind]).save_pretrained(tmp_path)
    decoder = opened(tmp_path, device=device)
    assert not unread_tensors(decoder.pipeline)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(28), [1, 20], most=0.05)


def test_gpt_oss_keeps_its_published_mxfp4(tmp_path, device):
    model = seeded(GPT_OSS)
    model.save_pretrained(tmp_path)
    model.load_state_dict(meant := as_published(tmp_path))
    decoder = opened(tmp_path, device=device)
    assert not unread_tensors(decoder.pipeline)
    weights = decoder.pipeline.weights
    narrow = {name for name, weight in weights.items() if format_of(weight).name == "mxfp4"}
    assert narrow == {"gate_up.0", "gate_up.1", "down.0", "down.1"}
    stored = meant["model.layers.1.mlp.experts.gate_up_proj"].mT.float()
    gate_first = torch.cat([stored[:, ::2], stored[:, 1::2]], 1)
    assert weights["gate_up.1"].dequantize().float().cpu().equal(gate_first)
    assert_as_close(decoder, in_float32(model), model, tokens(20), [1, 20], most=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["channel", "awq"])
def test_a_quantised_glm_keeps_its_values_and_skips_its_draft_layer(tmp_path, storage):
    seeded(GLM | {"num_hidden_layers": 3}).save_pretrained(tmp_path)
    models.edit_config(tmp_path, num_hidden_layers=2)
    meant = (four_bit if storage == "awq" else models).quantise(tmp_path, storage)
    with pytest.warns(UserWarning, match="skips the checkpoint's draft layers"):
        pipe = opened(tmp_path).pipeline
    assert not unread_tensors(pipe)
    assert pipe.weights["shared_down.1"].scales is not None
    meant = {key: value for key, value in meant.items() if ".layers.2." not in key}
    wide = gp.load("glm4_moe", None, meant, device="cpu", config=GLM)
    for name, weight in pipe.weights.items():
        assert weight.dequantize().to(wide.weights[name].dtype).equal(wide.weights[name].data), name


@pytest.mark.slow
def test_two_ranks_agree(tmp_path):
    folders, ids = [tmp_path / name for name in ("glm", "bf16", "mxfp4")], tokens(20)
    narrow = [seeded(fields) for fields in (GLM | GROUPED, GPT_OSS, GPT_OSS)]
    for model, folder in zip(narrow, folders, strict=True):
        model.save_pretrained(folder)
    narrow[-1].load_state_dict(as_published(folders[-1]))
    split, _ = ranks.results(2, rank_work.checkpoint_logits, folders, ids)
    for found, model, folder in zip(split, narrow, folders, strict=True):
        exact = logits_of(in_float32(model), ids)
        assert distance(found, exact) < 1.5 * distance(logits_of(model, ids), exact) < 0.1, folder


@pytest.mark.parametrize("config", [GPT_OSS_20B, GLM_4_5_AIR], ids=["gpt-oss", "glm"])
def test_the_shipped_sizes_are_those_of_a_published_model(config):
    own, published = (read_plan(pipeline_for(config), None, None, c)[1] for c in (None, config))
    assert own.spec.dims == published.spec.dims
    for ours, theirs in zip(own.calls, published.calls, strict=True):
        assert ours.step.scalars.items() <= theirs.step.scalars.items(), ours.label


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPT_OSS_20B | {"attention_bias": False}, "attention_bias = false"),
        (GLM_4_5_AIR | {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
    ],
)
def test_what_is_not_built_is_refused_from_the_config(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fields", "fewer"),
    [
        (GPT_OSS_20B, {"num_local_experts": 6, "layer_types": GPT_OSS["layer_types"]}),
        (GLM_4_5_AIR, {"n_routed_experts": 12}),
    ],
    ids=["gpt-oss", "glm"],
)
def test_two_layers_agree_at_full_width(fields, fewer):
    model = seeded(fields | fewer | {"num_hidden_layers": 2, "vocab_size": 8192}, "cuda")
    config, dims = model.config.to_dict(), {"tokens": 1, "context": 600}
    pipe = gp.load(pipeline_for(config), dims, model.state_dict(), config=config)
    ids, exact = tokens(600, 8192), in_float32(model)
    assert_as_close(gp.Decoder(pipe), exact, model, ids, [1, 512], slice(500, None), most=0.05)
