"""A config means what it means to transformers, and where that has no class, what it says."""

import copy
import json
import subprocess
import sys

import pytest
from support import models
from support.models import LLAMA3_ROPE, distance, edit_config, logits_of, opened, oracle, tokens
from support.pipelines import edited
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading.model_config import read_config
from graphpdl.runtime.shipped import MODELS, PIPELINES

ORIGINAL = "original_max_position_embeddings"
LLAMA = PIPELINES["llama"].read_text()
EXPERTS = {"intermediate_size": 64, "moe_intermediate_size": 64, "num_experts_per_tok": 4}
SMALL = models.SIZES | {"model_type": "llama"}
SCALED = {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500, "rms_norm_eps": 1e-3}


def meaning(config, pipeline="llama", dims=None):
    plan = read_plan(pipeline, dims, None, config)[1]
    attention = next(call for call in plan.calls if call.step.op.name == "attention")
    return plan.spec.dims.fixed | plan.spec.params | attention.step.scalars


def error_of(folder, count=48, **options):
    ids = tokens(count)
    decoder = gp.Decoder.from_pretrained(folder, max_context=count, device="cpu", **options)
    return distance(decoder.logits(ids, count), logits_of(oracle(folder), ids))


def own(folder, text):
    (folder / "own.yaml").write_text(text)
    return folder / "own.yaml"


@pytest.mark.parametrize("kind", MODELS)
def test_absent_keys_have_the_defaults_of_transformers(kind):
    theirs = models.config_class(kind)().to_dict()
    config = {"model_type": theirs["model_type"]} | models.BUILT_DEFAULTS.get(kind, {})
    spec = read_plan(kind, None, None, config)[1].spec
    ours, rope = spec.dims.fixed | spec.params, theirs["rope_parameters"]
    keys = {"hidden": "hidden_size", "kv_heads": "num_key_value_heads", "epsilon": "rms_norm_eps"}
    assert {name: ours[name] for name in keys} == {n: theirs[k] for n, k in keys.items()}
    assert ours["theta"] == rope.get("full_attention", rope)["rope_theta"]
    assert ours["tied"] is theirs["tie_word_embeddings"]


def test_a_top_level_original_context_goes_before_ropes_own(tmp_path):
    edit_config(models.tiny(tmp_path), **{ORIGINAL: 256})
    assert error_of(tmp_path) < 0.03


def test_rope_scaling_overrules_rope_parameters_with_a_warning(tmp_path):
    edit_config(models.tiny(tmp_path), rope_scaling=LLAMA3_ROPE)
    with pytest.warns(UserWarning, match="rope_theta is 10000.* not 500"):
        assert error_of(tmp_path) < 0.03


def test_a_versioned_config_goes_before_the_plain_one(tmp_path):
    (tmp_path / "config.4.0.0.json").write_text(json.dumps(SMALL | {"rms_norm_eps": 0.5}))
    listing = {"configuration_files": ["config.4.0.0.json", "config.99.0.0.json"]}
    (tmp_path / "config.json").write_text(json.dumps(SMALL | listing))
    theirs = AutoConfig.from_pretrained(tmp_path).rms_norm_eps
    assert meaning(read_config(tmp_path))["epsilon"] == theirs == 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": None},
        {"hidden_size": 192.0, "tie_word_embeddings": 0},
        {"tie_word_embeddings": None, "head_dim": None, "hidden_act": None},
        {"torch_dtype": "auto", "initializer_range": 2, "eos_token_id": "</s>"},
        {"id2label": {"a": "b"}, "use_return_dict": True, "quantization_config": None},
        {"rope_scaling": LLAMA3_ROPE | {"rope_theta": None}},
        {"layer_types": ["full_attention"] * 3},
        {"rope_scaling": {"type": "llama3", "factor": 8, ORIGINAL: 32}},
    ],
    ids=str,
)
def test_what_only_the_class_objects_to_still_loads(change):
    config = SMALL | SCALED | change
    before = copy.deepcopy(config)
    assert meaning(config) == meaning(SMALL | SCALED)
    assert config == before


def test_the_pipelines_else_goes_before_the_default_of_the_class(tmp_path):
    text = edited("config:", "config:\n  epsilon: {from: rms_norm_eps, else: 0.25}", LLAMA)
    assert meaning(SMALL, own(tmp_path, text))["epsilon"] == 0.25


