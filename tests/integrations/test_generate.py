"""`generate` after `accelerate(compile=True)`, against transformers' own loop.

Most models are float32, where no layer is swapped and no near tie turns a greedy choice.
"""

import copy
import gc
import inspect
import io
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, TextIteratorStreamer

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.graph.capture import Captured
from graphpdl.integrations.accelerate import generate, static_step
from graphpdl.integrations.accelerate.static_step import Shape

SIZES = {
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64,
    "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 128,
    "initializer_range": 0.1, "tie_word_embeddings": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt2": {"max_position_embeddings": 32},
}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
PROMPT = torch.tensor([[5, 9, 77, 3]])
BATCH = torch.tensor(
    [[0, 0, 0, 0, 0, 8, 4, 61], [5, 9, 77, 3, 2, 2, 90, 6], [0, 0, *range(11, 17)]]
)
PADDED = {"input_ids": BATCH, "attention_mask": (BATCH != 0).long()}


def tiny(family="llama", dtype=torch.float32, device="cpu", **settings):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    gp.accelerate(model, "bf16", compile=True)
    return model


def plain(model, *args, **kwargs):
    return type(model).generate(model, *args, **kwargs)


def cache_of(result):
    return result["cache" if "cache" in result else "past_key_values"]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert found.sequences.equal(expected.sequences)
    pairs = [(found.logits, expected.logits), (found.scores, expected.scores)]
    for ours, theirs in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
        assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
        pairs += [(ours.keys, theirs.keys), (ours.values, theirs.values)]
    torch.testing.assert_close(*zip(*pairs, strict=True), atol=2e-4, rtol=1e-4)


def compare(model, *args, **kwargs):
    torch.manual_seed(1)
    expected, random_state = plain(model, *args, **kwargs, **EVERYTHING), torch.get_rng_state()
    torch.manual_seed(1)
    found = model.generate(*args, **kwargs, **EVERYTHING)
    assert_same(found, expected)
    assert torch.get_rng_state().equal(random_state)
    return found


@pytest.fixture
def notices(caplog):
    return lambda: [line for line in caplog.messages if "own loop" in line]


@pytest.fixture
def compiled(monkeypatch, notices):
    """The graphs that the test compiles, which run as they were traced. No call may fall back."""
    graphs = []
    monkeypatch.setattr(static_step, "backend", lambda gm, _: graphs.append(gm) or gm.forward)
    monkeypatch.setattr(generate.Generate, "notice", lambda _, reason: pytest.fail(reason))
    return graphs


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return tiny()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_a_padded_batch_gets_transformers_results_from_one_graph(family, compiled):
    model = tiny(family)
    compare(model, **PADDED, max_new_tokens=12)
    compare(model, **{name: each[:, 3:] for name, each in PADDED.items()}, max_new_tokens=5)
    assert len(compiled) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mistral"])
def test_swapped_layers_decode_through_the_backend(device, family, precision, notices):
    model = tiny(family, torch.bfloat16, device, initializer_range=0.02)
    gp.accelerate(model, precision, compile=True)
    inputs = {name: each.to(device) for name, each in PADDED.items()}
    found = model.generate(**inputs, max_new_tokens=8, **EVERYTHING)
    assert not notices()
    assert_follows(model, found, 8, precision, inputs["attention_mask"])


def assert_follows(model, found, count, precision="bf16", mask=None):
    """With the found tokens forced on transformers' loop, since a near tie may turn a choice."""
    expected = plain(
        model,
        found.sequences[:, :-count],
        attention_mask=mask,
        max_new_tokens=count,
        prefix_allowed_tokens_fn=lambda row, ids: [found.sequences[row, len(ids)].item()],
        **EVERYTHING,
    )
    ours, theirs = torch.stack(found.logits), torch.stack(expected.logits)
    assert found.sequences[:, -count:].equal(ours.argmax(-1).T)
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    assert errors.mean() < {"bf16": 0.02, "fp8": 0.1}[precision], errors


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 1},
        {"position_ids": torch.tensor([[3, 4, 9, 10]])},
        {"prefill_chunk_size": 3},
        {"guidance_scale": 2.0},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] * 0 + len(scores) == 3]},
    ],
    ids=lambda options: list(options)[-1],
)
def test_options_mean_what_they_do_in_transformers(llama, options, compiled):
    compare(llama, PROMPT, **{"max_new_tokens": 9} | options)


