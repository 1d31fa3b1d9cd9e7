"""Qwen3.5, whose layers are mostly recurrent, against transformers."""

import copy

import pytest
import torch
from support import models
from support.models import assert_as_close, opened, oracle, tokens
from support.qwen3_5 import FAMILIES, config_of, seeded
from transformers import AutoModelForCausalLM

import graphpdl as gp


@pytest.mark.parametrize("family", FAMILIES)
def test_it_agrees_token_by_token_and_in_chunks(tmp_path, device, family):
    seeded(config_of(family)).save_pretrained(tmp_path)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(opened(tmp_path, device=device), exact, narrow, tokens(70), [1, 41], most=0.06)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_agree_at_full_width(family):
    cut = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    if family == "qwen3_5_moe":
        cut |= {"num_experts": 8}  # All are chosen, so that no tie decides.
    config = models.config_class(family)(vocab_size=4096, **cut)
    model = seeded(config, "cuda")
    with torch.device("cuda"):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    dims = {"tokens": 1, "context": 192}
    pipe = gp.load(family, dims, model.state_dict(), config=config.to_dict())
    assert_as_close(gp.Decoder(pipe), exact, model, tokens(150, 4096), [1, 100])
