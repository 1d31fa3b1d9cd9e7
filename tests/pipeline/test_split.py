"""A rank's share of the dims and the weights, and mistakes in a split file. No group is made."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.pipelines import edited, edited_copy, load_text
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.fp8 import Fp8
from graphpdl.formats.weight import Weight
from graphpdl.ops.epilogue import ACTIVATIONS
from graphpdl.pipeline import registry
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading.parts import cut, kept
from graphpdl.pipeline.loading.weights import choose_recipes, follow
from graphpdl.pipeline.parallel.split import OR_REPEAT, share_of
from graphpdl.runtime.ranks import Ranks

CPU = torch.device("cpu")
FP8 = torch.float8_e4m3fn
seeded = settings(derandomize=True, deadline=None, max_examples=150)

SPLIT = """\
version: 1
dims: {tokens: [1, 4], hidden: 128, width: 512}
split: {width: evenly}
inputs:
  x: {shape: [tokens, hidden], dtype: bf16}
weights:
  gate_up: {shape: [2 * width, hidden], dtype: fp8, from: [gate, up], shard: {rows: [width, width]}}
  down: {shape: [hidden, width], dtype: fp8, shard: {columns: width}}
steps:
  - {op: linear, x: x, weight: gate_up, activation: swiglu, out: h}
  - {op: linear, x: h, weight: down, residual: once(x), out: x}
  - {op: all_reduce, x: x, out: x}
outputs: [x]
"""


def weights_of(pipeline, rank, count, source=None, dims=None, config=None, precision="auto"):
    plan = read_plan(pipeline, dims, source, config, Ranks(rank, count))[1]
    recipes = choose_recipes(plan, source, precision, 0, CPU)
    made = follow(recipes, None)
    for name, recipe in recipes.items():
        assert (recipe.meta.shape, recipe.meta.nbytes) == (made[name].shape, made[name].nbytes)
    return made


def checkpoint(folder, kind, **changes):
    sizes = models.SIZES | {"num_attention_heads": 8, "head_dim": 64, "intermediate_size": 512}
    model = models.seeded(AutoConfig.for_model(kind, **sizes | changes))
    model.save_pretrained(folder)
    return model


def quarter(tensor, rank, axis=0):
    return tensor.chunk(4, axis)[rank]


@seeded
@given(st.integers(1, 16), st.integers(1, 8), st.integers(1, 64))
def test_a_ranks_kv_heads_are_those_that_its_heads_use(kv_heads, group, count):
    for rank in range(count):
        heads = share_of(kv_heads * group, "evenly", rank, count)
        kv = share_of(kv_heads, OR_REPEAT, rank, count)
        if heads is not None and kv is not None:
            own_group = len(heads) // len(kv)
            assert [kv[i // own_group] for i in range(len(heads))] == [h // group for h in heads]


@seeded
@given(
    st.data(), st.lists(st.integers(1, 300), min_size=1, max_size=3), st.sampled_from([1, 32, 128])
)
def test_any_rows_of_joined_fp8_tensors_keep_their_values(data, lengths, height):
    parts = [
        Fp8(torch.randn(rows, 144).to(FP8), torch.rand(-(-rows // height), 2)) for rows in lengths
    ]
    whole = torch.cat([Weight(part.values, part.scales).dequantize() for part in parts])
    start = data.draw(st.integers(0, len(whole) - 1))
    span = range(start, data.draw(st.integers(start + 1, len(whole))))
    share = kept(Fp8, cut(parts, -2, [span]), (len(span), 144), CPU)
    assert torch.equal(share.dequantize(), whole[span.start : span.stop])


@pytest.mark.slow
@pytest.mark.parametrize("convention", models.CONVENTIONS)
def test_a_rank_holds_its_slice_of_an_fp8_checkpoint_unchanged(tmp_path, convention):
    checkpoint(tmp_path, "llama")
    meant = models.quantise(tmp_path, convention)
    q, k, v, o = (meant[f"model.layers.1.self_attn.{each}_proj.weight"] for each in "qkvo")
    gate, up, down = (meant[f"model.layers.1.mlp.{x}_proj.weight"] for x in ("gate", "up", "down"))
    for rank in range(4):
        held = weights_of("llama", rank, 4, tmp_path)
        expected = {
            "qkv.1": torch.cat([quarter(q, rank), k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]]),
            "o.1": quarter(o, rank, 1),
            "gate_up.1": torch.cat([quarter(gate, rank), quarter(up, rank)]),
            "down.1": quarter(down, rank, 1),
        }
        for name, values in expected.items():
            assert held[name].dtype == FP8
            assert torch.equal(held[name].dequantize(), values), name


def test_columns_that_cut_a_checkpoints_fp8_blocks_are_refused(tmp_path):
    checkpoint(tmp_path, "llama", intermediate_size=384)
    models.quantise(tmp_path, "block")
    for rank in range(2):
        with pytest.raises(PipelineError, match=r"'down\.0': a rank's 192 columns cut across"):
            weights_of("llama", rank, 2, tmp_path)


def test_a_rank_needs_nothing_outside_its_slice(tmp_path):
    """Other ranks' experts are absent, and their rows and columns NaN, which quantising refuses."""
    model = checkpoint(tmp_path, "mixtral", num_local_experts=4)
    clean = weights_of("mixtral", 1, 2, tmp_path, precision="fp8")

    def spoil(tensors):
        for key, tensor in list(tensors.items()):
            if ".experts.0." in key or ".experts.1." in key:
                del tensors[key]
            elif "_proj" in key or "lm_head" in key:
                tensor.chunk(2, 1 if "o_proj" in key else 0)[0].fill_(torch.nan)

    models.edit_tensors(tmp_path, spoil)
    spoilt = weights_of("mixtral", 1, 2, tmp_path, precision="fp8")
    config = json.loads((tmp_path / "config.json").read_text())
    fused = weights_of("mixtral", 1, 2, model.state_dict(), config=config, precision="fp8")
    assert clean["down.0"].shape == (2, 192, 512)
    for name, weight in clean.items():
        assert torch.equal(spoilt[name].dequantize(), weight.dequantize()), name
        assert torch.equal(fused[name].dequantize(), weight.dequantize()), name


