"""Models whose layers differ, written over the shipped blocks."""

import re

import pytest
from support import models
from support.models import distance, logits_of, opened, oracle, tokens
from support.pipelines import edited
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.pipeline import unread_tensors

DENSE_FIRST = """\
version: 1
extends: qwen3_moe
dims: {dense: 0, dense_width: 64}
config: {dense: first_k_dense_replace, dense_width: intermediate_size}
supports: {mlp_only_layers: [0, 1, 2]}
split: {dense_width: evenly}
steps:
  - use: embed
  - repeat: min(dense, layers)
    weights: &norms
      q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
      k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
    steps:
      - &attention {use: attention, q_norm: q_gain, k_norm: k_gain, eps: epsilon}
      - {use: mlp, width: dense_width}
  - repeat: max(layers - dense, 0)
    start: dense
    weights: *norms
    steps: [*attention, {use: moe, renormalize: renormalize}]
  - use: lm_head
"""
TWO_ROPES = """\
version: 1
extends: decoder
dims: {layers: 6, hidden: 64, width: 64, vocab: 64, heads: 2, kv_heads: 2, head_size: 32}
params: {tied: true, epsilon: 1, theta: 1, local: 1, scalar: 1, kinds: [full_attention]}
config:
  head_size: head_dim
  kinds: layer_types
  scalar: query_pre_attn_scalar
  theta: rope_parameters.full_attention.rope_theta
  local: rope_parameters.sliding_attention.rope_theta
steps:
  - use: embed
  - repeat: layers
    steps:
      - use: attention
        rope_theta: {match: kinds, sliding_attention: local, full_attention: theta}
        rope_from: {match: kinds, sliding_attention: rope_parameters.sliding_attention,
                    full_attention: rope_parameters.full_attention}
        scale: scalar ** -0.5
  - use: lm_head
"""
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 12,
    "query_pre_attn_scalar": 64,
    "rope_theta": 7000,
    "rope_local_base_freq": 50,
}


@pytest.mark.slow
@pytest.mark.parametrize("dense", [0, 3])
def test_dense_layers_and_then_experts_agree_with_transformers(tmp_path, dense):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}  # No ties.
    layers = {"num_hidden_layers": 5, "mlp_only_layers": [*range(dense)]}
    config = AutoConfig.for_model("qwen3_moe", **models.SIZES | experts | layers)
    models.seeded(config).save_pretrained(tmp_path)
    models.edit_config(tmp_path, first_k_dense_replace=dense)
    (path := tmp_path / "own.yaml").write_text(DENSE_FIRST)
    ids = tokens(16)
    exact = logits_of(oracle(tmp_path), ids)
    theirs = distance(logits_of(oracle(tmp_path).bfloat16(), ids), exact)
    assert distance(opened(tmp_path, pipeline=path).logits(ids, 16), exact) < 1.5 * theirs < 0.1
    for kept in (2, 4, 5):
        assert not unread_tensors(gp.load(path, {"layers": kept}, tmp_path, device="cpu"))


def attention_of(folder, config, text=TWO_ROPES):
    (folder / "own.yaml").write_text(text)
    calls = read_plan(folder / "own.yaml", None, None, config)[1].calls
    return [call.step.scalars for call in calls if call.step.op.name == "attention"]


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["published", "as transformers saves it", "unknown type"])
def test_five_local_layers_to_one_global_get_their_own_rope(tmp_path, spelling):
    config = GEMMA if spelling == "published" else AutoConfig.for_model(**GEMMA).to_dict()
    if spelling == "unknown type":
        config["model_type"] = "unheard_of"
    expected = [{"scale": 0.125, "rope_theta": theta} for theta in ([50] * 5 + [7000]) * 2]
    assert attention_of(tmp_path, config) == expected


@pytest.mark.slow
def test_the_rope_scaling_of_one_layer_type_is_read_or_refused(tmp_path):
    scaled = GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    strict = edited("steps:", "supports: {rope_parameters.rope_type: default}\nsteps:", TWO_ROPES)
    with pytest.raises(PipelineError, match='rope_type = "linear", which is not supported'):
        attention_of(tmp_path, scaled, strict)
    text = edited("rope_type: default", "rope_type: [default, linear]", strict)
    text = edited("rope_parameters.full_attention.rope_theta", "{from: FACTOR, else: 1}", text)
    text = text.replace("FACTOR", "rope_parameters.full_attention.factor")
    assert attention_of(tmp_path, scaled, text)[5]["rope_theta"] == 8
    unnamed = re.sub(r"rope_from: {.*?}", "", TWO_ROPES, flags=re.DOTALL)
    with pytest.raises(PipelineError, match=r"give rope_from rope_parameters\.\w+_attention or"):
        attention_of(tmp_path, scaled, unnamed)
    (tmp_path / "own.yaml").write_text(TWO_ROPES)
    plan = read_plan(tmp_path / "own.yaml", None, None, scaled)[1]
    tables = {c.label: t for c in plan.calls if (t := c.tensors.get("rope_frequencies"))}
    assert list(tables) == ["attention.5", "attention.11"]
    assert plan.weights[tables["attention.5"]].values[:2] == (1 / 8, 7000 ** (-2 / 256) / 8)


@pytest.mark.slow
def test_a_pipeline_with_one_rope_refuses_a_set_for_each_layer_type():
    config = AutoConfig.for_model(**GEMMA).to_dict() | {"model_type": "llama"}
    with pytest.raises(PipelineError, match="expected one flat set"):
        read_plan("llama", None, None, config)
