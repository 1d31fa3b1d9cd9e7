"""Logits against transformers: ours in bf16 are as close to its float32 as its own bf16 is."""

import copy

import pytest
import torch
from support import models, smollm
from support.models import assert_as_close, distance, logits_of, oracle, tokens
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import graphpdl as gp


@pytest.mark.parametrize("kind", models.TINY)
def test_each_architecture_agrees(tmp_path, device, kind):
    folder = models.tiny(tmp_path, kind)
    decoder = gp.Decoder.from_pretrained(folder, max_context=512, device=device)
    assert_as_close(decoder, oracle(folder), oracle(folder, torch.bfloat16), tokens(80), [1, 40])


@pytest.mark.parametrize("kind", ["mistral", "phi3"])
def test_a_sliding_window_agrees_past_its_length(tmp_path, device, kind):
    fields = {"sliding_window": 24, "head_dim": 48, "pad_token_id": None}
    models.seeded(AutoConfig.for_model(kind, **models.SIZES | fields)).save_pretrained(tmp_path)
    decoder = gp.Decoder.from_pretrained(tmp_path, max_context=512, device=device)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(80), [1, 40], most=0.05)


@pytest.mark.filterwarnings("ignore:.*long factors")
def test_phi_4_minis_partial_longrope_agrees(tmp_path, device):
    rope = {"type": "longrope", "short_factor": [1.0] * 24, "long_factor": [*range(1, 25)]}
    fields = {"hidden_size": 256, "num_attention_heads": 4, "pad_token_id": None}
    fields |= {"partial_rotary_factor": 0.75, "rope_scaling": rope, "sliding_window": 262144}
    fields |= {"original_max_position_embeddings": 16, "tie_word_embeddings": True}
    models.seeded(AutoConfig.for_model("phi3", **models.SIZES | fields)).save_pretrained(tmp_path)
    decoder = gp.Decoder.from_pretrained(tmp_path, max_context=512, device=device)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(32), [1, 24], most=0.05)


@pytest.mark.slow
def test_smollm2_agrees_and_answers_as_transformers_does():
    folder = smollm.whole()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    decoder, exact = gp.Decoder.from_pretrained(smollm.MODEL, device="cpu"), oracle(folder)
    assert_as_close(decoder, exact, oracle(folder, torch.bfloat16), ids, [20])
    expected = exact.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    assert decoder.generate([ids], 12) == [expected[0, len(ids) :].tolist()]


@pytest.mark.gpu
def test_real_weights_agree_on_the_kernels():
    folder, ids = smollm.first_layers(), [1, *range(260, 4096, 49)]
    decoder, exact = gp.Decoder.from_pretrained(folder), oracle(folder)
    assert_as_close(decoder, exact, oracle(folder, torch.bfloat16), ids, [1, 40])


@pytest.mark.gpu
def test_real_weights_in_fp8_lose_no_more_on_the_kernels_than_on_the_references():
    folder, ids = smollm.first_layers(), [1, *range(260, 4096, 99)]
    exact = logits_of(oracle(folder), ids)
    kernels = gp.Decoder.from_pretrained(folder, "fp8").logits(ids)
    references = gp.Decoder.from_pretrained(folder, "fp8", device="cpu").logits(ids, len(ids))
    assert distance(kernels, exact) < 1.5 * distance(references, exact)


@pytest.mark.gpu
def test_layers_of_llama_3_2_1b_agree_at_full_size():
    rope = {"factor": 32.0, "original_max_position_embeddings": 8192, "rope_theta": 500000.0}
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=2,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        max_position_embeddings=131072,
        rope_parameters=models.LLAMA3_ROPE | rope,
    )
    model = models.seeded(config, "cuda")
    with torch.device("cuda"):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    pipe = gp.load("llama", {"tokens": 1}, model.state_dict(), config=config.to_dict())
    assert pipe.weights["head"] is pipe.weights["embed"]
    assert_as_close(gp.Decoder(pipe), exact, model, tokens(100, 128256), [1])
