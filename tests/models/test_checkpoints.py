"""Checkpoints in the forms in which they are published."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.models import (
    BLOCKS,
    CONVENTIONS,
    FP8,
    compressed,
    distance,
    edit_config,
    edit_tensors,
    logits_of,
    modelopt,
    opened,
    oracle,
    quantise,
    tokens,
)

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError

JOINED = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "o": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def error_of(folder):
    ids = tokens(48)
    return distance(opened(folder).logits(ids, 48), logits_of(oracle(folder), ids))


@pytest.mark.slow
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_fp8_values_are_kept_bit_for_bit(tmp_path, convention):
    meant = quantise(models.tiny(tmp_path), convention)
    stored = load_file(tmp_path / "model.safetensors")
    weights, widened = (opened(tmp_path, each).pipeline.weights for each in ("auto", "bf16"))
    for name, parts in JOINED.items():
        keys, weight = [f"model.layers.1.{part}.weight" for part in parts], weights[f"{name}.1"]
        values = torch.cat([meant[key] for key in keys])
        assert weight.data.view(torch.uint8).equal(
            torch.cat([stored[key].view(torch.uint8) for key in keys])
        )
        assert weight.dequantize().equal(values)
        assert widened[f"{name}.1"].data.equal(values.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("convention", ["block", "tensor", "channel"])
def test_fp8_checkpoints_agree_with_transformers_on_the_same_values(tmp_path, device, convention):
    exact, ids = oracle(models.tiny(tmp_path)), tokens(32)
    exact.load_state_dict(quantise(tmp_path, convention))
    with gp.pdl(True):
        logits = opened(tmp_path, device=device).logits(ids)
    # Only the activations are rounded: by 2.7% (rms) in each of eight products, which the
    # softmax amplifies. A misplaced scale is out by a factor of two or more.
    assert distance(logits, logits_of(exact, ids)) < 2 * 0.027 * 8**0.5


def test_model_optimizers_own_file_is_read(tmp_path):
    def describe(algorithm):
        settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))

    meant = quantise(models.tiny(tmp_path), "modelopt")
    edit_config(tmp_path, ["quantization_config"])
    describe("FP8")
    weight = opened(tmp_path).pipeline.weights["o.0"]
    assert weight.dequantize().equal(meant["model.layers.0.self_attn.o_proj.weight"])
    describe("W4A8_AWQ")
    for load in (opened, lambda folder: gp.load("llama", weights=folder, device="cpu")):
        with pytest.raises(PipelineError, match=r'hf_quant_config\.json.*quant_algo = "W4A8_AWQ"'):
            load(tmp_path)


def test_unquantised_layers_stay_so_unless_fp8_is_asked_for(tmp_path):
    meant = quantise(models.tiny(tmp_path), "block", skip="0.mlp.up_proj")
    auto, forced = (opened(tmp_path, each).pipeline.weights for each in ("auto", "fp8"))
    assert (auto["gate_up.0"].dtype, auto["gate_up.1"].dtype) == (torch.bfloat16, FP8)
    gate, up = forced["gate_up.0"].dequantize().chunk(2)
    assert gate.equal(meant["model.layers.0.mlp.gate_proj.weight"])
    assert 0 < distance(up, meant["model.layers.0.mlp.up_proj.weight"]) < 0.03


def test_fp8_keeps_the_embedding_and_the_head_in_bf16(tmp_path):
    weights = opened(models.tiny(tmp_path), "fp8").pipeline.weights
    assert {name for name in weights if weights[name].dtype == FP8} == {
        f"{name}.{layer}" for name in JOINED for layer in (0, 1)
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_shards_of_any_precision_load(tmp_path, dtype):
    models.tiny(tmp_path, dtype=dtype, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error_of(tmp_path) < 0.02


@pytest.mark.parametrize("kind_key", ["rope_type", "type"])
def test_the_keys_of_transformers_4_mean_the_same(tmp_path, kind_key):
    ids = tokens(48)
    expected = opened(models.tiny(tmp_path)).logits(ids, 48)
    scaling = dict(models.LLAMA3_ROPE)
    scaling[kind_key] = scaling.pop("rope_type")
    edit_config(
        tmp_path, ["rope_parameters", "dtype", "head_dim"], rope_theta=500, rope_scaling=scaling
    )
    assert opened(tmp_path).logits(ids, 48).equal(expected)


def test_a_head_is_shared_only_if_it_is_tied_and_the_same(tmp_path):
    def shared():
        weights = opened(tmp_path).pipeline.weights
        return weights["head"] is weights["embed"]

    def store_head(times):
        embed = "model.embed_tokens.weight"
        edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t[embed] * times}))

    models.tiny(tmp_path, "qwen2")
    assert shared()
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(PipelineError, match=r"has no tensor 'lm_head\.weight'"):
        shared()
    edit_config(tmp_path, tie_word_embeddings=True)
    store_head(1)
    assert shared()
    store_head(2)
    assert not shared()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "'gemma', which is not supported; .* llama, .*qwen2"),
        ("llama", {"model_type": "mlp_stack"}, "'mlp_stack', which is not supported"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ("llama", {"attention_bias": True}, "attention_bias = true"),
        ("llama", {"sliding_window": 16}, "sliding_window = 16"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type = "dynamic"'),
        ("qwen3", {"rope_parameters": {"rope_type": "axial"}}, 'rope_type = "axial"'),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "use_sliding_window = true",
        ),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, 'quant_method = "hqq"'),
        ("llama", {"quantization_config": compressed(type="int")}, 'weights.type = "int"'),
        ("llama", {"quantization_config": BLOCKS | {"weight_block_size": [96, 128]}}, "96, 128"),
        ("llama", {"quantization_config": modelopt("NVFP4")}, 'quant_algo = "NVFP4"'),
        ("llama", {"quantization_config": compressed() | {"kv_cache_scheme": {}}}, "kv_cache_sch"),
        ("llama", {"is_causal": False}, "is_causal = false"),
        ("llama", {"attention_chunk_size": 16}, "attention_chunk_size = 16"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config = "),
        ("qwen2", {"use_sliding_window": "yes"}, 'use_sliding_window = "yes"'),
        ("llama", {"hidden_size": "big"}, 'hidden_size = "big"; expected a number'),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, kind, changes, message):
    config = models.SIZES | {"model_type": kind} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


def test_a_sliding_window_that_no_layer_uses_is_fine(tmp_path):
    models.tiny(tmp_path, "qwen2")
    edit_config(tmp_path, use_sliding_window=True, sliding_window=8, max_window_layers=2)
    assert error_of(tmp_path) < 0.02


KEY = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(KEY), f"has no tensor '{KEY}'"),
        (lambda t: t.update({KEY: t[KEY][:32]}), rf"'{KEY}' has shape \[32, 192\]"),
        (lambda t: t.pop(f"{KEY}_scale_inv"), f"without its scales; .*'{KEY}_scale_inv'"),
        (lambda t: t.update({f"{KEY}_scale_inv": torch.ones(5, 5)}), rf"'{KEY}' .* \[5, 5\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, change, message):
    quantise(models.tiny(tmp_path), "block")
    edit_tensors(tmp_path, change)
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


def test_a_truncated_tensor_is_named(tmp_path):
    file = models.tiny(tmp_path) / "model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[: whole.index(load_file(file)[KEY].view(torch.uint8).numpy().data) + 9])
    with pytest.raises(PipelineError, match=f"cut short in tensor '{KEY}'"):
        opened(tmp_path)


def test_stop_tokens_come_from_the_generation_config_first(tmp_path):
    edit_config(models.tiny(tmp_path), eos_token_id=3)
    assert opened(tmp_path).stop == (3,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert opened(tmp_path).stop == (4, 5)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("eos", ["</s>", -1, 2.0, True, [4, [5]]], ids=str)
def test_a_malformed_eos_names_its_file_before_any_weight_loads(tmp_path, file, eos):
    path = models.tiny(tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": eos}))
    with pytest.raises(PipelineError, match=re.escape(f"{path}: eos_token_id is {eos!r}")):
        opened(tmp_path, progress=lambda *_: pytest.fail("a weight was loaded"))


def test_what_is_no_model_folder_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="no such folder"):
        opened(str(tmp_path / "absent"))
    with pytest.raises(PipelineError, match=r"config\.json: cannot be read"):
        opened(tmp_path)
    with pytest.raises(ArgumentError, match="precision is 'int3'"):
        opened(tmp_path, "int3")


def test_load_takes_its_sizes_from_the_config_beside_the_weights(tmp_path):
    dims = gp.load("qwen3", {"layers": 1}, models.tiny(tmp_path, "qwen3"), device="cpu").dims
    assert (dims["layers"], dims["hidden"], dims["q"]) == (1, 192, 256)


@pytest.mark.gpu
def test_loading_peaks_at_the_model_and_one_layer(tmp_path):
    folder, before = models.tiny(tmp_path), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    weights = gp.load("llama", {"tokens": 1}, folder).weights
    size = sum(weight.nbytes for weight in weights.values())
    layer = sum(weights[f"{name}.0"].nbytes for name in JOINED)
    assert torch.cuda.max_memory_allocated() - before < size + layer