@pytest.mark.parametrize(("width", "most"), [(512, 0), (384, 0.04)])
def test_seeded_shares_are_slices_of_one_ranks_weights(tmp_path, width, most):
    """Columns that cut across blocks are quantised again."""
    whole = load_text(tmp_path, SPLIT, dims={"width": width}).weights["down"].dequantize()
    shares = [weights_of(tmp_path / "mlp.yaml", r, 2, dims={"width": width}) for r in range(2)]
    joined = torch.cat([share["down"].dequantize() for share in shares], dim=1)
    assert (joined - whole).norm() <= most * whole.norm()


def test_a_weight_given_by_name_may_be_whole_or_the_ranks_share(tmp_path):
    whole, path = load_text(tmp_path, SPLIT).weights["down"], tmp_path / "mlp.yaml"
    share = weights_of(path, 1, 2, {"down": whole})["down"]
    assert torch.equal(share.dequantize(), whole.dequantize()[:, 256:])
    assert weights_of(path, 1, 2, {"down": share})["down"] is share
    with pytest.raises(
        PipelineError, match=r"\[128, 512\] but the one given has shape \[128, 256\]"
    ):
        weights_of(path, 1, 4, {"down": share})


def test_each_expert_may_be_cut_by_rows_and_columns_instead(tmp_path):
    text = """\
version: 1
dims: {width: 256}
split: {width: evenly}
inputs: {x: {shape: [1, 128], dtype: bf16}}
weights:
  router: {shape: [3, 128], dtype: bf16}
  gate_up: {shape: [3, 2 * width, 128], dtype: fp8, shard: {rows: [width, width]}}
  down: {shape: [3, 128, width], dtype: fp8, shard: {columns: width}}
steps:
  - {op: moe, x: x, router: router, gate_up: gate_up, down: down, top_k: 2, out: y}
  - {op: all_reduce, x: y, out: y}
outputs: [y]
"""
    whole = {name: w.dequantize() for name, w in load_text(tmp_path, text).weights.items()}
    held = weights_of(tmp_path / "mlp.yaml", 1, 2)
    quarters = whole["gate_up"].chunk(4, dim=1)
    assert torch.equal(held["gate_up"].dequantize(), torch.cat(quarters[1::2], dim=1))
    assert torch.equal(held["down"].dequantize(), whole["down"][..., 128:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "width: evenly",
            "widht: evenly",
            ":3: split: there is no dim 'widht'; did you mean 'width'",
        ),
        ("width: evenly", "width: even", ":3: split: width is 'even'; did you mean 'evenly'"),
        ("width: evenly", "tokens: evenly", ":3: split: 'tokens' has buckets"),
        ("{columns: width}", "columns", ":8: .* expected one of rows, columns or experts"),
        ("{columns: width}", "{cols: width}", ":8: .* has no key 'cols'; did you mean 'columns'"),
        ("{columns: width}", "{columns: hidden}", ":8: .* 'hidden' is no dim of `split`"),
        ("{columns: width}", "{experts: width}", r":11: linear: weight is sharded by experts"),
        ("{columns: width}", "{columns: [width, width]}", ":8: .* only rows take several"),
        ("[width, width]", "width", ":7: .* its rows join 2 tensors"),
        ("[tokens, hidden]", "[tokens, share(hidden)]", r":5: .* takes a dim of `split`"),
        ("[hidden, width]", "[hidden, share(width)]", ":8: .* or in a weight's shape"),
        ("evenly", "or_whole", ":8: .* several ranks could add the same columns to a sum"),
        (
            "from: [gate, up], shard: {rows: [width, width]}",
            "shard: {rows: width}",
            ":10: .* gate and up",
        ),
        ("once(x)", "x", r":11: linear: every rank would add .* write residual: once\(x\)"),
        ("once(x)", "once(y)", ":11: linear: residual is 'y', which is no input"),
        ("x: h,", "x: once(h),", ":11: linear: only rank 0 would have x"),
        ("residual: once(x)", "activation: swiglu", ":11: .* activation needs all the columns"),
        (", shard: {columns: width}", "", ":11: linear: only rank 0 would have residual"),
        ("  - {op: all_reduce, x: x, out: x}\n", "", ":11: linear: the output 'x' is only one"),
        ("all_reduce, x: x", "slice, x: x", ":11: linear: the output 'x' is only one"),
        ("all_reduce, x: x", "sample, logits: x", r":12: sample: logits \('x'\) is only one"),
        ("all_reduce, x: x", "all_reduce, x: h", ":12: all_reduce: 'h' is no part of a sum"),
        (
            "all_reduce, x: x",
            "linear, x: h, weight: down, residual: once(x)",
            ":12: .* its own part",
        ),
    ],
)
def test_a_mistake_in_the_marks_is_found_with_one_rank(tmp_path, old, new, message):
    with pytest.raises(PipelineError, match=f"mlp.yaml{message}"):
        load_text(tmp_path, edited(old, new, SPLIT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" first_expert: first(experts),", "", r"it needs first_expert: first\(experts\)"),
        ("first(experts)", "0", r"it needs first_expert: first\(experts\)"),
        (
            "from: $router_from",
            "from: $router_from\n    shard: {rows: experts}",
            "router must be whole",
        ),
        ("norm: mlp_gain", "norm: once(mlp_gain)", "only rank 0 would have norm"),
        (
            "shared_gate_up: null\n  shared_down: null",
            "shared_gate_up: router\n  shared_down: once(router)",
            "shared_gate_up gives",
        ),
        ("{columns: heads}", "{columns: kv_heads}", "under or_repeat, several ranks could add"),
    ],
)
def test_a_mistake_in_an_expert_model_is_found(tmp_path, old, new, message):
    edited_copy(tmp_path, "mixtral", old, new)
    with pytest.raises(PipelineError, match=message):
        read_plan(tmp_path / "own.yaml", {"layers": 1}, None, None, Ranks(1, 2))


