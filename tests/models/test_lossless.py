"""`precision="lossless"` loads the bits that "bf16" loads."""

import pytest
import torch
from support import four_bit, models, smollm
from support.models import edit_tensors, opened
from support.ops import bf16
from support.outliers import same_bits, spiked, wild
from support.pipelines import RELEASED_LLAMA, SMALL_LLAMA, edited, load_text
from transformers import AutoConfig

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.formats.weight import format_of, packed_of
from graphpdl.pipeline import memory
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.loading.weights import choose_recipes, follow
from graphpdl.runtime.ranks import Ranks

CPU = torch.device("cpu")
PRECISIONS = ("lossless", "bf16")
SMALL_EXPERTS = SMALL_LLAMA | {"layers": 1, "experts": 4, "head_size": 32}


def recipes_of(name, folder, precision, ranks, dims=None):
    return choose_recipes(read_plan(name, dims, folder, None, ranks)[1], folder, precision, 0, CPU)


def left_wide(weights, expected):
    """The matrices that are not lossless, once all weights are found to have the expected bits."""
    for name, weight in expected.items():
        assert same_bits(weights[name].dequantize(), weight.dequantize()), name
    matrices = {name: weight for name, weight in weights.items() if len(weight.shape) > 1}
    return {name for name, weight in matrices.items() if format_of(weight).name != "lossless"}


def exception_rate(weights):
    own = [packed_of(each) for each in weights if format_of(each).name == "lossless"]
    return sum(each.starts[..., -1].sum() for each in own) / sum(each.shape.numel() for each in own)


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.float16), ("qwen2", torch.bfloat16)])
def test_a_model_keeps_its_bits_and_its_logits(device, tmp_path, kind, dtype):
    """One of its matrices does not compress, which planning cannot know."""
    key = "model.layers.1.self_attn.o_proj.weight"
    edit_tensors(models.tiny(tmp_path, kind, dtype), lambda t: t.update({key: wild(192, 192)}))
    ours, wide = (opened(tmp_path, each, device) for each in PRECISIONS)
    weights = ours.pipeline.weights
    assert left_wide(weights, wide.pipeline.weights) == {"o.1"}
    assert (weights["head"] is weights["embed"]) == (kind == "qwen2")
    ids = models.tokens(3)
    for chunk in (1, 3):
        error = models.distance(ours.logits(ids, chunk), wide.logits(ids, chunk).float().cpu())
        assert error <= (0 if str(device) == "cpu" else 0.02)


@pytest.mark.parametrize("ranks", [Ranks(0, 1), Ranks(1, 2)])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_experts_and_shares_keep_their_bits_and_the_router_stays_wide(tmp_path, ranks, is_seeded):
    if not is_seeded:
        sizes = models.SIZES | {"num_local_experts": 4, "num_hidden_layers": 1}
        models.seeded(AutoConfig.for_model("mixtral", **sizes)).save_pretrained(tmp_path)
    folder, dims = (None, SMALL_EXPERTS) if is_seeded else (tmp_path, None)
    ours, wide = (recipes_of("mixtral", folder, each, ranks, dims) for each in PRECISIONS)
    assert left_wide(follow(ours, None), follow(wide, None)) == {"router.0"}
    assert is_seeded or not any(recipe.staging_bytes for recipe in ours.values())


def test_a_share_whose_columns_do_not_qualify_stays_wide():
    dims = SMALL_LLAMA | {"layers": 1, "width": 96}
    ours, wide = (recipes_of("llama", None, each, Ranks(1, 2), dims) for each in PRECISIONS)
    assert left_wide(follow(ours, None), follow(wide, None)) == {"down.0"}
    assert format_of(ours["down.0"].meta).name == "bf16"


def test_a_released_pipelines_head_is_packed_too():
    dims = SMALL_LLAMA | {"layers": 1}
    ours, wide = (gp.load(RELEASED_LLAMA, dims, device=CPU, precision=p) for p in PRECISIONS)
    assert not left_wide(ours.weights, wide.weights)


def test_a_matrix_that_a_users_op_reads_stays_wide(tmp_path, monkeypatch):
    def product(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor):
        return x @ weight.T + residual

    monkeypatch.setattr("graphpdl.pipeline.registry._registered", {})
    gp.register_op("product", product)
    text = edited("op: linear, x: h", "op: product, x: h").replace("fp8", "bf16")
    ours, wide = (load_text(tmp_path, text, precision=each) for each in PRECISIONS)
    assert left_wide(ours.weights, wide.weights) == {"down.0", "down.1"}


def test_a_given_weight_is_split_exactly():
    down = spiked(192, 320, count=40)
    given = {"down.0": gp.Weight.quantize(down, "lossless")}
    recipes = recipes_of("llama", given, "fp8", Ranks(1, 2), SMALL_LLAMA)
    assert same_bits(recipes["down.0"].make().dequantize(), down[:, 160:])


@pytest.mark.parametrize(
    ("quantise", "kind"), [(models.quantise, "block"), (four_bit.quantise, "awq")]
)
def test_what_a_checkpoint_has_narrower_stays_as_it_is(tmp_path, quantise, kind):
    quantise(models.tiny(tmp_path), kind, skip="layers.0")
    ours, kept = (opened(tmp_path, each).pipeline.weights for each in ("lossless", "auto"))
    assert left_wide(ours, kept) == {"qkv.1", "o.1", "gate_up.1", "down.1"}
    assert format_of(ours["qkv.1"]) is format_of(kept["qkv.1"])


def test_a_pipeline_may_name_the_format(tmp_path):
    pipe = load_text(
        tmp_path, edited("fp8", "lossless"), weights={"gate_up.0": (m := bf16(512, 128))}
    )
    assert format_of(pipe.weights["gate_up.0"]).name == "lossless"
    assert same_bits(pipe.weights["gate_up.0"].dequantize(), m)


def test_a_nan_is_named(tmp_path):
    key = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(models.tiny(tmp_path), lambda tensors: tensors[key][3, 4].fill_(torch.nan))
    with pytest.raises(PipelineError, match=r"'down\.1' holds NaN"):
        opened(tmp_path, "lossless").generate([[1]], 1)


def test_only_dense_matrices_need_room_to_be_unpacked(tmp_path, monkeypatch):
    sizes = models.SIZES | {"num_local_experts": 2, "num_hidden_layers": 1}
    models.seeded(AutoConfig.for_model("mixtral", **sizes)).save_pretrained(tmp_path)
    recipes = recipes_of("mixtral", tmp_path, "lossless", Ranks(0, 1))
    monkeypatch.setattr(memory, "runs_kernels", lambda _: True)
    needs = memory.weight_needs(recipes.values(), torch.device("cuda"))
    assert needs["working space"] == 2 * 512 * 192, "the head, though an expert is larger"


def test_smollm2_keeps_its_bits_and_seeded_weights_have_as_many_exceptions():
    folder, dims = smollm.first_layers(), {"layers": 3}
    ours, wide = (recipes_of("llama", folder, each, Ranks(0, 1)) for each in PRECISIONS)
    names = [f"{name}.{i}" for name in ("qkv", "o", "gate_up", "down") for i in range(3)]
    ours, wide = ({name: each[name].make() for name in names} for each in (ours, wide))
    assert not left_wide(ours, wide)
    seeded = gp.load("llama", SMALL_LLAMA | dims, device=CPU, precision="lossless").weights
    assert 0 < exception_rate(ours.values()) < min(exception_rate([seeded[n]]) for n in names)
