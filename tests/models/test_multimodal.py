"""A text model inside a multimodal checkpoint, and the layers beside it that are skipped."""

import json
import warnings

import pytest
import torch
from support import models
from support.models import distance, edit_tensors, logits_of, opened, tokens
from transformers import AutoModelForImageTextToText, Gemma3Config

from graphpdl.errors import PipelineError
from graphpdl.models.files import pipeline_for
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.pipeline import unread_tensors

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2}
CAPPED = {"model_type": "gemma3_text", "final_logit_softcapping": 3.0}


def noticed(folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        decoder = opened(folder, **options)
    return decoder, [str(each.message) for each in caught if "graphpdl" in str(each.message)]


def wrap(folder, rename, others):
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key) for key in ["quantization_config"] if key in text}
    outer |= {"model_type": "unheard_of", "hidden_size": 8, "eos_token_id": [7, 9]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    (folder / "generation_config.json").unlink()

    def change(tensors):
        renamed = {rename(key): tensors.pop(key) for key in list(tensors)}
        tensors.update(renamed | {key: torch.ones(4) for key in others})

    edit_tensors(folder, change)


def test_gemma_3_as_transformers_saves_it(tmp_path):
    text = models.SIZES | {"head_dim": 32, "sliding_window": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    model = AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
    model.save_pretrained(tmp_path)
    decoder, notices = noticed(tmp_path)
    assert notices == ["graphpdl: gemma3 skips the checkpoint's vision layers"]
    ids = tokens(16)
    assert distance(decoder.logits(ids, 16), logits_of(model, ids)) < 0.03


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"language_model.{key}",
        lambda key: key.replace("model.", "model.language_model."),
        lambda key: key.replace("model.", "model.text_model."),
    ],
    ids=["language_model.model", "model.language_model", "model.text_model"],
)
def test_an_fp8_text_model_is_the_same_inside_another(tmp_path, rename):
    models.quantise(models.tiny(tmp_path), "block", skip="o_proj")
    ids = tokens(8)
    expected = opened(tmp_path).logits(ids, 8)
    wrap(tmp_path, rename, ["model.visual.a", "audio_tower.b", "mtp.layers.0.c", "visualiser.d"])
    decoder, (skipped, unread) = noticed(tmp_path)
    assert decoder.logits(ids, 8).equal(expected)
    assert decoder.stop == (7, 9)
    assert skipped == "graphpdl: llama skips the checkpoint's vision, audio and draft layers"
    assert "does not read the checkpoint's visualiser.d. " in unread


def test_only_layers_past_the_last_are_draft_layers(tmp_path):
    extra = {f"model.layers.{layer}.eh_proj.weight": torch.ones(4) for layer in (1, 2)}
    edit_tensors(models.tiny(tmp_path), lambda tensors: tensors.update(extra))
    (path := tmp_path / "own.yaml").write_text(
        "{version: 1, extends: llama, skips: {draft: model.layers.$i}}"
    )
    decoder, notices = noticed(tmp_path, pipeline=path)
    assert notices[0] == "graphpdl: own skips the checkpoint's draft layers"
    assert unread_tensors(decoder.pipeline) == ["model.layers.1.eh_proj.weight"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"text_config": {"model_type": "bert"}}, "text_config.model_type = 'bert', which is not"),
        ({"text_config": LLAMA | {"mlp_bias": True}}, "mlp_bias = true"),
        ({"text_config": CAPPED}, "text_config.final_logit_softcapping = 3.0, which is not"),
        ({"text_config": LLAMA, "quantization_config": {"quant_method": "hqq"}}, "quant_method"),
        ({"text_config": LLAMA | {"quantization_config": {"quant_method": "hqq"}}}, "quant_method"),
    ],
)
def test_either_level_of_the_config_may_refuse_it(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava"} | config))
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


def test_a_text_config_without_a_type_has_the_usual_one():
    config = {"model_type": "llava", "text_config": {"num_hidden_layers": 3}}
    assert pipeline_for(config).stem == "llama"
    assert read_plan("llama", None, None, config)[1].spec.dims.fixed["layers"] == 3


def test_a_pipeline_that_names_a_part_of_the_config_gets_the_whole(tmp_path):
    (path := tmp_path / "own.yaml").write_text(
        "{version: 1, extends: mlp_stack, config: {layers: text_config.depth, width: width}}"
    )
    config = {"model_type": "llava", "width": 128, "text_config": {"depth": 3, "width": 256}}
    dims = read_plan(path, None, None, config)[1].spec.dims.fixed
    assert (dims["layers"], dims["width"]) == (3, 128)