def test_a_fused_qkv_must_be_shared_out_in_three_stretches(tmp_path):
    path = edited_copy(tmp_path, "llama", "[heads, kv_heads, kv_heads]", "heads")
    path.write_text(edited("rope_factor:", "qkv_from: qkv, rope_factor:", path.read_text()))
    with pytest.raises(PipelineError, match="attention: a rank needs its share of each of q, k"):
        gp.load(tmp_path / "own.yaml")


EXPERTS = """\
version: 1
dims: {hidden: 128, width: 64, e: 4}
split: {e: evenly, width: evenly}
inputs: {x: {shape: [2, hidden], dtype: bf16}}
weights:
  router: {shape: [e, hidden], dtype: bf16}
  up: {shape: [e, HALVES * width, hidden], dtype: bf16, shard: {experts: e}}
  down: {shape: [e, hidden, width], dtype: bf16, shard: {experts: e}}
  shared_up: {shape: [HALVES * width, hidden], dtype: bf16, shard: {rows: ROWS}}
  shared_down: {shape: [hidden, width], dtype: bf16, shard: {columns: width}}
steps:
  - {op: moe, x: x, router: router, top_k: 2, gate_up: up, down: down, activation: swiglu,
     shared_gate_up: shared_up, shared_down: shared_down, first_expert: first(e), out: x}
  - {op: all_reduce, x: x, out: x}
outputs: [x]
"""
DENSE = edited(
    "2 * width, hidden], dtype: fp8, from: [gate, up], shard: {rows: [width, width]}",
    "HALVES * width, hidden], dtype: fp8, shard: {rows: ROWS}",
    SPLIT,
)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("text", [DENSE, EXPERTS], ids=["linear", "moe"])
def test_only_a_gated_activation_needs_its_rows_in_two_stretches(tmp_path, text, activation):
    gated = activation in ("swiglu", "geglu")
    text = edited("swiglu", activation, text).replace("HALVES", "2" if gated else "1")
    assert load_text(tmp_path, text.replace("ROWS", "[width, width]" if gated else "width")).outputs
    if gated:
        with pytest.raises(PipelineError, match="its share of each of gate and up"):
            load_text(tmp_path, text.replace("ROWS", "width"))


