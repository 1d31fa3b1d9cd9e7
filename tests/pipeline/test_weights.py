import json

import pytest
import torch
from safetensors.torch import save_file
from support.ops import bf16
from support.pipelines import MLP, load_text

import graphpdl as gp
from graphpdl.errors import PipelineError

TIED = """
    version: 1
    inputs: {x: {shape: [1, 16], dtype: bf16}}
    weights:
      head: {shape: [8, 16], dtype: bf16, from: lm_head, else: embed}
      embed: {shape: [8, 16], dtype: bf16, from: table}
      experts: {shape: [3, 4, 16], dtype: fp32, from: [e$e.gate, e$e.up]}
    steps: [{op: linear, x: x, weight: head, out: y}]
    outputs: [y]
"""


@pytest.fixture
def tensors():
    shapes = {"norm": [128], "gate": [256, 128], "up": [256, 128], "down": [128, 256]}
    return {f"layers.{i}.{key}": torch.randn(shapes[key]).half() for i in (0, 1) for key in shapes}


def same(a, b):
    return torch.equal(a.dequantize().cpu(), b.dequantize().cpu())


@pytest.mark.parametrize("form", ["file", "folder", "shards", "state dict"])
def test_from_reads_each_round_and_joins_rows(tmp_path, device, tensors, form):
    files = {
        key: f"{key[7]}.safetensors" if form == "shards" else "a.safetensors" for key in tensors
    }
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, tmp_path / file)
    if form == "shards":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    source = {"file": tmp_path / "a.safetensors", "state dict": tensors}.get(form, tmp_path)
    weights = load_text(tmp_path, MLP, device, weights=source).weights
    joined = torch.cat([tensors["layers.1.gate"], tensors["layers.1.up"]]).to(device)
    assert same(weights["gate_up.1"], gp.Weight.quantize(joined))
    assert torch.equal(weights["gain.0"].data.cpu(), tensors["layers.0.norm"].bfloat16())


def test_a_dict_gives_weights_by_name_and_the_seed_gives_the_rest(tmp_path):
    kept, gain = gp.Weight(bf16(128, 256)), bf16(128)
    weights = load_text(tmp_path, MLP, weights={"down.0": kept, "gain.1": gain}).weights
    assert weights["down.0"] is kept
    assert torch.equal(weights["gain.1"].data, gain)
    assert weights["gain.1"].data.data_ptr() != gain.data_ptr()
    assert same(weights["down.1"], load_text(tmp_path, MLP).weights["down.1"])


def test_else_shares_a_weight_only_where_its_key_is_absent_and_e_stacks_experts(tmp_path):
    given = {f"e{e}.{half}": torch.randn(2, 16) for e in range(3) for half in ("gate", "up")}
    stacked = torch.cat(list(given.values())).view(3, 4, 16)
    given["table"] = bf16(8, 16)
    weights = load_text(tmp_path, TIED, weights=given).weights
    assert weights["head"] is weights["embed"]
    assert torch.equal(weights["experts"].data, stacked)
    given["lm_head"] = bf16(8, 16)
    head = load_text(tmp_path, TIED, weights=given).weights["head"]
    assert torch.equal(head.data, given["lm_head"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layers.1.up", None, r":10: weight 'gate_up.1': .* has no tensor 'layers.1.up'"),
        ("layers.1.norm", None, r":9: weight 'gain.1': .* has no tensor 'layers.1.norm'"),
        ("layers.1.down", bf16(256, 128), r":11: .*'layers.1.down' has shape \[256, 128\]"),
        ("layers.1.down", bf16(128, 256).to(torch.float8_e4m3fn), "without its scales"),
        ("layers.1.down", bf16(128, 256).int(), "int32, which does not convert to fp8"),
    ],
)
def test_a_wrong_checkpoint_is_refused_before_any_weight_is_made(
    tmp_path, tensors, key, value, message
):
    del tensors[key]
    save_file(tensors if value is None else {**tensors, key: value}, tmp_path / "a.safetensors")
    made = []
    with pytest.raises(PipelineError, match=message):
        load_text(tmp_path, MLP, weights=tmp_path, progress=lambda *counts: made.append(counts))
    assert not made


def test_a_truncated_file_is_named(tmp_path, tensors):
    path = tmp_path / "a.safetensors"
    save_file(tensors, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(PipelineError, match=r"a\.safetensors: cannot be read as safetensors"):
        load_text(tmp_path, MLP, weights=path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gain0": bf16(128)}, "no weight 'gain0'; did you mean 'gain.0'"),
        ({"gain.0": bf16(64)}, r":9: weight 'gain.0' has shape \[128\] but .* \[64\]"),
        ({"gain.0": [1.0]}, "is a list"),
        ({"down.0": bf16(128, 256) * torch.nan}, ":11: weight 'down.0': .* NaN"),
    ],
)
def test_a_wrong_dict_entry_is_named(tmp_path, given, message):
    with pytest.raises(PipelineError, match=message):
        load_text(tmp_path, MLP, weights=given)


def test_a_seed_gives_the_same_weights_on_every_device(tmp_path, device):
    here, there = (load_text(tmp_path, MLP, where, seed=7).weights for where in ("cpu", device))
    assert all(same(here[name], there[name]) for name in here)
    assert not same(here["down.0"], here["down.1"])
    assert not same(here["down.0"], load_text(tmp_path, MLP, seed=8).weights["down.0"])


def test_seeded_activations_stay_ordinary_through_126_layers():
    dims = {"layers": 126, "hidden": 256, "q": 256, "kv": 64, "width": 512}
    x = bf16(4, 256)
    y = gp.load("gemm_chain", dims, device="cpu")(x=x)["x"].float()
    assert 0.5 < y.square().mean().sqrt() < 3
    assert y.abs().max() < 10
    assert (y - x).square().mean().sqrt() > 0.3


@pytest.mark.gpu
def test_seeding_leaves_one_copy_of_each_weight_on_the_gpu():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    pipe = gp.load("gemm_chain", {"layers": 2})
    sizes = [weight.nbytes for weight in pipe.weights.values()]
    assert torch.cuda.memory_allocated() - before < 1.05 * sum(sizes)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * sum(sizes) + max(sizes)
