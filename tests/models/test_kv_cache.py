"""The FP8 KV cache: which checkpoints get one, with what scales, and what is refused."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models
from support.models import (
    FP8,
    distance,
    edit_config,
    edit_tensors,
    logits_of,
    opened,
    oracle,
    tokens,
)
from support.pipelines import RELEASED_LLAMA, SMALL_LLAMA, edited_copy

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.pipeline import registry
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading.kv_cache import with_kv_cache
from graphpdl.pipeline.pipeline import unread_tensors
from graphpdl.runtime.ranks import Ranks

SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
VLLM = {"quant_method": "fp8", "kv_cache_scheme": "static"}


def compressed(**changes):
    return {"quant_method": "compressed-tensors", "kv_cache_scheme": SCHEME | changes}


# For each: the config, the names of the two scales, and their shape.
CONVENTIONS = {
    "compressed-tensors": (compressed(), ["k_scale", "v_scale"], [1]),
    "by head": (compressed(strategy="attn_head"), ["k_scale", "v_scale"], [2, 1, 1]),
    "early compressed-tensors": (compressed(), ["k_proj.output_scale", "v_proj.output_scale"], []),
    "modelopt": (models.modelopt("FP8"), ["k_proj.k_scale", "v_proj.v_scale"], []),
    "modelopt's algorithm": (
        {"quant_method": "modelopt", "quantization": {"kv_cache_quant_algo": "FP8"}},
        ["k_proj.k_scale", "v_proj.v_scale"],
        [],
    ),
    "vllm": (VLLM, ["k_scale", "v_scale"], []),
    "early vllm": (VLLM, ["kv_scale", "kv_scale"], []),
}


def declare(folder, convention="compressed-tensors"):
    """Returns the scales that the caches should have."""
    config, names, shape = CONVENTIONS[convention]
    keys = {
        f"{cache}_scale.{layer}": f"model.layers.{layer}.self_attn.{name}"
        for layer in range(2)
        for cache, name in zip(("keys", "values"), names, strict=True)
    }
    stored = {key: (0.02 + 0.05 * torch.rand(shape)).bfloat16() for key in keys.values()}
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    edit_config(folder, quantization_config=config)
    return {name: stored[key].float().flatten() for name, key in keys.items()}


def dtypes(pipe):
    return {cache.dtype for cache in pipe.state.values()}


@pytest.fixture
def folder(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not read")
        yield models.tiny(tmp_path)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_checkpoint_gets_the_cache_that_it_declares_unless_told_otherwise(folder, convention):
    expected, scales = opened(folder).logits([1, 2, 3]), declare(folder, convention)
    pipe = opened(folder).pipeline
    assert dtypes(pipe) == {FP8}
    for name, scale in scales.items():
        assert pipe.weights[name].data.equal(scale), name
    assert opened(folder, kv_cache="bf16").logits([1, 2, 3]).equal(expected)


@pytest.mark.parametrize("convention", [None, "by head"])
def test_the_cache_holds_each_value_over_its_scale(folder, device, convention):
    exact, ids = oracle(folder), tokens(40)
    scales = declare(folder, convention) if convention else {}
    wide, narrow = (opened(folder, device=device, kv_cache=kind) for kind in ("bf16", "fp8"))
    for chunk in (1, 40):
        wide.logits(ids, chunk)
        # FP8 rounds by 2.7% (rms). The softmax amplifies that, though less than a product's.
        assert distance(narrow.logits(ids, chunk), logits_of(exact, ids)) < 0.027 * 4
        for name in ("keys", "values"):
            held, meant = (
                each.pipeline.state[f"{name}.0"].float().cpu() for each in (narrow, wide)
            )
            scale = scales.get(f"{name}_scale.0", torch.ones(1))
            assert distance(held * scale[:, None], meant) < 0.03
    [new] = narrow.generate([ids], 6)
    scores = narrow.logits(ids + new)[len(ids) - 1 : -1].float()
    assert (scores.amax(-1) - scores[range(6), new]).max() < 0.15


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8"}])
def test_a_checkpoint_that_declares_nothing_keeps_bf16_and_offers_its_scales(folder, config):
    """The first release ran these with a bf16 cache."""
    expected, scales = opened(folder).logits([1, 2, 3]), declare(folder)
    edit_config(folder, quantization_config=config)
    assert dtypes(opened(folder).pipeline) == {torch.bfloat16}
    assert opened(folder).logits([1, 2, 3]).equal(expected)
    weights = opened(folder, kv_cache="fp8").pipeline.weights
    assert weights["keys_scale.1"].data.equal(scales["keys_scale.1"])


def test_a_pipelines_weights_bring_their_scales_to_another(folder):
    declare(folder, "by head")
    pipe, config = opened(folder).pipeline, json.loads((folder / "config.json").read_text())
    options = {"weights": pipe.weights, "config": config | {"quantization_config": None}}
    again = gp.load("llama", **options, device="cpu")
    assert gp.Decoder(again).logits([1, 2, 3]).equal(gp.Decoder(pipe).logits([1, 2, 3]))
    assert dtypes(gp.load("llama", **options, device="cpu", kv_cache="bf16")) == {torch.bfloat16}


def test_a_file_by_name_holds_all_of_the_scales_or_none(tmp_path):
    def load(tensors, **options):
        save_file(tensors, file := tmp_path / "own.safetensors")
        return gp.load("llama", SMALL_LLAMA, file, device="cpu", **options)

    seeded = gp.load("llama", SMALL_LLAMA, device="cpu", precision="bf16")
    tensors = {name: weight.data.clone() for name, weight in seeded.weights.items()}
    tensors |= {name.replace(".", "_scale."): torch.full((1,), 0.5) for name in seeded.state}
    assert load(tensors).weights["values_scale.1"].data.tolist() == [0.5]
    assert unread_tensors(load(tensors)) == unread_tensors(load(tensors, kv_cache="bf16")) == []
    del tensors["values_scale.1"]
    for kv_cache in ("auto", "fp8"):
        with pytest.raises(PipelineError, match=r"no scale for state 'values\.1'.*values_scale\.1"):
            load(tensors, kv_cache=kv_cache)


def test_scales_under_a_pipelines_own_keys_count_as_read_and_must_all_be_there(folder):
    own = edited_copy(folder, "llama", "self_attn.kv_scale ", "self_attn.range ")
    block = folder / "attention.yaml"
    block.write_text(block.read_text().replace("kv_scale", "range"))
    keys = [f"model.layers.{layer}.self_attn.range" for layer in range(2)]
    edit_tensors(folder, lambda t: t.update({key: torch.tensor(0.5) for key in keys}))
    weights = opened(folder, pipeline=own, kv_cache="fp8").pipeline.weights
    assert weights["values_scale.1"].data.tolist() == [0.5]
    edit_tensors(folder, lambda t: t.pop(keys[1]))
    with pytest.raises(PipelineError, match=r"no scale for state 'keys\.1'"):
        opened(folder, pipeline=own, kv_cache="fp8")


def test_a_state_dict_needs_its_scales_as_its_file_does(folder):
    edit_config(folder, quantization_config=compressed())
    options = {"config": json.loads((folder / "config.json").read_text()), "device": "cpu"}
    assert dtypes(gp.load("llama", **options)) == {FP8}
    with pytest.raises(PipelineError, match=r"no scale for state 'keys\.0'"):
        gp.load("llama", weights=load_file(folder / "model.safetensors"), **options)


def test_a_scale_of_queries_may_be_a_learned_gain_unless_the_checkpoint_is_quantised(folder):
    key = "model.layers.0.self_attn.q_scale"
    edit_tensors(folder, lambda t: t.update({key: torch.rand(32)}))
    assert unread_tensors(gp.load("llama", weights=folder, device="cpu")) == [key]
    declare(folder)
    for pipeline in ("llama", RELEASED_LLAMA):
        assert not unread_tensors(gp.load(pipeline, weights=folder, device="cpu"))


def test_a_cache_that_the_caller_gives_decides_before_the_checkpoint(folder):
    state = dict(gp.load("llama", weights=folder, device="cpu").state)
    declare(folder)
    assert dtypes(gp.load("llama", weights=folder, state=state, device="cpu")) == {torch.bfloat16}
    with pytest.raises(ArgumentError, match=r"is torch\.bfloat16; expected fp8"):
        gp.load("llama", weights=folder, state=state, device="cpu", kv_cache="fp8")


@pytest.mark.parametrize(("count", "expected"), [(2, [[1, 2], [3, 4]]), (8, [[1], [1], [2], [2]])])
def test_a_rank_gets_the_scales_of_its_own_kv_heads(count, expected):
    given = {"model.layers.0.self_attn.k_scale": torch.arange(1.0, 5).view(4, 1, 1)}
    given["model.layers.0.self_attn.v_scale"] = torch.tensor(9.0)
    for rank, own in enumerate(expected):
        plan = read_plan("llama", {"layers": 1, "kv_heads": 4}, None, None, Ranks(rank, count))[1]
        scales = with_kv_cache(plan, "fp8", given, None)[1]
        assert [each.tolist() for each in scales.values()] == [own, [9]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed(type="int"), r'kv_cache_scheme\.type = "int"'),
        (compressed(num_bits=4), r"kv_cache_scheme\.num_bits = 4"),
        (compressed(strategy="token"), r'kv_cache_scheme\.strategy = "token"'),
        (compressed(symmetric=False), r"kv_cache_scheme\.symmetric = false"),
        (compressed(dynamic=True), r"kv_cache_scheme\.dynamic = true"),
        ({"quant_method": "fp8", "kv_cache_scheme": "dynamic"}, 'kv_cache_scheme = "dynamic"'),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}, 'quant_algo = "NVFP4"'),
        (compressed(), r"no scale for state 'keys\.0'; expected 'model\.layers\.0\.self_attn\.k_s"),
    ],
)
def test_another_kind_of_cache_is_refused_by_name_with_a_way_out(folder, config, message):
    edit_config(folder, quantization_config=config)
    for kv_cache in ("auto", "fp8"):
        with pytest.raises(PipelineError, match=f'{message}.*kv_cache="bf16"'):
            opened(folder, kv_cache=kv_cache)
    assert dtypes(opened(folder, kv_cache="bf16").pipeline) == {torch.bfloat16}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("v_proj.v_scale", None, r"no scale for state 'values\.1'"),
        ("v_proj.v_scale", torch.zeros(1), r"v_scale' is \[0\.0\]"),
        ("v_proj.v_scale", torch.tensor(torch.nan), r"v_scale' is \[nan\]"),
        ("v_proj.v_scale", torch.ones(6), "has 6 values"),
        ("v_proj.v_scale", torch.ones(1, dtype=torch.uint8), "not a floating-point tensor"),
        ("k_proj.k_bias", torch.ones(2), "k_bias' is not zero"),
    ],
)
def test_a_bad_scale_is_named(folder, key, value, message):
    declare(folder, "modelopt")
    key = f"model.layers.1.self_attn.{key}"
    edit_tensors(folder, lambda t: t.pop(key) if value is None else t.update({key: value}))
    with pytest.raises(PipelineError, match=message):
        opened(folder)


def test_a_pipeline_that_fixes_its_caches_dtype_keeps_it_or_says_so(folder):
    declare(folder)
    assert dtypes(opened(folder, pipeline=RELEASED_LLAMA).pipeline) == {torch.bfloat16}
    with pytest.raises(PipelineError, match=r"llama\.yaml:\d+: .* 'keys\.0' is bf16; .*: auto"):
        opened(folder, pipeline=RELEASED_LLAMA, kv_cache="fp8")
    with pytest.raises(PipelineError, match="no state of mlp-stack is a KV cache"):
        gp.load("mlp_stack", device="cpu", kv_cache="fp8")


def test_a_cache_that_a_users_op_reads_stays_bf16(folder, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("peek", lambda cache: None)
    own = edited_copy(folder, "llama", "- {name: o, ", "- {op: peek, cache: keys}\n  - {name: o, ")
    declare(folder)
    assert dtypes(opened(folder, pipeline=own).pipeline) == {torch.bfloat16}
    with pytest.raises(PipelineError, match=r"step 'peek\.0' uses the KV cache too"):
        opened(folder, pipeline=own, kv_cache="fp8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("state:\n", "state:\n  spare: {shape: [1], dtype: auto}\n", "'spare.0' is no KV cache"),
        (
            "), $head_size], dtype: auto",
            "), $head_size], dtype: fp8",
            "`scale_from` needs `dtype: auto`",
        ),
    ],
)
def test_only_a_kv_cache_may_be_auto(tmp_path, old, new, message):
    with pytest.raises(PipelineError, match=message):
        gp.load(edited_copy(tmp_path, "llama", old, new), SMALL_LLAMA, device="cpu")


def test_an_unknown_dtype_is_refused(folder):
    for load in (opened, lambda _, **options: gp.load("llama", **options)):
        with pytest.raises(ArgumentError, match="kv_cache is 'int8'; expected 'auto', 'bf16' or"):
            load(folder, kv_cache="int8")


@pytest.mark.parametrize("command", ["run", "bench", "graph", "check"])
@pytest.mark.usefixtures("small_ceiling_buffer")
def test_the_commands_take_it(cli, device, command):
    options = [f"--dim={name}={size}" for name, size in SMALL_LLAMA.items()] + ["--kv-cache=fp8"]
    status, _, errors = cli(command, RELEASED_LLAMA, *options, "--device", device)
    assert (status, "kv_cache is 'fp8'" in errors) == (2, True)
    status, _, errors = cli(command, "llama", *options, "--device", device)
    assert status == 0, errors