def test_experts_are_gated_unless_the_step_says_otherwise(tmp_path):
    text = edited(" activation: swiglu,", "", EXPERTS).replace("HALVES", "2")
    with pytest.raises(PipelineError, match="its share of each of gate and up"):
        load_text(tmp_path, text.replace("ROWS", "width"))


def test_a_bias_must_be_cut_where_its_weight_is(tmp_path):
    text = edited("weight: gate_up,", "weight: gate_up, bias: b,", SPLIT)
    bias = "weights:\n  b: {shape: [2 * width], dtype: bf16, shard: {rows: %s}}"
    load_text(tmp_path, edited("weights:", bias % "[width, width]", text))
    with pytest.raises(PipelineError, match=r"shard bias as its weight is, by \['width', 'width'"):
        load_text(tmp_path, edited("weights:", bias % "width", text))


def test_a_users_op_on_a_sharded_weight_may_give_a_part_of_the_sum(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("own", lambda x, weight: gp.ops.linear(x, weight))
    last = "  - {op: linear, x: h, weight: down, residual: once(x)"
    both = "  - {op: own, x: h, weight: down, out: p}\n" + last.replace("once(x)", "p")
    assert load_text(tmp_path, edited(last, both, SPLIT)).outputs == ("x",)


@pytest.mark.parametrize(
    ("old", "new", "in_place"),
    [
        ("x: x, out: x", "x: x, out: x", True),
        ("x: x, out: x}\noutputs: [x]", "x: x, out: y}\noutputs: [y]", False),
        ("  - {op: all_reduce", "  - {op: slice, x: x, out: x}\n  - {op: all_reduce", False),
    ],
    ids=["rebinds the product", "binds another name", "follows a view"],
)
def test_a_sum_is_in_place_only_where_nothing_else_can_see_its_input(tmp_path, old, new, in_place):
    (tmp_path / "own.yaml").write_text(edited(old, new, SPLIT))
    last = read_plan(tmp_path / "own.yaml", None, None, None, Ranks(0, 2))[1].calls[-1]
    x = torch.empty(1, 128, dtype=torch.bfloat16, device="meta")
    assert (last.step.op.function(x=x) is x) == in_place


def test_a_share_of_columns_that_no_kernel_takes_is_refused_with_the_plan():
    with pytest.raises(PipelineError, match=r"8 ranks would each get 1368 .* that divides 684"):
        read_plan("glm4_moe", {"layers": 1}, None, None, Ranks(0, 8))
