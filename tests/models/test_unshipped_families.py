"""Families that are not shipped, written in YAML alone over the shipped blocks."""

from pathlib import Path

import pytest
import torch
from support import models
from support.models import assert_as_close, opened, oracle, tokens
from transformers import AutoConfig

from graphpdl.errors import PipelineError
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.pipeline import unread_tensors
from graphpdl.runtime.ranks import Ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
FAMILIES = {
    "granite": {
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
    },
    "olmo2": {},
    "smollm3": {"no_rope_layers": [0, 1]},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_agrees_with_transformers(tmp_path, device, kind):
    fields = models.SIZES | FAMILIES[kind] | {"pad_token_id": None, "bos_token_id": None}
    models.seeded(AutoConfig.for_model(kind, **fields)).save_pretrained(tmp_path)
    decoder = opened(tmp_path, device=device, pipeline=EXAMPLES / f"{kind}.yaml")
    assert not unread_tensors(decoder.pipeline)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(24), [1, 16], most=0.05)


def test_a_norm_across_the_heads_is_not_split():
    with pytest.raises(PipelineError, match="rmsnorm: each rank has only some columns of x"):
        read_plan(EXAMPLES / "olmo2.yaml", None, None, None, Ranks(0, 2))
