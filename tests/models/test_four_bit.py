"""4-bit checkpoints load with exactly the values that their makers give them."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from support import four_bit, models
from support.four_bit import CONFIGS, GPTQ, compressed, quantise
from support.models import distance, edit_config, edit_tensors, logits_of, opened
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.weight import packed_of
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading import four_bit as layouts
from graphpdl.pipeline.loading.weights import choose_recipes, follow
from graphpdl.runtime.ranks import Ranks

CPU = torch.device("cpu")
LAYER = "model.layers.1."
JOINED = {
    "qkv.1": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "o.1": ["self_attn.o_proj"],
    "gate_up.1": ["mlp.gate_proj", "mlp.up_proj"],
    "down.1": ["mlp.down_proj"],
}
ONE_WEIGHT = """\
version: 1
inputs: {x: {shape: [1, 16], dtype: bf16}}
weights:
  w: {shape: SHAPE, dtype: auto, from: KEY}
steps: [{op: add, x: x, residual: x, out: y}]
outputs: [y]
"""


def one_weight(folder, tensors, shape, settings, key="0.weight"):
    (folder / "one.yaml").write_text(
        ONE_WEIGHT.replace("SHAPE", str(list(shape))).replace("KEY", key)
    )
    config = settings and {"quantization_config": settings}
    return gp.load(folder / "one.yaml", weights=tensors, config=config, device="cpu").weights["w"]


def recipes_of(folder, rank=0, count=1, precision="auto", name="llama"):
    plan = read_plan(name, None, folder, None, Ranks(rank, count))[1]
    return choose_recipes(plan, folder, precision, 0, CPU)


def weights_of(folder, *ranks, **options):
    recipes = recipes_of(folder, *ranks, **options)
    made = follow(recipes, None)
    assert all(recipe.meta.nbytes == made[name].nbytes for name, recipe in recipes.items())
    return made


def parts_of(meant, name):
    return [meant[f"{LAYER}{part}.weight"] for part in JOINED[name]]


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).with_name("makers").glob("*.safetensors")), ids=lambda f: f.stem
)
def test_what_a_maker_packed_has_the_values_that_it_gives(tmp_path, file, monkeypatch):
    """The makers round each product to 16 bits, once."""
    monkeypatch.setattr("graphpdl.formats.packed._AT_ONCE", 1)
    with safe_open(file, "pt") as fixture:
        tensors = {key: fixture.get_tensor(key) for key in fixture.keys()}  # noqa: SIM118
        for case, config in fixture.metadata().items():
            meant = tensors[f"{case}.meant"]
            weight = one_weight(
                tmp_path, tensors, meant.shape, json.loads(config), f"{case}.weight"
            )
            assert torch.equal(weight.dequantize().to(meant.dtype), meant), config
            assert weight.nbytes < 0.75 * meant.numel()


def test_blocks_have_the_values_that_transformers_gives(tmp_path):
    blocks, scales = torch.randint(256, (3, 8, 2, 16)).byte(), torch.randint(100, 140, (3, 8, 2))
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales.byte()}
    weight = one_weight(tmp_path, tensors, (3, 8, 64), {"quant_method": "mxfp4"}, "down_proj")
    assert torch.equal(weight.dequantize(), convert_moe_packed_tensors(blocks, scales).mT.float())


def test_zero_points_that_compressed_tensors_left_unpacked_are_signed(tmp_path):
    tensors, meant = four_bit.stored("compressed", 8, 64)
    tensors["weight_zero_point"] = points = torch.randint(-8, 8, (8, 1), dtype=torch.int8)
    weight = one_weight(tmp_path, tensors, (8, 64), compressed(symmetric=False), "weight")
    assert torch.equal(weight.dequantize(), meant - points * tensors["weight_scale"].float())


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_keeps_its_values_and_has_transformers_logits(tmp_path, kind):
    exact = models.oracle(models.tiny(tmp_path))
    meant = quantise(tmp_path, kind, skip="layers.0.self_attn.o_proj")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphpdl")
        decoder = opened(tmp_path)
    weights = decoder.pipeline.weights
    for name in JOINED:
        assert torch.equal(weights[name].dequantize(), torch.cat(parts_of(meant, name)))
        assert weights[name].scales.dtype == (torch.uint8 if kind == "mxfp4" else torch.float16)
    assert {weights[name].dtype for name in ("o.0", "head", "embed")} == {torch.bfloat16}
    if kind in ("gptq", "compressed"):
        assert packed_of(weights["qkv.1"]).tensors[2:] == (None, None)
    exact.load_state_dict(meant)
    ids = models.tokens(8)
    assert distance(decoder.logits(ids, chunk=8), logits_of(exact, ids)) < 0.03


@pytest.mark.parametrize("kind", ["act-order", "awq", "mxfp4"])
def test_experts_are_stacked_and_shared_out(tmp_path, kind):
    sizes = models.SIZES | {"num_local_experts": 4, "intermediate_size": 128}
    models.seeded(AutoConfig.for_model("mixtral", **sizes)).save_pretrained(tmp_path)
    meant = quantise(tmp_path, kind, skip="self_attn")
    weights = weights_of(tmp_path, 1, 2, name="mixtral")
    for name, parts in {"gate_up.1": ("w1", "w3"), "down.1": ("w2",)}.items():
        keys = [f"{LAYER}block_sparse_moe.experts.{e}.{w}.weight" for e in (2, 3) for w in parts]
        expected = torch.cat([meant[key] for key in keys])
        assert torch.equal(weights[name].dequantize().flatten(0, 1), expected)


@pytest.mark.parametrize("kind", ["gptq, a short last group", "awq", "compressed", "mxfp4"])
def test_a_rank_gets_its_rows_and_columns_exactly(tmp_path, kind):
    """Its 96 and 160 columns cut groups of 64 in two."""
    meant = quantise(models.tiny(tmp_path), kind)
    weights = weights_of(tmp_path, 1, 2)
    for name, axis in {"qkv.1": 0, "o.1": 1, "gate_up.1": 0, "down.1": 1}.items():
        shares = [part.chunk(2, axis)[1] for part in parts_of(meant, name)]
        assert torch.equal(weights[name].dequantize(), torch.cat(shares))


def test_act_order_splits_by_rows_and_not_by_columns(tmp_path):
    quantise(models.tiny(tmp_path), "act-order")
    with pytest.raises(PipelineError, match=r"weight 'o\.0': its columns are in act-order"):
        recipes_of(tmp_path, 0, 2)
    meant = quantise(models.tiny(tmp_path, "qwen2"), "act-order", skip=r"\.(o|down)_proj")
    shares = [part.chunk(2)[1] for part in parts_of(meant, "qkv.1")]
    found = weights_of(tmp_path, 1, 2, name="qwen2")["qkv.1"]
    assert torch.equal(found.dequantize(), torch.cat(shares))


def test_choosing_recipes_unpacks_no_codes(tmp_path, monkeypatch):
    quantise(models.tiny(tmp_path), "act-order")
    sizes, unpack = [], layouts._nibbles
    monkeypatch.setattr(layouts, "_nibbles", lambda w: sizes.append(w.numel()) or unpack(w))
    recipes_of(tmp_path)
    assert max(sizes) == 192 * 5 // 8, "the zero points of down_proj"


def test_a_checkpoint_is_widened_on_request_and_never_rounded_again(tmp_path):
    meant = quantise(models.tiny(tmp_path), "awq")
    expected = torch.cat(parts_of(meant, "qkv.1"))
    assert torch.equal(weights_of(tmp_path, precision="bf16")["qkv.1"].data, expected.bfloat16())
    assert torch.equal(weights_of(tmp_path, precision="int4")["qkv.1"].dequantize(), expected)
    for precision in ("fp8", "mxfp4"):
        with pytest.raises(PipelineError, match=f"as int4, which {precision} would round again"):
            recipes_of(tmp_path, precision=precision)


def test_only_a_bias_of_zeros_goes_unmentioned(tmp_path):
    quantise(models.tiny(tmp_path), "gptq")
    biases = {"mlp.up_proj.bias": torch.zeros(320), "mlp.gate_proj.bias": torch.ones(320)}
    edit_tensors(tmp_path, lambda t: t.update({LAYER + key: b for key, b in biases.items()}))
    with pytest.warns(UserWarning, match=r"checkpoint's \S+gate_proj\.bias\. If"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[(GPTQ | {"bits": bits}, f"config.bits = {bits}") for bits in (2, 3, 8)],
        (GPTQ | {"group_size": 16}, "group_size = 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format = "marlin"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format = true"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype = "int16"'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation = "hadamard"'),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "down_proj.bits = 8"),
        (CONFIGS["awq"] | {"version": "gemv"}, 'version = "gemv"'),
        (CONFIGS["awq"] | {"backend": "llm-awq"}, 'backend = "llm-awq"'),
        ({"group_size": 64, "bits": 4}, "config.bits = 4"),
        ({"load_in_4bit": True}, "load_in_4bit = true"),
        (compressed(num_bits=8), "num_bits = 8"),
        (compressed(group_size=256), "group_size = 256"),
        (compressed(strategy="tensor"), 'strategy = "tensor"'),
        (compressed("marlin-24"), 'format = "marlin-24"'),
        (compressed("nvfp4-pack-quantized"), 'format = "nvfp4-pack-quantized"'),
        (
            CONFIGS["mxfp4"] | {"config_groups": {"g": {"input_activations": {"num_bits": 4}}}},
            'input_activations = {"num_bits": 4}',
        ),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config_alone(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(models.SIZES | {"model_type": "llama"}))
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(PipelineError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("kind", "end", "change", "message"),
    [
        ("gptq", "scales", lambda t: t[:1], r"scales' has shape \[1, 16\]; expected \[2, 16\]"),
        ("gptq", "scales", lambda t: t.repeat(2, 1), r"scales' has shape \[4, 16\]"),
        ("gptq", "qzeros", None, "'qweight' means nothing without 'qzeros'"),
        ("act-order", "g_idx", None, "means nothing without 'g_idx'"),
        ("act-order", "g_idx", torch.zeros_like, "does not give each group 64 columns"),
        ("awq", "qzeros", lambda t: t.T, r"qzeros' has shape \[2, 4\]; expected \[4, 2\]"),
        ("compressed", "weight_scale", lambda t: t.T, r"scale' has shape \[2, 16\]"),
        ("compressed", "weight_shape", lambda t: t // 2, r"is \[8, 64\], but the words hold"),
        ("mxfp4", "weight_scale", lambda t: t.to(models.FP8), "scale' is torch.float8_e4m3fn"),
        ("mxfp4", "weight_scale", lambda t: t[:, :2], r"\[16, 2\]; expected \[16, 4\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, kind, end, change, message):
    tensors = four_bit.stored(kind, 16, 128)[0]
    old = tensors.pop(end)
    tensors |= {end: change(old)} if change else {}
    with pytest.raises(PipelineError, match=message):
        one_weight(tmp_path, tensors, (16, 128), CONFIGS[kind], "weight")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gptq", None, "cannot be read without a quantization_config"),
        ("compressed", compressed(symmetric=False), "without 'weight_zero_point'"),
        ("compressed", compressed(actorder="group"), "without 'weight_g_idx'"),
    ],
)
def test_nothing_is_guessed(tmp_path, kind, settings, message):
    with pytest.raises(PipelineError, match=message):
        one_weight(tmp_path, four_bit.stored(kind, 16, 128)[0], (16, 128), settings, "weight")


def test_parts_whose_act_orders_differ_are_named(tmp_path):
    quantise(models.tiny(tmp_path), "act-order")
    key = f"{LAYER}self_attn.v_proj.g_idx"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key].flip(0)}))
    with pytest.raises(PipelineError, match=r"k_proj\S+ and \S+v_proj\S+ differ in their act-ord"):
        recipes_of(tmp_path)
    assert weights_of(tmp_path, precision="bf16")["qkv.1"].dtype == torch.bfloat16


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("side", ["input_activations", "output_activations"])
def test_quantised_activations_are_refused_under_either_key(tmp_path, key, side):
    settings = compressed()
    settings["config_groups"]["group_0"][side] = {"num_bits": 8}
    edit_config(models.tiny(tmp_path), **{key: settings})
    with pytest.raises(PipelineError, match=f"{key}.config_groups.group_0.{side}"):
        opened(tmp_path)


def test_rounding_again_is_refused_from_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(models.SIZES | {"model_type": "llama"}))
    edit_config(tmp_path, quantization_config=GPTQ)
    with pytest.raises(PipelineError, match="as int4, which fp8 would round again"):
        opened(tmp_path, "fp8")


def test_int4_parts_keep_their_values_beside_an_fp8_one(tmp_path):
    meant, key = quantise(models.tiny(tmp_path), "compressed"), f"{LAYER}self_attn.v_proj.weight"
    v = torch.randn(64, 192).to(models.FP8)

    def change(tensors):
        del tensors[f"{key}_packed"], tensors[f"{key}_shape"]
        tensors.update({key: v, f"{key}_scale": torch.full((64, 1), 0.01)})

    edit_tensors(tmp_path, change)
    found = weights_of(tmp_path, precision="int4")["qkv.1"].dequantize()
    assert torch.equal(found[:-64], torch.cat(parts_of(meant, "qkv.1")[:2]))
    assert distance(found[-64:], v.float() / 100) < 0.12


def test_a_nan_among_mxfp4_scales_is_named(tmp_path):
    quantise(models.tiny(tmp_path), "mxfp4")
    edit_tensors(tmp_path, lambda t: t[f"{LAYER}mlp.down_proj.weight_scale"][0].fill_(255))
    with pytest.raises(PipelineError, match=r"'down\.1' holds NaN"):
        opened(tmp_path).generate([[1, 2]], 2)
