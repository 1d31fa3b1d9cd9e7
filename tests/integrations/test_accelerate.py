import copy
import io
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.ops import bf16
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import graphpdl as gp
from graphpdl.errors import ArgumentError

FP8 = torch.float8_e4m3fn
# Relative error of a product: e4m3 rounds each operand by 2.7% rms, and bf16 by 0.2%.
ERROR = {"fp8": 0.06, "bf16": 0.005}


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def linear(columns=128, device="cpu"):
    return nn.Linear(columns, 256, dtype=torch.bfloat16, device=device)


def llama(device="cpu", tied=True):
    config = LlamaConfig(
        hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
        vocab_size=128, tie_word_embeddings=tied,
    )  # fmt: skip
    return LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_a_llama_keeps_its_logits_and_its_tied_head(device, precision):
    model, ids = llama(device), torch.tensor([[5, 9, 77]], device=device)
    expected = model(ids).logits
    done = gp.accelerate(model, precision)
    assert (len(done.swapped), done.skipped) == (2 * 7 + 1 + 2 * 2 + 1, {})
    assert error(model(ids).logits, expected) < 3 * ERROR[precision]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert done.swapped["lm_head"].startswith("bf16")


def test_the_report_folds_numbered_layers():
    lines = str(gp.accelerate(llama(tied=False))).splitlines()
    assert lines[0] == "swapped 20 layers"
    assert lines[1].startswith("  15 × FP8 linear: model.layers.*.self_attn.q_proj, ")
    assert lines[3] == "skipped 0 layers"


def test_the_report_lists_what_it_left_with_its_share_of_bytes():
    config = Qwen3MoeConfig(
        hidden_size=128, moe_intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, num_experts=8, num_experts_per_tok=2, vocab_size=128,
    )  # fmt: skip
    model = Qwen3MoeForCausalLM(config).bfloat16()
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    left = {name: size for name, size in sizes.items() if ".mlp.gate." in name or "embed" in name}
    done = gp.accelerate(model)
    assert (done.left, done.total_bytes, done.skipped) == (left, sum(sizes.values()), {})
    assert done.left_share == sum(left.values()) / sum(sizes.values())
    share = 128 * 128 * 2 / done.total_bytes
    assert str(done).splitlines()[-3:-1] == [
        f"left to torch: {done.left_share:.1%} of the weights' {done.total_bytes:,} bytes",
        f"  {share:6.1%} model.embed_tokens.weight",
    ]
    assert gp.accelerate(model, "bf16").left == left


