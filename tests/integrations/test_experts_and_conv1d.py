"""The layers that `accelerate` swaps besides `nn.Linear` and norms."""

import copy
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.ops import bf16
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import graphpdl as gp

# Relative error of two products in a row: e4m3 rounds each operand by 2.7% rms, and bf16 by 0.2%.
ERROR = {"fp8": 0.1, "bf16": 0.01, "lossless": 0.01}
PRECISIONS = pytest.mark.parametrize("precision", ["fp8", "bf16"])
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "gpt2": {},
}


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def tiny(family):
    config = AutoConfig.for_model(
        family, hidden_size=128, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, vocab_size=128, num_experts_per_tok=4, bos_token_id=1,
        eos_token_id=2, **FAMILIES[family],
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


class Mixture(nn.Module):
    def __init__(self, gating=swiglu):
        super().__init__()
        self.gate_up_proj = nn.Parameter(bf16(4, 128, 128) / 11)
        self.down_proj = nn.Parameter(bf16(4, 128, 64) / 8)
        self.gating = gating

    def forward(self, rows, chosen, shares):
        inner = self.gating(torch.einsum("tkwh,th->tkw", self.gate_up_proj[chosen], rows))
        return torch.einsum("tkhw,tkw,tk->th", self.down_proj[chosen], inner, shares)


class Reordered(nn.Module):
    """As gpt-oss's experts are, with a limit that ordinary values reach."""

    def __init__(self, experts=4):
        super().__init__()
        self.gate_up_proj = nn.Parameter(bf16(experts, 128, 64) / 11)
        self.gate_up_proj_bias = nn.Parameter(bf16(experts, 64))
        self.down_proj = nn.Parameter(bf16(experts, 32, 128) / 6)
        self.down_proj_bias = nn.Parameter(bf16(experts, 128) / 2)
        self.slope, self.most, self.floor = 1.702, 1.5, None

    def forward(self, rows, chosen, shares):
        y = torch.einsum("tkhw,th->tkw", self.gate_up_proj[chosen], rows)
        y = y + self.gate_up_proj_bias[chosen]
        gate, up = (
            y[..., ::2].clamp(self.floor, self.most),
            y[..., 1::2].clamp(-self.most, self.most),
        )
        inner = gate * (self.slope * gate).sigmoid() * (up + 1)
        y = torch.einsum("tkwh,tkw->tkh", self.down_proj[chosen], inner)
        return ((y + self.down_proj_bias[chosen]) * shares[..., None]).sum(1)


def routed(device="cpu"):
    shares, chosen = torch.rand(3, 4).softmax(-1).topk(2)
    return bf16(3, 128).to(device), chosen.to(device), shares.to(device, torch.bfloat16)


@PRECISIONS
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_keeps_its_logits_and_saves_as_a_plain_one(family, precision, tmp_path):
    model, ids = tiny(family), torch.tensor([[5, 9, 77]])
    expected, state = model(ids).logits, copy.deepcopy(model.state_dict())
    precision = "lossless" if (family, precision) == ("gpt_oss", "bf16") else precision
    done = gp.accelerate(model, precision)
    assert not done.skipped
    assert not [name for name in done.left if "_proj" in name and "bias" not in name]
    assert error(model(ids).logits, expected) < ERROR[precision]
    assert list(model.state_dict()) == list(state)
    model.save_pretrained(tmp_path)
    for name, tensor in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items():
        assert (tensor - state[name]).norm() <= (0.04 * (precision == "fp8")) * state[name].norm()


@pytest.mark.parametrize(
    ("make", "more", "precision"),
    [
        *((Mixture, "", precision) for precision in ("fp8", "bf16")),
        *((Reordered, ", reordered", precision) for precision in ("fp8", "lossless")),
    ],
)
def test_experts_compute_what_they_did(device, make, more, precision):
    layer, (x, ids, weights) = make().to(device), routed(device)
    expected = copy.deepcopy(layer).float()(x.float(), ids, weights.float())
    assert gp.accelerate(layer, precision).swapped == {
        "": f"{precision.replace('fp', 'FP')} experts{more}"
    }
    assert error(layer(x, shares=weights, chosen=ids), expected) < ERROR[precision]


def gated(function):
    return lambda y: function(*y.chunk(2, -1))


@pytest.mark.parametrize(
    "gating",
    [
        gated(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        lambda y: F.silu(y[..., ::2]) * y[..., 1::2],
    ],
    ids=["GeGLU", "interleaved"],
)
def test_other_gatings_are_recognised(gating):
    layer, inputs = Mixture(gating), routed()
    expected = layer(*inputs)
    assert gp.accelerate(layer, "lossless").swapped
    assert error(layer(*inputs), expected) < ERROR["bf16"]


@pytest.mark.parametrize(
    "gating",
    [
        gated(lambda up, gate: F.silu(gate) * up),
        gated(lambda gate, up: F.gelu(gate) * up),
        gated(lambda gate, up: F.silu(gate.clamp(max=50)) * up),
        lambda y: F.silu(y[..., 1::2]) * y[..., ::2],
        lambda y: swiglu(y) * 1.001,
    ],
    ids=["halves swapped", "exact GELU", "clamped", "pairs swapped", "scaled"],
)
def test_experts_that_compute_something_else_are_left(gating):
    layer = Mixture(gating)
    assert "not just" in gp.accelerate(layer).skipped[""]
    assert type(layer) is Mixture


@pytest.mark.parametrize(("experts", "limit"), [(32, 7.0), (128, 7), (4, 0.1)])
def test_a_clamp_is_recognised_whatever_its_limit(experts, limit):
    layer = Reordered(experts)
    layer.most = limit
    assert gp.accelerate(layer, "lossless").swapped


@pytest.mark.parametrize("change", [{"most": 0.5}, {"slope": 0.3}, {"slope": -1.0}, {"floor": 0.0}])
def test_a_later_change_to_the_activation_is_followed(change):
    layer, inputs = Reordered(), routed()
    plain, before = copy.deepcopy(layer), layer(*inputs)
    assert gp.accelerate(layer, "lossless").swapped
    for each in layer, plain:
        setattr(each, *next(iter(change.items())))
    assert error(layer(*inputs), plain(*inputs)) < ERROR["bf16"] < error(before, plain(*inputs)) / 3


def test_reordered_experts_keep_their_bits_in_one_copy_and_follow_writes_to_biases():
    layer, inputs = Reordered(), routed()
    plain, originals = copy.deepcopy(layer), [weakref.ref(each) for each in layer.parameters()]
    gp.accelerate(layer, "lossless")
    assert not any(each() is not None for each in originals)
    for name in ("gate_up_proj_bias", "down_proj_bias"):
        change = bf16(*getattr(plain, name).shape) / 8
        for each in layer, plain:
            getattr(each, name).data += change
            getattr(each, name).data[1, 2] = 1
    assert all(each.equal(getattr(plain, name)) for name, each in layer.state_dict().items())
    assert error(layer(*inputs), plain(*inputs)) < ERROR["bf16"]
    assert gp.accelerate(layer, "fp8").skipped == {"": "it is accelerated already"}
    with pytest.raises(gp.errors.ArgumentError, match=r"\[4, 64, 128\]; expected \[4, 128, 64\]"):
        layer.gate_up_proj = bf16(4, 64, 128)


def test_bf16_leaves_the_parameters_of_experts_that_would_be_reordered():
    layer = Reordered()
    assert 'try "lossless"' in gp.accelerate(layer, "bf16").skipped[""]
    assert type(layer) is Reordered


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("precision", "is_first"), [("lossless", True), ("bf16", False)])
def test_an_adapter_of_the_experts_runs_and_merges(family, precision, is_first):
    peft = pytest.importorskip("peft")
    model, ids = tiny(family), torch.tensor([[5, 9, 77]])
    plain, before = copy.deepcopy(model), model(ids).logits

    def adapted(model):
        torch.manual_seed(0)
        targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        config = peft.LoraConfig(
            target_modules=[], lora_alpha=64, init_lora_weights=False, **targets
        )
        return peft.get_peft_model(model, config)

    model = adapted(model) if is_first else model
    gp.accelerate(model, precision)
    model, expected = model if is_first else adapted(model), adapted(plain)(ids).logits
    assert error(model(ids).logits, expected) < 0.02 < error(before, expected) / 5
    assert error(model.merge_and_unload()(ids).logits, expected) < 0.02


def test_tied_experts_are_not_reordered():
    pair = nn.ModuleList([Reordered(), Reordered()])
    pair[1].down_proj_bias = pair[0].down_proj_bias
    assert ["tied" in reason for reason in gp.accelerate(pair).skipped.values()] == [True, True]


def test_a_stack_that_cannot_be_quantised_leaves_the_layer_whole():
    layer = Mixture()
    layer.down_proj.data[0, 0, 0] = torch.nan
    assert "NaN" in gp.accelerate(layer).skipped[""]
    assert list(dict(layer.named_parameters())) == ["gate_up_proj", "down_proj"]


def conv1d():
    layer = Conv1D(48, 128).bfloat16()
    nn.init.normal_(layer.bias, std=0.1)
    return layer


LAYERS = pytest.mark.parametrize(
    ("make", "inputs", "name"),
    [
        (Mixture, routed, "down_proj"),
        (Reordered, routed, "gate_up_proj"),
        (conv1d, lambda: [bf16(2, 3, 128)], "weight"),
    ],
    ids=["experts", "reordered experts", "conv1d"],
)


@PRECISIONS
@LAYERS
def test_a_swapped_layer_is_loaded_written_copied_cast_and_traced(make, inputs, name, precision):
    layer, other, inputs = make(), make(), inputs()
    precision = "lossless" if (make, precision) == (Reordered, "bf16") else precision
    assert gp.accelerate(layer, precision).swapped
    layer.load_state_dict(other.state_dict())
    assert error(layer(*inputs), other(*inputs)) < ERROR[precision]
    for each in layer, other:
        each.state_dict()[name].mul_(-2)
    found = layer(*inputs)
    assert error(found, other(*inputs)) < ERROR[precision]
    torch.save(layer, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    torch.compiler.reset()
    traced = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for same in loaded, copy.deepcopy(layer), traced:
        assert same(*inputs).equal(found)
    wide = layer.float()(*(each.float() if each.is_floating_point() else each for each in inputs))
    assert wide.dtype == torch.float32
    assert error(wide, found) < ERROR["bf16"]


@LAYERS
def test_quantising_frees_the_weight_and_refuses_writes_to_its_copy(make, inputs, name):
    layer = make()
    original = weakref.ref(getattr(layer, name))
    gp.accelerate(layer, "fp8")
    assert original() is None
    with pytest.raises(RuntimeError, match="Merge adapters"):
        getattr(layer, name).data += 1


def test_a_bf16_conv1d_has_one_copy_of_its_weight_and_follows_writes():
    layer, x = conv1d(), bf16(3, 128)
    original, values = weakref.ref(layer.weight), bf16(128, 48)
    gp.accelerate(layer, "bf16")
    assert original() is None
    layer.weight.data = values
    layer.weight.data += values
    assert error(layer(x), x.float() @ (2 * values.float()) + layer.bias) < ERROR["bf16"]
