"""Qwen3.5, whose layers are mostly recurrent, against transformers."""

import copy
import math

import pytest
import torch
from support import four_bit, models, rank_work, ranks
from support.models import assert_as_close, distance, logits_of, opened, oracle, tokens
from support.qwen3_5 import FAMILIES, config_of, published, seeded
from transformers import AutoModelForCausalLM

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.weight import format_of
from graphpdl.pipeline.loader import read_plan

each_family = pytest.mark.parametrize("family", FAMILIES)
SKIPS = "skips the checkpoint's vision and draft layers"


@each_family
def test_it_agrees_token_by_token_and_in_chunks(tmp_path, device, family):
    seeded(config_of(family)).save_pretrained(tmp_path)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(opened(tmp_path, device=device), exact, narrow, tokens(70), [1, 41], most=0.06)


def test_a_conversion_for_mlx_is_refused(tmp_path):
    """Its gains have the 1 added already, and only the shape of its taps tells."""
    seeded(config_of("qwen3_5")).save_pretrained(tmp_path)
    models.edit_tensors(
        tmp_path, lambda t: t.update({key: t[key].mT.contiguous() for key in t if "conv1d" in key})
    )
    with pytest.raises(PipelineError, match=r"conv1d.* its shape is \[384, 4, 1\]"):
        opened(tmp_path)


@pytest.mark.slow
@each_family
def test_the_published_layout_gives_the_text_models_logits(tmp_path, family):
    ids = tokens(8)
    seeded(config_of(family)).save_pretrained(tmp_path)
    expected = opened(tmp_path).logits(ids, 8)
    published(tmp_path)
    with pytest.warns(UserWarning, match=SKIPS) as notices:
        decoder = opened(tmp_path)
    assert len(notices) == 1
    assert torch.equal(decoder.logits(ids, 8), expected)


@pytest.mark.slow
@each_family
@pytest.mark.filterwarnings(f"ignore:.*{SKIPS}")
@pytest.mark.parametrize(
    ("kind", "skip", "formats"),
    [
        ("block", "nothing", ("fp8", "fp8")),
        ("gptq", "attn|shared_expert", ("bf16", "int4")),  # As Qwen's own are.
        ("awq", "nothing", ("int4", "int4")),
    ],
)
def test_a_quantised_checkpoint_keeps_its_bits(tmp_path, device, family, kind, skip, formats):
    config, ids = config_of(family, linear_num_value_heads=8), tokens(24)
    plain, narrow = tmp_path / "plain", tmp_path / "narrow"
    for folder in (plain, narrow):
        torch.manual_seed(0)
        seeded(config).save_pretrained(folder)
    meant = (models if kind == "block" else four_bit).quantise(narrow, kind, skip)
    models.edit_tensors(plain, lambda tensors: tensors.update(meant))
    published(narrow)
    decoder = opened(narrow, device=device)
    weights = decoder.pipeline.weights
    found = [format_of(weights[name]).name for name in ("qkvz.0", "gate_up.0", "ab.0")]
    assert found == [*formats, "bf16"]
    exact = logits_of(oracle(plain), ids)
    if kind == "block":  # FP8 rounds the activations too, by 2.7% in each of a dozen products.
        assert distance(decoder.logits(ids, 9), exact) < 0.2
        decoder = opened(narrow, "bf16", device)
    assert distance(decoder.logits(ids, 9), exact) < 0.04


def test_sequences_keep_their_own_states_as_they_come_and_go(tmp_path, device):
    """Five prompts take turns in two slots. A token counts as right if it is nearly the best."""
    seeded(config_of("qwen3_5", tie_word_embeddings=False)).save_pretrained(tmp_path)
    decoder, exact = opened(tmp_path, device=device, max_batch=2), oracle(tmp_path)
    for name, state in decoder.pipeline.state.items():
        if "_state" in name:
            state.fill_(math.nan)
    prompts = [tokens(count) for count in (40, 1, 7, 2, 33)]
    for prompt, answer in zip(prompts, decoder.generate(prompts, 5), strict=True):
        logits = logits_of(exact, prompt + answer[:-1])[len(prompt) - 1 :]
        assert (logits.amax(1) - logits[range(5), answer]).max() < 0.1 * logits.std()


@pytest.mark.slow
def test_two_ranks_are_as_close_to_transformers_as_one_is(tmp_path):
    folders, ids = [tmp_path / family for family in FAMILIES], tokens(24)
    for folder in folders:
        seeded(config_of(folder.name)).save_pretrained(folder)
    alone = rank_work.checkpoint_logits(None, "cpu", folders, ids)
    split = ranks.results(2, rank_work.checkpoint_logits, folders, ids)[-1]
    for folder, one, several in zip(folders, alone, split, strict=True):
        exact = logits_of(oracle(folder), ids)
        assert distance(several, exact) < 1.5 * distance(one, exact) < 0.1, folder.name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
    ],
)
@each_family
def test_what_is_not_built_is_refused_by_name(family, change, message):
    with pytest.raises(PipelineError, match=message):
        read_plan(family, None, None, config_of(family).to_dict() | change)


@pytest.mark.gpu
@each_family
def test_layers_agree_at_full_width(family):
    cut = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    if family == "qwen3_5":
        cut |= {"intermediate_size": 4096}  # Three copies of the whole MLP would take 2.4 GB.
    else:  # All experts are chosen, so that no tie decides.
        cut |= {"num_experts": 8, "experts_implementation": "eager"}
    config = models.config_class(family)(vocab_size=4096, **cut)
    model = seeded(config, "cuda")
    with torch.device("cuda"):
        exact = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    exact.requires_grad_(False).load_state_dict(model.state_dict())
    dims = {"tokens": 1, "context": 192}
    pipe = gp.load(family, dims, model.state_dict(), config=config.to_dict())
    assert_as_close(gp.Decoder(pipe), exact, model, tokens(150, 4096), [1, 100])