def test_the_report_counts_a_tied_weight_once_and_skipped_layers_as_left():
    model = llama()
    model.model.norm.float()
    total = sum(parameter.nbytes for parameter in model.parameters())
    done = gp.accelerate(model)
    assert (done.left, done.total_bytes) == ({"model.norm.weight": 128 * 4}, total)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_torch_compile_traces_a_whole_accelerated_model(precision):
    model, ids = llama(), torch.tensor([[5, 9, 77]])
    gp.accelerate(model, precision)
    targets = []

    def backend(graph, _inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    logits = torch.compile(model, backend=backend, fullgraph=True)(ids, use_cache=False).logits
    assert torch.equal(logits, model(ids).logits)
    assert (targets.count("graphpdl.linear"), targets.count("graphpdl.rmsnorm")) == (15, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.programmatic
def test_a_wrapped_accelerated_model_gets_programmatic_edges(backend):
    model = nn.Sequential(LlamaRMSNorm(128), linear()).to("cuda", torch.bfloat16)
    gp.accelerate(model)
    x = bf16(3, 128, device="cuda")
    step = gp.wrap(torch.compile(model, fullgraph=True) if backend else model)
    with gp.pdl(True), torch.inference_mode():
        assert all(torch.equal(step(x), model(x)) for _ in range(3))
        assert "programmatic" in [edge.kind for edge in step.graph(x).edges]


def test_fp8_lets_go_of_the_bf16_weight_and_bf16_copies_nothing():
    layer = linear()
    original, address = weakref.ref(layer.weight), layer.weight.data_ptr()
    gp.accelerate(layer, "bf16")
    layer(bf16(1, 128))
    assert layer.weight.data_ptr() == address
    gp.accelerate(layer, "fp8")
    assert original() is None
    assert "already" in gp.accelerate(layer, "bf16").skipped[""]


def fp8_layer(block_size, scale_dtype=torch.float32):
    layer = FP8Linear(256, 256, block_size)
    layer.weight.data = torch.randn(256, 256).to(FP8)
    powers = torch.randint(-6, 0, layer.weight_scale_inv.shape)
    layer.weight_scale_inv = nn.Parameter((2.0**powers).to(scale_dtype), requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        (None, torch.float32),
        (128, torch.float32),
        (128, torch.bfloat16),
        (128, torch.float8_e8m0fnu),
    ],
)
def test_an_fp8_layer_is_adopted_without_a_copy(block, dtype):
    layer = fp8_layer(block and (block, block), dtype)
    spread = torch.kron(
        torch.atleast_2d(layer.weight_scale_inv.float()), torch.ones(block or 256, block or 256)
    )
    x, address, keys = bf16(3, 256), layer.weight.data_ptr(), list(layer.state_dict())
    expected = x.float() @ (layer.weight.float() * spread).T
    assert "adopted" in gp.accelerate(layer, "bf16").swapped[""]
    layer.to(torch.bfloat16)
    assert (layer.weight.data_ptr(), layer.weight.dtype) == (address, FP8)
    assert list(layer.state_dict()) == keys
    assert error(layer(x), expected) < ERROR["fp8"]


def test_an_fp8_layer_with_a_weight_scale_for_each_row_is_adopted():
    layer, x = nn.Linear(128, 256, bias=False), bf16(3, 128)
    layer.weight = nn.Parameter(torch.randn(256, 128).to(FP8), requires_grad=False)
    layer.register_buffer("weight_scale", bf16(256, 1).abs())
    expected = x.float() @ (layer.weight.float() * layer.weight_scale).T
    gp.accelerate(layer)
    assert error(layer(x), expected) < ERROR["fp8"]


class Scaler(nn.Module):
    """An RMSNorm in all but name, with an epsilon that no attribute gives away."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(128))

    def forward(self, h):
        return (h.float() / (h.float().square().mean(-1, True) + 3e-4).sqrt()).to(h) * self.weight


class GatedRMSNorm(Scaler):
    def forward(self, h, gate=None):
        return super().forward(h if gate is None else h * gate)


class OutsideEpsRMSNorm(Scaler):
    def forward(self, h):
        return h / (h.square().mean(-1, True).sqrt() + 1e-3) * self.weight


@pytest.mark.parametrize(
    "make", [Scaler, lambda: LlamaRMSNorm(128, 1e-5), lambda: nn.RMSNorm(128, 1e-3)]
)
def test_an_rmsnorm_is_recognised_with_its_epsilon(make):
    norm = make().bfloat16()
    norm.weight.data = bf16(128)
    x = bf16(4, 128) * 0.003
    expected, random_state = norm(x), torch.get_rng_state()
    assert gp.accelerate(norm).swapped == {"": "RMSNorm"}
    assert error(norm(x), expected) < ERROR["bf16"]
    assert torch.equal(torch.get_rng_state(), random_state)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(layer, change):
    change(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Gemma2RMSNorm(128).bfloat16(), "is not just"),
        (lambda: nn.LayerNorm(128, bias=False).bfloat16(), "is not just"),
        (lambda: GatedRMSNorm().bfloat16(), "is not just"),
        (lambda: OutsideEpsRMSNorm().bfloat16(), "is not just"),
        (lambda: LlamaRMSNorm(128), "float32; convert the model"),
        (lambda: linear().half(), "float16; convert the model"),
        (lambda: linear(1000), "1000 input features"),
        (lambda: linear(device="meta"), "meta device"),
        (lambda: Doubling(128, 128).bfloat16(), "Doubling has its own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(linear()), "computed"),
        (lambda: changed(linear(), lambda m: m.register_forward_pre_hook(print)), "pre-hook"),
        (lambda: changed(linear(), lambda m: setattr(m, "forward", print)), "replaced"),
        (lambda: changed(linear(), lambda m: m.weight.data.fill_(torch.nan)), "NaN"),
        (lambda: nn.MultiheadAttention(128, 2).bfloat16(), "never calls it"),
        (lambda: fp8_layer((128, 256 - 64)), "blocks of 128 × 192"),
        (lambda: fp8_layer((32, 32)), "do not fit"),
    ],
)
def test_a_layer_that_would_change_is_left_with_a_reason(make, reason, caplog):
    model = make()
    classes = [type(layer) for layer in model.modules()]
    done = gp.accelerate(model)
    assert not done.swapped
    assert reason in " ".join(done.skipped.values())
    assert reason in caplog.text
    assert [type(layer) for layer in model.modules()] == classes


def test_forward_hooks_and_the_layers_class_are_kept():
    layer, seen = linear(), []
    layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
    assert gp.accelerate(layer).swapped
    assert layer(bf16(1, 128)) is seen[0]
    assert isinstance(layer, nn.Linear)


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
class TestASwappedLayer:
    @pytest.fixture
    def layer(self, precision):
        return changed(linear(), lambda layer: gp.accelerate(layer, precision))

    def test_saves_a_state_that_a_plain_layer_loads(self, layer, precision):
        plain, x = linear(), bf16(3, 128)
        plain.load_state_dict(layer.state_dict())
        assert torch.equal(plain.weight, layer.weight)
        assert error(layer(x), plain(x)) < ERROR[precision]

    @pytest.mark.parametrize("assign", [False, True])
    def test_loads_the_state_of_a_plain_layer(self, layer, precision, assign):
        plain, x = linear(), bf16(3, 128)
        layer(x)
        layer.load_state_dict(plain.state_dict(), assign=assign)
        assert error(layer(x), plain(x)) < ERROR[precision]
        assert layer.load_state_dict({}, strict=False).missing_keys in (
            ["weight", "bias"],
            ["bias", "weight"],
        )

    def test_takes_a_new_weight(self, layer, precision):
        weight, x = nn.Parameter(bf16(256, 128)), bf16(3, 128)
        layer(x)
        layer.weight = weight
        assert error(layer(x), F.linear(x, weight, layer.bias)) < ERROR[precision]

    def test_follows_a_cast(self, layer):
        x = bf16(3, 128)
        expected = layer(x)
        assert layer.float()(x.float()).dtype == layer.weight.dtype == torch.float32
        assert error(layer(x.float()), expected) < ERROR["bf16"]
        assert torch.equal(layer.bfloat16()(x), expected)

    def test_follows_a_move(self, layer, device):
        x = bf16(3, 128)
        expected = layer(x)
        assert error(layer.to(device)(x.to(device)).cpu(), expected) < ERROR["bf16"]
        assert layer.to("meta")(x.to("meta")).is_meta

    def test_is_copied_and_pickled(self, layer):
        x, file = bf16(3, 128), io.BytesIO()
        expected, twin = layer(x), copy.deepcopy(layer)
        torch.save(layer, file)
        layer.load_state_dict(linear().state_dict())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert torch.equal(twin(x), expected)
        assert torch.equal(loaded(x), expected)


def test_a_model_made_in_inference_mode_is_accelerated():
    with torch.inference_mode():
        model, x = nn.Sequential(LlamaRMSNorm(128), linear()).bfloat16(), bf16(3, 128)
        expected = model(x)
    assert len(gp.accelerate(model).swapped) == 2
    assert error(model(x), expected) < ERROR["fp8"]


def test_bad_arguments_are_named():
    with pytest.raises(ArgumentError, match="precision is 'int3'"):
        gp.accelerate(linear(), "int3")
    with pytest.raises(ArgumentError, match="module is a str"):
        gp.accelerate("llama")


def test_the_example_decodes_the_same_tokens_wrapped_as_eagerly(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "accelerate_step.py"))
    eager, wrapped = (line.partition("[")[2] for line in capsys.readouterr().out.splitlines()[-2:])
    assert eager.count(",") == 7
    assert wrapped == eager


def test_layers_still_run_once_torch_compile_gives_up_on_them():
    model, x = nn.Sequential(*(nn.Linear(16 * n, 16 * n + 16) for n in (1, 2, 3))), bf16(1, 16)
    gp.accelerate(model.bfloat16())

    def broken_up(x):
        for layer in model:
            torch._dynamo.graph_break()
            x = layer(x)
        return x

    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        assert torch.equal(torch.compile(broken_up, backend="eager")(x), model(x))
