"""Biases, the clamped SwiGLU, a router's own norm and a weighted shared expert, on every path."""

import pytest
import torch
from support.moe import EXPERTS, HIDDEN, TOP_K, Experts, assert_close, normalised, routed_block
from support.ops import bf16, exact, meta

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.runtime.launches import recording

# Tokens, the experts' format, and the kernel that then multiplies on Hopper.
PATHS = [
    (1, "blocks", "moe_gate_up"),
    (7, "bf16", "moe_gate_up"),
    (40, "blocks", "moe_experts"),
    (150, "bf16", "gemm"),
    (150, "rows", "gemm"),
    (1, "mxfp4", "moe_gemv_gate_up"),
    (9, "mxfp4", "portable_linear"),
    (3, "lossless", "portable_linear"),
    (520, "mxfp4", "unpack"),
    (520, "32, float32", "unpack"),
]


def some_rows(tokens):
    return [0, 1, 2, -3, -2, -1] if tokens > 40 else list(range(tokens))


@pytest.mark.parametrize(("tokens", "kind", "kernel"), PATHS)
def test_the_cases_reach_every_path(tokens, kind, kernel):
    format = {"blocks": "fp8", "rows": "fp8", "32, float32": "int4"}.get(kind, kind)
    shapes = (EXPERTS, 448, HIDDEN), (EXPERTS, HIDDEN, 224)
    stacks = [gp.Weight.quantize(meta(*shape), format) for shape in shapes]
    with recording() as record:
        gp.ops.moe(meta(tokens, HIDDEN), meta(EXPERTS, HIDDEN), *stacks, TOP_K)
    assert kernel in [launch.program.name for launch in record]


@pytest.mark.parametrize(("tokens", "kind"), [path[:2] for path in PATHS])
def test_biases_and_a_clamped_swiglu(device, tokens, kind):
    experts, router, gain = routed_block(device, kind, width=224)
    x, bias = bf16(tokens, HIDDEN, device=device), torch.randn(EXPERTS)
    options = {**experts.as_gpt_oss(), "router_bias": gp.Weight(bias.to(device))}
    y = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, residual=x, **options)
    some = some_rows(tokens)
    rows = normalised(x[some], gain, 1e-6)
    logits, ids = (exact(rows) @ exact(router).T + bias).topk(TOP_K)
    assert_close(y[some], experts.mix(rows, ids, logits.softmax(-1)) + exact(x[some]))


@pytest.mark.parametrize(("tokens", "has_norm"), [(1, True), (1, False), (150, True)])
def test_a_router_with_its_own_norm_and_scales_on_a_share_of_the_experts(device, tokens, has_norm):
    experts, router, gain = routed_block(device, "bf16")
    x, own = 3 * bf16(tokens, HIDDEN, device=device), gp.Weight(bf16(HIDDEN, device=device))
    scales, some = 0.25 + 2 * torch.rand(EXPERTS), some_rows(tokens)
    options = {"router_norm": own, "router_scale": 0.4, "expert_scales": scales.to(device)}
    share = [weight.data[2:] for weight in experts.weights]
    norm = gain if has_norm else None
    y = gp.ops.moe(x, router, *share, TOP_K, norm=norm, first_expert=2, **options)
    logits, ids = (0.4 * exact(normalised(x[some], own, 1e-6)) @ exact(router).T).topk(TOP_K)
    rows = normalised(x[some], gain, 1e-6) if has_norm else x[some]
    weights = logits.softmax(-1) * scales[ids]
    assert_close(y[some], experts.mix(rows, ids.where(ids >= 2, -1), weights))