def test_a_prompt_may_be_embeddings(llama, compiled):
    compare(llama, inputs_embeds=torch.randn(1, 5, 128), max_new_tokens=6)


def test_rows_that_have_ended_are_padded_until_the_last_one_ends(llama, compiled):
    free = plain(llama, **PADDED, max_new_tokens=12)[:, 8:]
    ends = [free[0, 2].item(), free[1, 7].item(), free[2, 4].item()]
    found = compare(llama, **PADDED, max_new_tokens=12, eos_token_id=ends, do_sample=False)
    assert found.sequences.shape[1] <= 16
    assert found.sequences[0, -1] == 0


def test_no_step_runs_ahead_past_the_learned_positions(compiled):
    model, prompt = tiny("gpt2"), torch.arange(1, 31)[None]
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] == 33])]
    compare(model, prompt, max_new_tokens=10, stopping_criteria=stop)


class Digits:
    def decode(self, ids, **_):
        return "".join(f"{each} " for each in ids)


def test_a_streamer_in_another_thread_gets_each_token_once(llama, compiled):
    expected = plain(llama, PROMPT, max_new_tokens=7)[0].tolist()
    streamer = TextIteratorStreamer(Digits(), timeout=200)
    options = {"max_new_tokens": 7, "streamer": streamer}
    thread = threading.Thread(target=llama.generate, args=[PROMPT], kwargs=options)
    thread.start()
    assert list(map(int, "".join(streamer).split())) == expected
    thread.join()


def test_other_lengths_and_modes_compile_nothing_and_leave_earlier_results_alone(compiled):
    model = tiny()
    with torch.inference_mode():
        first = model.generate(PROMPT, max_new_tokens=6, **EVERYTHING)
    model.generate(inputs_embeds=torch.full((1, 40, 128), torch.nan), max_new_tokens=3)
    compare(model, BATCH[1:2], max_new_tokens=20)
    assert_same(first, plain(model, PROMPT, max_new_tokens=6, **EVERYTHING))
    assert len(compiled) == 1


def test_the_cache_grows_during_a_call_and_stays_grown(monkeypatch, compiled):
    monkeypatch.setattr(static_step, "_SHORT_LENGTHS", (12, 48))
    monkeypatch.setattr(generate, "_RESERVED_TOKENS", 2)
    model = tiny("gemma3_text")
    for _ in range(2):
        compare(model, **PADDED, max_new_tokens=14)
    assert len(compiled) == 2


def test_sizes_grow_in_big_steps():
    lengths = [Shape.holding(1, each, False).length for each in (5, 1024, 1025, 5000, 20000)]
    assert lengths == [1024, 1024, 4096, 16384, 32768]
    assert [Shape.holding(each, 1, False).rows for each in (1, 3, 8, 9, 33)] == [1, 4, 8, 16, 40]


def test_new_weights_and_a_new_dtype_are_followed(compiled):
    model = tiny()
    compare(model, PROMPT, max_new_tokens=4)
    model.load_state_dict(tiny().state_dict())
    compare(model, PROMPT, max_new_tokens=4)
    compare(model.double(), PROMPT, max_new_tokens=4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2, "eos_token_id": 2}, "assisted decoding"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"use_cache": False}, "no cache"),
        ({"cache_implementation": "static"}, "cache_implementation"),
    ],
)
def test_what_cannot_be_replayed_is_right_with_one_notice(options, reason, notices):
    model = tiny()
    expected = plain(model, PROMPT, max_new_tokens=5, **options, **EVERYTHING)
    for _ in range(2):
        found = model.generate(PROMPT, max_new_tokens=5, **options, **EVERYTHING)
        assert found.keys() == expected.keys()
        assert found.sequences.equal(expected.sequences)
    (notice,) = notices()
    assert reason in notice


