"""4-bit and lossless weights outside `linear`, whose own tests are in linear/test_portable.py."""

import pytest
import torch
from support.ops import ROUNDING, assert_edges_keep_the_bits, assert_within, bf16, exact, meta
from support.packed import drawn
from support.pipelines import SMALL_LLAMA

import graphpdl as gp
from graphpdl.formats.bf16 import Plain
from graphpdl.ops import gemm
from graphpdl.ops.linear.joined import joined_linear
from graphpdl.pipeline import as_step
from graphpdl.runtime.planning import planning

each_kind = pytest.mark.parametrize("kind", ["32, float32", "act-order", "mxfp4", "lossless"])


def assert_rounded_once(found, expected):
    assert_within(found, expected, ROUNDING * expected.abs() + 1e-4)


@each_kind
def test_the_gemm_and_joined_weights_multiply_them(device, kind):
    (weight, meant), x = drawn(kind, 72, 256, device=device), bf16(2, 256, device=device)
    assert_rounded_once(gemm.dense(Plain(x), weight), exact(x) @ meant.T)
    wide = bf16(8, 256, device=device)
    both = joined_linear(x, [gp.Weight(wide), weight])
    assert_rounded_once(both, exact(x) @ torch.cat([exact(wide), meant]).T)


@each_kind
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_moe_multiplies_them(device, kind, tokens):
    (gate_up, first), (down, second) = (
        drawn(kind, 6, *shape, device=device) for shape in [(192, 160), (160, 96)]
    )
    x, shares = bf16(tokens, 160), torch.rand(tokens, 2)
    ids = torch.rand(tokens, 5).argsort()[:, :2]
    found = gp.ops.moe(
        x.to(device), None, gate_up, down, ids=ids.to(device), weights=shares.to(device)
    )
    gate, up = torch.einsum("tkwh,th->tkw", first[ids], exact(x)).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    expected, sizes = (
        torch.einsum("tkhw,tkw,tk->th", *each, shares.double())
        for each in [(second[ids], inner), (second[ids].abs(), inner.abs())]
    )
    assert_within(found, expected, 2 * ROUNDING * sizes + 1e-5)


@each_kind
def test_torch_compile_passes_on_all_their_tensors(kind):
    x, router = bf16(3, 64), bf16(2, 64)
    matrix, gate_up, down = (
        drawn(kind, *shape)[0] for shape in [(64, 64), (2, 64, 64), (2, 64, 32)]
    )

    def block(x):
        return gp.ops.moe(gp.ops.linear(x, matrix), router, gate_up, down, top_k=2)

    torch.compiler.reset()
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.programmatic
def test_experts_are_right_whatever_was_guessed_before_the_wait(tokens):
    gate_up, down = (
        drawn("128", 16, 512, 512, device="cuda")[0],
        drawn("lossless", 16, 512, 256, device="cuda")[0],
    )
    router = gp.Weight(bf16(16, 512, device="cuda"))

    def block(x, **options):
        return gp.ops.moe(x, router, gate_up, down, top_k=2, residual=x, **options)

    x = bf16(tokens, 512, device="cuda")
    # With every trigger at entry, the last product starts before the choices are sorted.
    assert_edges_keep_the_bits(lambda x: block(block(x), overlap_ratio=0), x)
    report = gp.check(gp.wrap(block), x)
    assert report.ok, str(report)
    assert "portable_linear" in report.passed


def test_the_wgmma_gemm_is_not_planned_for_them():
    matrix, stack = (gp.Weight.quantize(meta(*s), "int4") for s in [(64, 64), (2, 64, 64)])
    x, table = meta(64, 64), meta(64, dtype=torch.int32)
    with planning() as launches:
        gemm.dense(Plain(x), matrix)
        gemm.contiguous(Plain(x), stack, table, 64)
        gemm.masked(Plain(meta(2, 8, 64)), stack, table[:2], 8, meta(2, 8, 64))
    assert "mm" in {launch.program.name for launch in launches}
    assert not any(launch.program.source for launch in launches)


@pytest.mark.gpu
@each_kind
def test_a_replay_follows_its_input(kind):
    weight, meant = drawn(kind, 72, 256, device="cuda")
    with gp.pdl(True), gp.wrap(lambda x: gp.ops.linear(x, weight)) as step:
        for _ in range(4):
            x = bf16(2, 256, device="cuda")
            assert_rounded_once(step(x), exact(x) @ meant.T)
        assert "portable_linear" in {node.name for node in step.graph(x).nodes}


@pytest.mark.parametrize(
    ("name", "format"), [("llama", "int4"), ("llama", "mxfp4"), ("mixtral", "int4")]
)
def test_a_model_replays(device, name, format):
    dims = SMALL_LLAMA | {"layers": 1, "head_size": 64}
    dims |= {"experts": 2, "top_k": 2} if name == "mixtral" else {}
    pipe = gp.load(name, dims, precision=format, device=device)
    values = {key: weight.dequantize().cpu() for key, weight in pipe.weights.items()}
    wide = gp.load(name, dims, values, precision="bf16", device="cpu")
    inputs = as_step(wide, tokens=2)[2]
    expected = wide(**inputs)["logits"].float()
    with gp.pdl(True):
        for _ in range(3):
            found = pipe(**{key: value.to(device) for key, value in inputs.items()})["logits"]
        names = [node.name for node in pipe.graph(tokens=2).nodes]
    assert (found.cpu().float() - expected).norm() < 0.02 * expected.norm()
    assert names.count("portable_linear") >= 4
