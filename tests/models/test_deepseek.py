"""DeepSeek-V3 against transformers: ours in bf16 is as close to its float32 as its own bf16 is."""

import copy

import pytest
import torch
from support import models, rank_work, ranks
from support.models import assert_as_close, distance, logits_of, opened, oracle, tokens
from transformers import AutoConfig, AutoModelForCausalLM

import graphpdl as gp
from graphpdl.errors import GraphPDLError, PipelineError

# Routing is decided by the bias, whose steps no rounding of a score can cross.
TINY = models.SIZES | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 80,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 512,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
VARIANTS = {
    "as published": {"rope_parameters": YARN},
    "no query latent": {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "two mscales": {"rope_parameters": YARN | {"mscale_all_dim": 0.3}},
}


def seeded(fields, device="cpu"):
    model = models.seeded(AutoConfig.for_model(**copy.deepcopy(fields)), device)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            order = torch.randperm(len(bias), device=device)
            bias.copy_(2.0 ** (order + 1))
    return model


def saved(folder, **fields):
    seeded(TINY | fields).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_agrees_token_by_token_and_in_chunks(tmp_path, device, variant):
    folder = saved(tmp_path, **VARIANTS[variant])
    exact, narrow = oracle(folder), oracle(folder, torch.bfloat16)
    decoder = opened(folder, device=device)
    assert_as_close(decoder, exact, narrow, tokens(40), [1], most=0.05)
    assert_as_close(decoder, exact, narrow, tokens(200), [40, 160], most=0.05)


def test_generation_follows_the_logits_of_one_pass(tmp_path, device):
    decoder = opened(saved(tmp_path), device=device, max_batch=2)
    prompts = [tokens(200), tokens(9)]
    for prompt, answer in zip(prompts, decoder.generate(prompts, 4), strict=True):
        logits = decoder.logits(prompt + answer, 256)[len(prompt) - 1 : -1].float().cpu()
        assert (logits.amax(1) - logits[range(4), answer] < 0.1).all()


def test_an_fp8_checkpoint_loads_and_its_draft_layer_is_skipped(tmp_path, device):
    whole = oracle(folder := saved(tmp_path / "fp8", num_hidden_layers=4))
    meant = models.quantise(folder, "block")
    models.edit_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    whole.save_pretrained(plain := tmp_path / "plain")
    models.edit_tensors(plain, lambda tensors: tensors.update(meant))
    models.edit_config(plain, num_hidden_layers=3)
    with pytest.warns(UserWarning, match="skips the checkpoint's draft layers"):
        pipe = gp.load("deepseek_v3", weights=folder, device=device)
    assert pipe.weights["qkv.0"].dtype == pipe.weights["gate_up.2"].dtype == models.FP8
    kv_up = meant["model.layers.1.self_attn.kv_b_proj.weight"]
    assert torch.equal(pipe.weights["kv_up.1"].data.float().cpu(), kv_up)
    ids = tokens(40)
    # Activations are rounded to FP8, by 2.7% in each of 15 products.
    assert distance(gp.Decoder(pipe).logits(ids), logits_of(oracle(plain), ids)) < 0.2


@pytest.mark.parametrize(
    "change",
    [{"attention_bias": True}, {"scoring_func": "softmax"}, {"moe_layer_freq": 2}],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_is_not_built_is_refused_by_name(change):
    with pytest.raises(PipelineError, match=next(iter(change))):
        gp.load("deepseek_v3", config=TINY | change, device="cpu")


def test_a_config_without_q_lora_rank_has_transformers_default():
    config = {key: value for key, value in TINY.items() if key != "q_lora_rank"}
    assert gp.load("deepseek_v3", config=config, device="cpu").dims["q_rank"] == 1536


def test_a_null_rope_interleave_is_false_as_in_transformers(tmp_path):
    folder, ids = saved(tmp_path), tokens(16)
    models.edit_config(folder, rope_interleave=None)
    assert distance(opened(folder).logits(ids, 16), logits_of(oracle(folder), ids)) < 0.03


def test_kimi_k2_is_the_same_architecture(tmp_path):
    folder, ids = saved(tmp_path), tokens(8)
    expected = opened(folder).logits(ids, 8)
    models.edit_config(folder, ["rope_interleave", "qk_head_dim"], model_type="kimi_k2")
    assert torch.equal(opened(folder).logits(ids, 8), expected)


def test_an_fp8_latent_cache_is_refused():
    with pytest.raises(GraphPDLError, match="kv_cache"):
        gp.load("deepseek_v3", config=TINY, kv_cache="fp8", device="cpu")


@pytest.mark.slow
def test_two_ranks_are_as_close_to_transformers_as_one_is(tmp_path):
    folders = [saved(tmp_path / name, **fields) for name, fields in VARIANTS.items()][:2]
    ids = tokens(24)
    alone = rank_work.checkpoint_logits(None, "cpu", folders, ids)
    split = ranks.results(2, rank_work.checkpoint_logits, folders, ids)[-1]
    for folder, one, several in zip(folders, alone, split, strict=True):
        exact = logits_of(oracle(folder), ids)
        assert distance(several, exact) < 1.5 * distance(one, exact) < 0.1, folder.name


@pytest.mark.gpu
def test_layers_of_deepseek_v3_agree_at_full_width():
    """With 16 of its 256 experts, and narrower MLPs."""
    fields = {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "intermediate_size": 1024,
        "moe_intermediate_size": 256,
        "n_routed_experts": 16,
        "vocab_size": 2048,
        "max_position_embeddings": 163840,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0},
    }
    model = seeded(fields, "cuda")
    with torch.device("cuda"):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    dims = {"tokens": 1, "context": 512}
    pipe = gp.load("deepseek_v3", dims, model.state_dict(), config=model.config.to_dict())
    assert_as_close(gp.Decoder(pipe), exact, model, tokens(300, 2048), [1, 200], most=0.1)
