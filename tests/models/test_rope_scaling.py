"""RoPE's scalings against transformers, within the original context and past it."""

import pytest
import torch
from support import models
from support.models import assert_as_close, distance, logits_of, oracle, tokens
from support.pipelines import edited
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline.loader import read_plan
from graphpdl.runtime.shipped import MODELS

ORIGINAL = "original_max_position_embeddings"
SIZE = 32
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
LONG = {
    "rope_type": "longrope",
    ORIGINAL: 32,
    "short_factor": [1 + pair / 16 for pair in range(SIZE // 2)],
    "long_factor": [1.0 + pair for pair in range(SIZE // 2)],
}
LINEAR = {"rope_type": "linear", "factor": 3.0}


def config_of(kind, rope, **more):
    fields = {"head_dim": SIZE, "max_position_embeddings": 128, "pad_token_id": None, ORIGINAL: 32}
    rope = {"rope_theta": 500.0, **rope}
    return AutoConfig.for_model(kind, **models.SIZES | fields | more, rope_parameters=rope)


def first_attention(config, pipeline=None, context=128):
    """Its scalars, and its table of frequencies."""
    dims = {"context": context, "block_size": 1}
    plan = read_plan(pipeline or config["model_type"], dims, None, config)[1]
    call = next(call for call in plan.calls if call.step.op.name == "attention")
    table = call.tensors.get("rope_frequencies")
    return call.step.scalars, table and plan.weights[table].values


@pytest.mark.parametrize("context", [32, 33])
@pytest.mark.parametrize(
    "rope",
    [
        LINEAR,
        YARN,
        YARN | {"attention_factor": 0.9},
        YARN | {"beta_fast": 4.0, "beta_slow": 0.25},
        YARN | {"beta_fast": 2.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"truncate": False, "rope_theta": 3.0},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
        YARN | {"mscale": 0.5},
        YARN | {"factor": None},
        LONG,
        LONG | {"factor": 9.0},
        LONG | {"attention_factor": 1.5},
    ],
    ids=lambda rope: str({k: v for k, v in rope.items() if not isinstance(v, list)}),
)
def test_frequencies_and_magnitudes_are_those_of_transformers(rope, context):
    config = config_of("llama", rope | {"factor": rope.get("factor") or 4.0})
    config.rope_parameters["factor"] = rope.get("factor")
    theirs, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu", seq_len=context)
    scalars, table = first_attention(config.to_dict(), context=context)
    torch.testing.assert_close(torch.tensor(table), theirs, rtol=1e-5, atol=0)
    assert scalars.get("scale", SIZE**-0.5) == pytest.approx(magnitude**2 * SIZE**-0.5)
    assert "rope_factor" not in scalars


@pytest.mark.parametrize("kind", MODELS)
def test_every_family_takes_the_scaling(kind):
    """In every layer type. The attention factor may go into the scale or into RoPE."""

    def scaling(rope):
        config = models.config_class(kind)().to_dict() | models.BUILT_DEFAULTS.get(kind, {})
        by_type = "full_attention" in (own := config["rope_parameters"])
        rope = rope | {"rope_theta": 500.0}
        if kind == "phi3":  # To it, yarn is an old name of longrope.
            rope |= dict.fromkeys(["short_factor", "long_factor"], [4.0] * 48)
        config["rope_parameters"] = dict.fromkeys(own, rope) if by_type else own | rope
        plan = read_plan(kind, None, None, config | {ORIGINAL: 32})[1]
        for call in plan.calls:
            if call.step.op.name in ("attention", "latent_attention"):
                table = call.tensors.get("rope_frequencies")
                yield call.step.scalars, table and plan.weights[table].values

    doubled = list(scaling(YARN | {"attention_factor": 2.0}))
    assert doubled
    pairs = zip(doubled, scaling(YARN | {"attention_factor": 1.5}), strict=True)
    for (ours, table), (less, _) in pairs:
        assert table[-1] == pytest.approx(500 ** (1 / len(table) - 1) / 4, rel=1e-5)
        sizes = (s.get("scale", 1) * s.get("rope_magnitude", 1) ** 2 for s in (ours, less))
        assert next(sizes) / next(sizes) == pytest.approx((2 / 1.5) ** 2)


@pytest.mark.parametrize(("kind", "rope"), [("qwen3", YARN), ("llama", LINEAR), ("phi3", LONG)])
@pytest.mark.filterwarnings("ignore:.*long factors")
def test_logits_agree_past_the_original_context(tmp_path, device, kind, rope):
    models.seeded(config_of(kind, rope)).save_pretrained(tmp_path)
    decoder = gp.Decoder.from_pretrained(tmp_path, max_context=128, device=device)
    exact, narrow = oracle(tmp_path), oracle(tmp_path, torch.bfloat16)
    assert_as_close(decoder, exact, narrow, tokens(72), [1, 40], most=0.05)


def test_longrope_goes_by_the_longest_sequence_and_says_so(tmp_path, recwarn):
    models.seeded(config_of("phi3", LONG)).save_pretrained(tmp_path)
    exact = logits_of(oracle(tmp_path), ids := tokens(32))

    def error(max_context):
        decoder = gp.Decoder.from_pretrained(tmp_path, max_context=max_context, device="cpu")
        return distance(decoder.logits(ids, 32), exact)

    assert error(32) < 0.03
    assert not [each for each in recwarn if "LongRoPE" in str(each.message)]
    assert error(33) > 0.1
    assert len([each for each in recwarn if "pass 32 tokens" in str(each.message)]) == 1


@pytest.mark.parametrize("old", ["su", "yarn"])
def test_phi3s_old_names_mean_longrope(old):
    config = config_of("phi3", LONG).to_dict()
    rope = {key: value for key, value in config.pop("rope_parameters").items() if "factor" in key}
    published = config | {"rope_theta": 500.0, "rope_scaling": rope | {"type": old}}
    assert first_attention(published) == first_attention(config_of("phi3", LONG).to_dict())


def test_a_table_is_computed_and_never_taken_from_given_weights():
    short, long = ({"tokens": 1, "context": n, "block_size": 32} for n in (32, 64))
    options = {"config": config_of("llama", LONG).to_dict(), "device": "cpu"}
    first = gp.load("llama", short, **options)
    with pytest.warns(UserWarning, match="long factors"):
        second = gp.load("llama", long, dict(first.weights), **options)
    ratios = first.weights["rope_frequencies.0"].data / second.weights["rope_frequencies.0"].data
    expected = torch.tensor(LONG["long_factor"]) / torch.tensor(LONG["short_factor"])
    torch.testing.assert_close(ratios, expected)


def test_a_steps_own_scale_grows_too(tmp_path):
    config, path = (
        config_of("llama", YARN | {"attention_factor": 2.0}).to_dict(),
        tmp_path / "a.yml",
    )
    path.write_text(
        edited("use: attention,", "use: attention, scale: 3,", MODELS["llama"].read_text())
    )
    assert first_attention(config, path)[0]["scale"] == 12


@pytest.mark.parametrize(
    ("key", "rope", "message"),
    [
        ("null", LINEAR, '"linear".* unless the step has rope_from'),
        ("null", models.LLAMA3_ROPE, '"llama3".* unless the step has rope_from'),
        ("null", {"rope_type": "default", "partial_rotary_factor": 0.5}, "factor = 0.5"),
        ("rope_scaling", YARN, "expected rope_parameters"),
    ],
)
def test_a_scaling_that_a_step_would_miss_is_refused(tmp_path, key, rope, message):
    path = with_block(tmp_path, f"rope_from: {key}")
    with pytest.raises(PipelineError, match=message):
        first_attention(config_of("qwen3", rope).to_dict(), path)


def with_block(tmp_path, options):
    text = edited("use: attention,", f"use: attention, {options},", MODELS["qwen3"].read_text())
    (path := tmp_path / "own.yaml").write_text(text)
    return path


@pytest.mark.parametrize(
    "rope", [YARN, LONG | {f"{kind}_factor": [2.0] * 8 for kind in ("short", "long")}]
)
def test_with_partial_rope_the_magnitude_stays_out_of_the_scale(tmp_path, rope):
    config = config_of("qwen3", rope | {"partial_rotary_factor": 0.51, "factor": 4.0})
    theirs, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu", seq_len=32)
    path = with_block(tmp_path, "rope_columns: head_size * 0.51")
    scalars, table = first_attention(config.to_dict(), path, context=32)
    torch.testing.assert_close(torch.tensor(table), theirs, rtol=1e-5, atol=0)
    assert (scalars["rope_columns"], scalars.get("scale")) == (16, None)
    assert scalars["rope_magnitude"] == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("columns", "message"), [(16, "16, but .* rotates 32"), (8, "8; expected a multiple of 16")]
)
def test_rope_columns_must_be_the_configs(tmp_path, columns, message):
    path = with_block(tmp_path, f"rope_columns: {columns}")
    with pytest.raises(PipelineError, match=f"rope_columns is {message}"):
        first_attention(config_of("qwen3", YARN).to_dict(), path)


@pytest.mark.skipif("proportional" not in ROPE_INIT_FUNCTIONS, reason="transformers lacks it")
def test_proportional_rope_stills_the_slowest_pairs_of_a_whole_head():
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}
    theirs, _ = ROPE_INIT_FUNCTIONS["proportional"](config := config_of("qwen3", rope), "cpu")
    table = first_attention(config.to_dict())[1]
    torch.testing.assert_close(torch.tensor(table), theirs, rtol=1e-5, atol=0)


def test_an_odd_head_size_is_named():
    with pytest.raises(PipelineError, match="head size 33"):
        first_attention(config_of("llama", YARN).to_dict() | {"head_dim": 33})


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "dynamic", "factor": 2}, 'rope_type = "dynamic"'),
        ({"rope_type": ["yarn"]}, r'rope_type = \["yarn"\]'),
        ({"rope_type": "linear"}, "factor = null"),
        (LINEAR | {"factor": 0}, "factor = 0"),
        (LINEAR | {"factor": "3"}, 'factor = "3"'),
        (LINEAR | {"factor": float("nan")}, "factor = NaN"),
        (YARN | {"beta_fast": -1}, "beta_fast = -1"),
        (YARN | {"beta_fast": 1e-320}, "beta_fast = 1e-320"),
        (YARN | {"truncate": "no"}, 'truncate = "no"'),
        (YARN | {ORIGINAL: 1}, f"{ORIGINAL} = 1"),
        (YARN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (LONG | {"long_factor": [1.0] * 15}, "long_factor = .* a list of 16 numbers"),
        (LONG | {"long_factor": [0] * 16}, "long_factor = .* above 0"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(rope, message):
    config = models.SIZES | {"model_type": "llama", "rope_theta": 500, "rope_scaling": rope}
    with pytest.raises(PipelineError, match=f"config.json has rope_parameters.{message}"):
        first_attention(config)