def test_a_returned_cache_can_be_continued(notices):
    model = tiny("mistral")
    first = model.generate(PROMPT, max_new_tokens=6, **EVERYTHING)
    assert type(cache_of(first)) is DynamicCache
    name = list(first)[-1]
    found = model.generate(first.sequences, max_new_tokens=4, **{name: cache_of(first)})
    assert found.equal(plain(model, PROMPT, max_new_tokens=10))
    (notice,) = notices()
    assert "its own" in notice


def test_one_layer_in_training_mode_keeps_its_dropout(notices):
    model = tiny(attention_dropout=0.5)
    model.model.layers[0].train()
    compare(model, PROMPT, max_new_tokens=4)
    assert "training mode" in notices()[0]


def test_a_forward_hook_sees_every_token(notices):
    model, seen = tiny(), []
    model.lm_head.register_forward_hook(lambda *_: seen.append(1))
    model.generate(PROMPT, max_new_tokens=5)
    assert len(seen) == 5
    assert "hooks" in notices()[0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"sliding_window": 6}, "mask lacks"),
        ({"is_causal": False}, "not causal"),
        ({"family": "gemma3_text", "use_bidirectional_attention": True}, "not causal"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "could not be compiled"),
    ],
)
def test_a_model_whose_step_would_differ_is_right_with_one_notice(settings, reason, notices):
    model = tiny(**settings)
    for _ in range(2):
        compare(model, PROMPT, max_new_tokens=8)
    (notice,) = notices()
    assert reason in notice


def test_copies_and_saved_models_generate_by_themselves(llama, tmp_path, compiled):
    expected = llama.generate(PROMPT, max_new_tokens=4)
    torch.save(llama, saved := io.BytesIO())
    for other in copy.deepcopy(llama), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        assert other.generate.model is other
    assert other.generate(PROMPT, max_new_tokens=4).equal(expected)
    llama.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(llama) is transformers.LlamaForCausalLM
    assert loaded.generate(PROMPT, max_new_tokens=4).equal(expected)
    assert inspect.signature(llama.generate) == inspect.signature(loaded.generate)


def test_deleting_generate_frees_the_cache(compiled):
    model = tiny()
    expected = model.generate(PROMPT, max_new_tokens=3)
    keys = weakref.ref(model.generate._steps[0]._state.caches[0][0])
    compiled.clear()
    del model.generate
    gc.collect()
    assert keys() is None
    assert model.generate(PROMPT, max_new_tokens=3).equal(expected)
    assert not compiled


def test_compile_is_refused_before_any_swap_if_nothing_generates():
    layer = nn.Linear(16, 16, dtype=torch.bfloat16)
    with pytest.raises(ArgumentError, match="Linear does not have"):
        gp.accelerate(layer, compile=True)
    with pytest.raises(ArgumentError, match="compile is 'yes'"):
        gp.accelerate(layer, compile="yes")
    assert type(layer) is nn.Linear


@pytest.mark.gpu
def test_each_token_after_the_first_is_one_replay(monkeypatch, notices):
    model, replays = tiny("llama", torch.bfloat16, "cuda", initializer_range=0.02), []
    replay = Captured.replay
    monkeypatch.setattr(Captured, "replay", lambda graph: replays.append(graph) or replay(graph))
    with gp.pdl(True):
        first = model.generate(PROMPT.cuda(), max_new_tokens=12, **EVERYTHING)
        assert (len(replays), notices()) == (11, [])
        model.generate(BATCH[1:2].cuda(), max_new_tokens=30, do_sample=True)
        assert (len(replays), len(set(map(id, replays)))) == (11 + 29, 1)
        tokens = first.sequences[0].tolist()
        ended = model.generate(PROMPT.cuda(), max_new_tokens=12, eos_token_id=tokens[9])
    assert ended[0].tolist() == tokens[: tokens.index(tokens[9], 4) + 1]
    assert_follows(model, first, 12)