@pytest.mark.parametrize("kind", [None, "unheard_of"])
def test_a_type_without_a_class_has_the_rope_spellings_and_no_defaults(tmp_path, kind):
    pipeline = own(tmp_path, edited("  model_type: llama\n", "", LLAMA))
    config = SMALL | SCALED | {"model_type": kind, "head_dim": 32, ORIGINAL: 64}
    with pytest.raises(PipelineError, match="has no tie_word_embeddings, which gives 'tied'"):
        meaning(config, pipeline)
    found = meaning(config | {"tie_word_embeddings": False}, pipeline)
    assert [found[f"rope_{key}"] for key in ("theta", "factor", "original_context")] == [500, 8, 64]


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(models.tiny(tmp_path), model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    opened(tmp_path, pipeline=own(tmp_path, edited("type: llama", "type: mine", LLAMA)))
    assert not (tmp_path / "ran").exists()


def test_a_default_that_is_not_supported_is_refused(tmp_path):
    pipeline = own(tmp_path, edited("type: llama", "type: mistral", LLAMA))
    config = SMALL | {"model_type": "mistral"}
    meaning(config, pipeline, {"context": 4096})
    meaning(config | {"sliding_window": None}, pipeline, {"context": 4097})
    with pytest.raises(PipelineError, match=r"transformers reads it.* sliding_window = 4096"):
        meaning(config, pipeline, {"context": 4097})


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen2"])
def test_a_window_is_refused_only_where_a_sequence_can_outgrow_it(tmp_path, kind):
    window = {"sliding_window": 24, "use_sliding_window": True, "max_window_layers": 0}
    config = AutoConfig.for_model(kind, **models.SIZES | EXPERTS | window, num_experts=4)
    models.seeded(config).save_pretrained(tmp_path)
    assert error_of(tmp_path, 24) < 0.03
    with pytest.raises(PipelineError, match="max_context within the window of 24, not 25"):
        error_of(tmp_path, 25)
    gp.load(kind, {"context": 24, "block_size": 8}, tmp_path, device="cpu")
    with pytest.raises(PipelineError, match="window of 24, not 64"):  # Its table reaches further.
        gp.load(kind, {"context": 24}, tmp_path, device="cpu")


def test_a_value_that_the_class_is_not_given_is_still_checked(tmp_path):
    pipeline = own(tmp_path, edited("supports:", "supports:\n  architectures: Ours", LLAMA))
    with pytest.raises(PipelineError, match='architectures = "Theirs"'):
        meaning(SMALL | {"architectures": ["Theirs"]}, pipeline)


@pytest.mark.parametrize(
    ("written", "window"),
    [({}, 4096), ({"sliding_window": None}, None), ({"sliding_window": 9}, 9)],
)
def test_an_absent_window_is_the_default_and_a_null_one_is_none(written, window):
    assert meaning(SMALL | {"model_type": "mistral"} | written, "mistral")["window"] == window


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("from: sliding_window", "from: slidng_window", "has no slidng_window"),
        ("nullable: true", "nullable: banana", "expected true or false"),
        ("config: {window:", "config: {layers:", "only a param is nullable"),
    ],
)
def test_nullable_hides_no_mistake(tmp_path, old, new, message):
    pipeline = own(tmp_path, edited(old, new, MODELS["mistral"].read_text()))
    with pytest.raises(PipelineError, match=message):
        meaning(SMALL | {"model_type": "mistral"}, pipeline)


def test_a_shorter_context_is_advised_only_where_it_helps():
    kinds = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    with pytest.raises(PipelineError, match=r"layer_types = .* expected null( \(|$)"):
        meaning(SMALL | {"model_type": "mistral"} | kinds, "mistral")


@pytest.mark.slow
def test_only_a_checkpoint_imports_transformers():
    code = """if True:
        import sys, graphpdl as gp
        sizes = dict(tokens=1, layers=1, hidden=64, width=64, vocab=64, heads=2, kv_heads=2)
        gp.Decoder(gp.load("llama", sizes, device="cpu")).generate([[1]], 1)
        sys.exit("transformers" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
