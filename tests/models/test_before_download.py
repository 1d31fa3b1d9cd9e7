"""What the config alone rules out is refused in a folder that has no weights."""

import json

import pytest

import graphpdl as gp
from graphpdl.errors import PipelineError


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 200}, "kv_up has 200 columns"),
        ({"model_type": "glm4_moe", "n_group": 3, "head_dim": 128}, "groups is 3"),
        ({"model_type": "llama", "head_dim": 40}, "head size 40"),
    ],
)
def test_a_size_that_an_op_refuses_is_named(tmp_path, config, problem):
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(PipelineError, match=problem):
        gp.Decoder.from_pretrained(tmp_path, device="cpu")
