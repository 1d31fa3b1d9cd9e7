"""Stored tensors that a weight's `from` cuts, reshapes, transposes or offsets."""

import pytest
import torch
import yaml
from support import four_bit
from support.models import FP8

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.weight import format_of
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading.weights import choose_recipes, follow
from graphpdl.pipeline.spec.json_schema import json_schema
from graphpdl.runtime.ranks import ALONE, Ranks

FILE = """\
version: 1
dims: {heads: 4, experts: 4}
split: {heads: evenly, experts: evenly}
inputs: {x: {shape: [1, 8], dtype: bf16}}
weights:
  w: WEIGHT
steps: [{op: add, x: x, out: y}]
outputs: [y]
"""
KEY = "proj.weight"
STORAGES = ["bf16", "fp8 blocks", "fp8 rows", "fp8 tensor", "awq", "act-order", "mxfp4"]
FORMATS = {"bf16": "bf16", "awq": "int4", "act-order": "int4", "mxfp4": "mxfp4"}
INTERLEAVED = "{key: experts, columns: [1, 1], transpose: true}"


def loaded(folder, weight, given, config=None, ranks=ALONE, precision="auto", device="cpu"):
    (path := folder / "own.yaml").write_text(FILE.replace("WEIGHT", weight))
    plan = read_plan(path, None, None, {"quantization_config": config}, ranks)[1]
    recipes = choose_recipes(plan, given, precision, 0, torch.device(device))
    made, planned = follow(recipes, None)["w"], recipes["w"].meta
    assert format_of(made) is format_of(planned)
    assert (made.shape, made.nbytes) == (planned.shape, planned.nbytes)
    return made


def values(weight):
    return weight.dequantize().cpu()