@pytest.mark.parametrize("tokens", [1, 7, 150])
def test_a_sigmoid_weights_the_shared_expert(device, tokens):
    experts, router, gain = routed_block(device, "bf16")
    shared, some = Experts(device, "bf16", experts=(), width=64), some_rows(tokens)
    x, row = 3 * bf16(tokens, HIDDEN, device=device), bf16(1, HIDDEN, device=device, scale=0.05)
    extra = dict(zip(["shared_gate_up", "shared_down"], shared.weights, strict=True))
    y = gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, shared_router=row, **extra)
    rows = normalised(x[some], gain, 1e-6)
    logits, ids = (exact(rows) @ exact(router).T).topk(TOP_K)
    added = (exact(rows) @ exact(row).T).sigmoid() * torch.stack([shared.one(r) for r in rows])
    assert_close(y[some], experts.mix(rows, ids, logits.softmax(-1)) + added)


def test_it_is_gpt_osss_block(device):
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 8}
    block = gpt_oss.GptOssMLP(gpt_oss.GptOssConfig(**sizes)).requires_grad_(False)
    for parameter in block.parameters():
        parameter.copy_(bf16(*parameter.shape, scale=0.5))
    x, experts = bf16(1, 9, 64), block.experts
    gate_first = torch.arange(192).view(-1, 2).T.flatten()
    tensors = {
        "x": x,
        "router": block.router.weight,
        "router_bias": block.router.bias,
        "gate_up": experts.gate_up_proj.mT[:, gate_first],
        "gate_up_bias": experts.gate_up_proj_bias[:, gate_first],
        "down": experts.down_proj.mT,
        "down_bias": experts.down_proj_bias,
    }
    tensors = {name: each.to(device, torch.bfloat16) for name, each in tensors.items()}
    y = gp.ops.moe(**tensors, top_k=4, swiglu_alpha=1.702, swiglu_beta=1, swiglu_limit=7)
    assert_close(y[0], exact(block(x.float())[0][0]))


def test_torch_compile_passes_them_all_on():
    experts, router, gain = routed_block("cpu")
    vectors = {"router_bias": gp.Weight(torch.randn(EXPERTS)), "router_norm": bf16(HIDDEN)}
    options = experts.as_gpt_oss() | vectors

    def block(x):
        return gp.ops.moe(x, router, *experts.weights, TOP_K, norm=gain, **options)

    x = bf16(3, HIDDEN)
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


GIVEN = {"router": None, "ids": meta(2, 3, dtype=torch.int32), "weights": meta(2, 3)}
SHARED = {"shared_gate_up": meta(32, 48), "shared_down": meta(48, 16)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"router_bias": meta(15)}, r"router_bias has shape \[15\]; expected \[16\]"),
        ({"expert_scales": meta(4), "first_expert": 0}, r"expert_scales has shape \[4\]"),
        ({"router_norm": meta(16)}, r"router_norm has shape \[16\]; expected \[48\]"),
        ({"router_scale": -1}, "router_scale is -1"),
        ({"gate_up_bias": meta(64)}, r"gate_up_bias has shape \[64\]; expected \[16, 64\]"),
        ({"down_bias": meta(16, 48, dtype=torch.float32)}, "down_bias .*float32"),
        ({"swiglu_limit": 7, "activation": "geglu"}, "need activation='swiglu', not 'geglu'"),
        ({"swiglu_limit": -7}, "swiglu_limit is -7"),
        ({"swiglu_alpha": None}, "swiglu_alpha is None"),
        ({"swiglu_beta": torch.ones(2)}, "swiglu_beta is"),
        ({"shared_router": meta(1, 48)}, "pass shared_gate_up with it"),
        ({**SHARED, "shared_router": meta(48)}, r"shared_router has shape \[48\]"),
        ({**GIVEN, "router_bias": meta(16)}, "need a router"),
        ({**GIVEN, "router_scale": 2.0}, "need a router"),
        ({**GIVEN, "expert_scales": gp.Weight(meta(16))}, "need a router"),
    ],
)
def test_bad_options_are_named_and_nothing_is_launched(changes, words):
    usual = {"router": meta(16, 48), "gate_up": meta(16, 64, 48), "down": meta(16, 48, 32)}
    with recording() as record, pytest.raises(ArgumentError, match=words):
        gp.ops.moe(meta(2, 48), **usual | changes)
    assert not record
