"""What the config alone rules out is refused in a folder that has no weights."""

import json

import pytest
from support import four_bit, models

import graphpdl as gp
from graphpdl.errors import GraphPDLError, PipelineError
from graphpdl.runtime.ranks import Ranks

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4}
GPTQ, ACT_ORDER = four_bit.CONFIGS["gptq"], four_bit.CONFIGS["act-order"]
PASSES = "safetensors"  # The weights are looked for.
FP8_BLOCKS = "'down.0': a rank's 192 columns cut across the checkpoint's FP8 blocks"
GROUPS = "'down.0': a rank's 208 columns cut across the checkpoint's .*4 groups"
SCATTERED = "'o.0': its columns are in act-order"


def targeted(settings, *targets, **more):
    group = settings["config_groups"]["group_0"] | {"targets": list(targets or ["Linear"])}
    return settings | {"config_groups": {"group_0": group}} | more


BY_GROUP, MIXED = four_bit.compressed(actorder="group"), targeted(four_bit.compressed())
MIXED["config_groups"]["fp8"] = {"format": "float-quantized", "targets": ["re:.*down_proj"]}


def open_config(folder, config, precision="auto"):
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    gp.Decoder.from_pretrained(folder, precision, device="cpu")


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 200}, "kv_up has 200 columns"),
        ({"model_type": "glm4_moe", "n_group": 3, "head_dim": 128}, "groups is 3"),
        ({"model_type": "llama", "head_dim": 40}, "head size 40"),
    ],
)
def test_a_size_that_an_op_refuses_is_named(tmp_path, config, problem):
    with pytest.raises(PipelineError, match=problem):
        open_config(tmp_path, config)


@pytest.mark.parametrize("precision", ["int4", "mxfp4"])
def test_a_size_that_the_precision_refuses_is_named(tmp_path, precision):
    with pytest.raises(PipelineError, match="multiple of 32 columns, not 208"):
        open_config(tmp_path, LLAMA | {"intermediate_size": 208}, precision)


@pytest.mark.parametrize(
    ("settings", "width", "outcome"),
    [
        (models.BLOCKS, 512, PASSES),
        (models.BLOCKS | {"modules_to_not_convert": ["lm_head", "mlp.gate"]}, 384, FP8_BLOCKS),
        (models.BLOCKS | {"ignored_layers": ["model.layers.0.mlp.down_proj"]}, 384, PASSES),
        (models.modelopt("FP8_PB_WO"), 384, FP8_BLOCKS),
        (targeted(models.compressed(strategy="block")), 384, FP8_BLOCKS),
        (targeted(models.compressed(strategy="channel")), 384, PASSES),
        (GPTQ, 448, PASSES),  # Groups of 64 become groups of 32.
        (GPTQ, 416, GROUPS),
        (four_bit.CONFIGS["awq"], 416, GROUPS),
        (four_bit.CONFIGS["awq"] | {"modules_to_not_convert": ["down"]}, 416, PASSES),
        (targeted(four_bit.CONFIGS["mxfp4"]), 416, GROUPS),
        (MIXED, 416, PASSES),
        (ACT_ORDER, 512, SCATTERED),
        (ACT_ORDER | {"static_groups": True}, 512, PASSES),
        (ACT_ORDER | {"group_size": -1}, 512, PASSES),
        (
            ACT_ORDER | {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"desc_act": False}}},
            512,
            PASSES,
        ),
        (ACT_ORDER | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, 512, PASSES),
        (ACT_ORDER | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, 512, SCATTERED),
        (targeted(BY_GROUP, ignore=["lm_head"]), 512, SCATTERED),
        (targeted(BY_GROUP, ignore=["re:.*(o_proj|down_proj)$"]), 512, PASSES),
        (targeted(BY_GROUP, "re:.*experts.*down_proj"), 512, PASSES),
        (targeted(four_bit.compressed(actorder="weight")), 512, PASSES),
    ],
)
def test_a_split_that_the_quantisation_rules_out_is_named(
    tmp_path, monkeypatch, settings, width, outcome
):
    monkeypatch.setattr("graphpdl.models.loaded.ranks_of", lambda *_: Ranks(0, 2))
    monkeypatch.setattr(Ranks, "stack", lambda _, own: own.expand(2, *own.shape))
    with pytest.raises(GraphPDLError, match=outcome):
        open_config(tmp_path, LLAMA | {"intermediate_size": width, "quantization_config": settings})