def stored(storage, rows, columns):
    """A matrix's tensors, what they mean, and their quantization_config."""
    wide = torch.randn(rows, columns)
    if storage == "bf16":
        return {KEY: wide.bfloat16()}, wide.bfloat16().float(), None
    if not storage.startswith("fp8"):
        tensors, meant = four_bit.stored(storage, rows, columns)
        return {f"proj.{end}": t for end, t in tensors.items()}, meant, four_bit.CONFIGS[storage]
    height, width = {"fp8 blocks": (128, 128), "fp8 rows": (1, 999)}.get(storage, (999, 999))
    scales = 1 + torch.rand(-(-rows // height), -(-columns // width))
    spread = scales[torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
    return {KEY: wide.to(FP8), f"{KEY}_scale": scales}, wide.to(FP8).float() * spread, None


@pytest.mark.parametrize("storage", STORAGES)
def test_parts_of_each_heads_rows_keep_their_bits(tmp_path, device, storage):
    given, meant, config = stored(storage, 4 * 80, 256)
    first, second = (f"{{key: {KEY}, rows: [48, 32], take: {at}}}" for at in (0, 1))
    weight = f"{{shape: [320, 256], dtype: auto, from: [{second}, {first}]}}"
    found, heads = loaded(tmp_path, weight, given, config, device=device), meant.view(4, 80, 256)
    assert format_of(found).name == FORMATS.get(storage, "fp8")
    assert values(found).equal(
        torch.cat([heads[:, 48:].flatten(0, 1), heads[:, :48].flatten(0, 1)])
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_a_rank_gets_its_heads_as_transposed_matrices(tmp_path, device, storage):
    given, meant, config = stored(storage, 4 * 80, 256)
    item = f"{{key: {KEY}, rows: [48, 32], take: 1, reshape: [heads, 32, 256], transpose: true}}"
    weight = f"{{shape: [heads, 256, 32], dtype: bf16, from: {item}, shard: {{heads: heads}}}}"
    found = loaded(tmp_path, weight, given, config, Ranks(1, 2), device=device)
    assert found.data.is_contiguous()
    assert found.data.cpu().equal(meant.view(4, 80, 256)[2:, 48:].mT.bfloat16())


def experts(storage):
    """Gate and up rows take turns. Only 4-bit tensors are not transposed."""
    if storage == "mxfp4":
        tensors, meant, _ = stored(storage, 4 * 192, 256)
        blocks = tensors["proj.weight_packed"].view(4, 192, 8, 16)
        given = {
            "experts_blocks": blocks,
            "experts_scales": tensors[f"{KEY}_scale"].view(4, 192, 8),
        }
        return given, meant.view(4, 192, 256)
    tensors, meant, _ = zip(*(stored(storage, 256, 192) for _ in range(4)), strict=True)
    given = {
        key.replace(KEY, "experts"): torch.stack([t[key] for t in tensors]) for key in tensors[0]
    }
    return given, torch.stack(meant).mT


@pytest.mark.parametrize("ranks", [ALONE, Ranks(1, 2)], ids=["whole", "a share"])
@pytest.mark.parametrize("storage", ["bf16", "fp8 blocks", "fp8 tensor", "mxfp4"])
def test_interleaved_and_transposed_experts_keep_their_bits(tmp_path, device, storage, ranks):
    given, meant = experts(storage)
    weight = (
        f"{{shape: [4, 192, 256], dtype: auto, from: {INTERLEAVED}, shard: {{experts: experts}}}}"
    )
    found = loaded(tmp_path, weight, given, ranks=ranks, device=device)
    assert format_of(found).name == FORMATS.get(storage, "fp8")
    assert values(found).equal(torch.cat([meant[:, ::2], meant[:, 1::2]], 1)[2 * ranks.rank :])


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int4", "lossless"])
def test_rearranged_experts_take_any_precision(tmp_path, precision):
    given, meant = experts("bf16")
    weight = f"{{shape: [4, 192, 256], dtype: {precision}, from: {INTERLEAVED}}}"
    expected = gp.Weight.quantize(
        torch.cat([meant[:, ::2], meant[:, 1::2]], 1).bfloat16(), precision
    )
    assert values(loaded(tmp_path, weight, given)).equal(values(expected))


@pytest.mark.parametrize("ranks", [ALONE, Ranks(1, 2)], ids=["whole", "a share"])
@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_compressed_tensors_may_stack_their_experts(tmp_path, dtype, ranks):
    tensors, meant, (config, *_) = zip(
        *(stored("compressed", 24, 128) for _ in range(4)), strict=True
    )
    given = {key: torch.stack([each[key] for each in tensors]) for key in tensors[0]}
    weight = f"{{shape: [4, 24, 128], dtype: {dtype}, from: {KEY}, shard: {{experts: experts}}}}"
    found = loaded(tmp_path, weight, given, config, ranks)
    assert (found.scales is None) == (dtype == "fp32")
    assert values(found).equal(torch.stack(meant)[2 * ranks.rank :])
    with pytest.raises(PipelineError, match="an entry for each of 4 experts"):
        loaded(tmp_path, weight, given | {f"{KEY}_scale": given[f"{KEY}_scale"][:3]}, config)


def test_a_rank_gets_its_experts_biases(tmp_path):
    bias = torch.randn(4, 6)
    weight = (
        "{shape: [4, 6], dtype: fp32, from: {key: b, columns: [1, 1]}, shard: {experts: experts}}"
    )
    found = loaded(tmp_path, weight, {"b": bias}, ranks=Ranks(1, 2))
    assert found.data.equal(bias[2:, [0, 2, 4, 1, 3, 5]])


def test_stretches_may_differ_in_length_or_stay_whole(tmp_path):
    taps = torch.randn(23, 1, 4)
    shard = "{rows: [heads * 3, whole(7), heads * 1]}"
    weight = f"{{shape: [23, 4], dtype: fp32, from: {{key: c, reshape: [23, 4]}}, shard: {shard}}}"
    found = loaded(tmp_path, weight, {"c": taps}, ranks=Ranks(1, 2))
    assert found.data.equal(taps[[*range(6, 19), 21, 22], 0])


def test_an_offset_is_added_to_stored_gains_alone(tmp_path):
    gain, weight = torch.randn(64) / 100, "{shape: [64], dtype: bf16, from: g, offset: 1}"
    found = loaded(tmp_path, weight, {"g": gain})
    assert found.data.equal((1 + gain).bfloat16())
    assert loaded(tmp_path, weight, {"w": found.data}).data.equal(found.data)
    assert abs(loaded(tmp_path, weight, {}).data.mean() - 1) < 0.1


def test_a_block_passes_an_item_on_and_the_schema_admits_it(tmp_path):
    text = """\
version: 1
extends: phi3
steps:
  - use: embed
  - repeat: layers
    steps: [{use: mlp, gate_up_from: {key: layers.$i.both, rows: [1, 1]}}]
  - use: lm_head
"""
    (path := tmp_path / "own.yaml").write_text(text)
    weight = read_plan(path, {"layers": 2}, None, None)[1].weights["gate_up.1"]
    assert (weight.keys, weight.arrangements[0].lengths) == (("layers.1.both",), (1, 1))
    validator = pytest.importorskip("jsonschema").Draft7Validator(json_schema())
    assert validator.is_valid(yaml.safe_load(text))
    assert not validator.is_valid(yaml.safe_load(text.replace("rows", "row")))


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("from: {key: m, rows: [3, 2]}", r"'m' cannot take turns of \[3, 2\] along an axis of 8"),
        ("from: {key: m, rows: [1, 1], take: 0}", r"has shape \[8, 4\] but 'm' has shape \[4, 4\]"),
        ("from: {key: m, rows: [1, 1], take: 2}", "take is '2'; expected 0 to 1"),
        ("from: {key: m, rows: [1, 0]}", "rows is 0; expected 1 or more"),
        ("from: {key: m, rows: 2}", "rows is '2'; expected a list of sizes"),
        ("from: {key: m, take: 0}", "needs either `rows` or `columns`"),
        ("from: {key: m, rows: [1], columns: [1]}", "needs either `rows` or `columns`"),
        ("from: {key: m, reshape: [8, 5]}", r"cannot be reshaped to \[8, 5\]"),
        ("from: {key: m, transposed: true}", "did you mean 'transpose'"),
        ("from: {key: m, transpose: 2}", "expected true or false"),
        ("from: {key: v, transpose: true}", "nothing to transpose"),
        ("from: {key: v, rows: [1, 1]}", "without rows; write `columns`"),
        ("from: m, offset: 1", "offset is only for a vector"),
        ("from: m, shard: {rows: [heads * 3]}", "it has 8 rows, and these add up to 12"),
        ("from: m, shard: {rows: [heads, whole(4)]}", "give each dim its length"),
    ],
)
def test_a_mistake_is_named(tmp_path, rest, message):
    given = {"m": torch.zeros(8, 4), "v": torch.zeros(32)}
    with pytest.raises(PipelineError, match=rf"own\.yaml:6: .*{message}"):
        loaded(tmp_path, f"{{shape: [8, 4], dtype: bf16, {rest}}}", given)
