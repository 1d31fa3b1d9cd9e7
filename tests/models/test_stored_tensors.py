"""The files and the keys that a checkpoint is read from, and the tensors that are left over."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models
from support.models import distance, edit_config, edit_tensors, logits_of, opened, oracle, tokens
from support.pipelines import RELEASED_LLAMA, edited, edited_copy

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline.pipeline import unread_tensors
from graphpdl.runtime.shipped import PIPELINES

LLAMA = PIPELINES["llama"].read_text()
EMBED, HEAD, INDEX = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors.index.json"


def assert_agrees(folder):
    """Another model's weights are off by more than 1."""
    ids = tokens(16)
    assert distance(opened(folder).logits(ids, 16), logits_of(oracle(folder), ids)) < 0.03


def another_model(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    save_file({key: tensor.flip(0) for key, tensor in tensors.items()}, folder / name)
    return dict.fromkeys(tensors, name)


def write_index(file, weight_map):
    file.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def unread(folder, pipeline="llama", dims=None):
    if "\n" in pipeline:
        (folder / "own.yaml").write_text(pipeline)
        pipeline = folder / "own.yaml"
    return unread_tensors(gp.load(pipeline, {"tokens": 1, **(dims or {})}, folder, device="cpu"))


def test_the_whole_file_goes_before_stale_shards(tmp_path):
    write_index(tmp_path / INDEX, another_model(models.tiny(tmp_path), "model-1.safetensors"))
    assert_agrees(tmp_path)


def test_a_model_saved_in_shards_and_then_whole_loads(tmp_path):
    models.tiny(tmp_path, max_shard_size="300KB")
    assert_agrees(models.tiny(tmp_path))


def test_the_models_own_index_goes_before_another(tmp_path):
    other = another_model(models.tiny(tmp_path), "consolidated.safetensors")
    write_index(tmp_path / "consolidated.safetensors.index.json", other)
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    write_index(tmp_path / INDEX, dict.fromkeys(other, "a.safetensors"))
    assert_agrees(tmp_path)


def test_a_tensor_in_two_shards_is_the_one_that_transformers_takes(tmp_path):
    keys = another_model(models.tiny(tmp_path), "b.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    write_index(tmp_path / INDEX, keys | {EMBED: "a.safetensors"})
    assert_agrees(tmp_path)


@pytest.mark.parametrize("name", ["new/b.safetensors", "b.safetensors.index.json"])
def test_the_config_may_name_the_weights(tmp_path, name):
    keys = another_model(models.tiny(tmp_path), "new/b.safetensors")
    write_index(tmp_path / "b.safetensors.index.json", keys)
    edit_config(tmp_path, transformers_weights=name)
    assert_agrees(tmp_path)


@pytest.mark.parametrize("name", ["absent.safetensors", "../model.safetensors", "config.json", [1]])
def test_the_config_may_name_only_weights_of_its_own(tmp_path, name):
    folder = models.tiny(tmp_path / "model")
    shutil.copy(folder / "model.safetensors", tmp_path)
    edit_config(folder, transformers_weights=name)
    with pytest.raises(PipelineError, match="has transformers_weights = "):
        opened(folder)


def test_an_adapter_beside_the_model_is_not_ignored(tmp_path):
    (models.tiny(tmp_path) / "adapter_config.json").write_text("{}")
    opened(tmp_path)
    save_file({"lora_A": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(PipelineError, match=r"PEFT adapter.*merge_and_unload"):
        opened(tmp_path)


def test_reading_other_files_than_transformers_would_is_said(tmp_path):
    (models.tiny(tmp_path) / "model.safetensors").rename(tmp_path / "old.safetensors")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.warns(UserWarning, match=r"old\.safetensors, whereas .* pytorch_model\.bin"):
        gp.load("llama", weights=tmp_path, device="cpu")


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    edit_tensors(models.tiny(tmp_path, "qwen2"), lambda t: t.update({HEAD: t.pop(EMBED)}))
    assert_agrees(tmp_path)
    pipe = opened(tmp_path).pipeline
    assert pipe.weights["head"] is pipe.weights["embed"]
    assert not unread_tensors(pipe)
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(PipelineError, match=f"has no tensor '{EMBED}'"):
        opened(tmp_path)


@pytest.mark.parametrize("rename", [lambda key: key.removeprefix("model."), "model.{}".format])
def test_keys_may_lack_their_prefix_or_have_one_more(tmp_path, rename):
    edit_tensors(models.tiny(tmp_path), lambda t: t.update({rename(k): t.pop(k) for k in list(t)}))
    assert_agrees(tmp_path)
    assert not unread(tmp_path, dims={"layers": 1})


def test_the_norms_of_qwen3_are_unread_by_a_copy_of_llama(tmp_path):
    models.tiny(tmp_path, "qwen3")
    assert unread(tmp_path, edited("model_type: llama", "model_type: qwen3", LLAMA)) == [
        f"model.layers.{i}.self_attn.{part}_norm.weight" for i in (0, 1) for part in "kq"
    ]
    assert not unread(tmp_path, "qwen3")


def test_a_second_repeat_that_starts_again_leaves_layers_unread(tmp_path):
    llama = RELEASED_LLAMA.read_text()
    start, end = llama.index("  - repeat"), llama.index("  - {name: head")
    half = llama[start:end].replace("repeat: layers", "repeat: layers // 2")
    second = half
    for name in ("qkv_gain", "mlp_gain", "gate_up", "down", "qkv", "o", "keys", "values"):
        second = second.replace(f"      {name}:", f"      {name}2:")
        for use in ("weight", "norm", "_cache"):
            second = second.replace(f"{use}: {name},", f"{use}: {name}2,")
    stored = load_file(models.tiny(tmp_path) / "model.safetensors")
    text = llama[:start] + half + second + llama[end:]
    assert unread(tmp_path, text) == sorted(key for key in stored if ".layers.1." in key)


def test_layers_are_left_out_on_purpose_by_dims_but_not_by_the_config(tmp_path):
    assert not unread(models.tiny(tmp_path), dims={"layers": 1})
    edit_config(tmp_path, num_hidden_layers=1)
    assert "model.layers.1.mlp.up_proj.weight" in unread(tmp_path)


def test_only_tensors_that_could_matter_are_unread(tmp_path):
    models.quantise(models.tiny(tmp_path, "qwen2"), "modelopt", skip="down_proj")
    harmless = ["rotary_emb.inv_freq", "q_proj.input_scale", "k_proj.k_scale", "v_proj.v_scale"]
    mattering = ["mlp.down_proj.weight_scale", "self_attn.o_proj.bias", "x.pre_quant_scale"]
    names = [f"self_attn.{name}" for name in harmless] + mattering
    extra = {f"model.layers.0.{name}": torch.ones(1) for name in names}
    extra |= {f"model.layers.1.self_attn.{name}": torch.ones(1) for name in harmless}
    edit_tensors(tmp_path, lambda t: t.update(extra | {HEAD: t[EMBED].clone()}))
    expected = [f"model.layers.0.{name}" for name in mattering]
    assert unread(tmp_path, "qwen2") == expected
    headless = edited_copy(tmp_path, "qwen2", "from: lm_head.weight, ", "").read_text()
    assert unread(tmp_path, headless) == expected
    edit_tensors(tmp_path, lambda t: t[HEAD].neg_())
    assert unread(tmp_path, headless) == [HEAD, *expected]
