import itertools

import pytest
import torch
import yaml
from support.every_kernel import GROUPS
from support.ops import (
    LAYOUTS,
    RATIOS,
    ROUNDING,
    Guarded,
    assert_edges_keep_the_bits,
    assert_safe_behind_a_slow_producer,
    assert_within,
    bf16,
    exact,
    meta,
)
from support.pipelines import edited, load_text

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.pipeline import registry
from graphpdl.pipeline.spec.json_schema import json_schema
from graphpdl.runtime.jit.program import intercepting
from graphpdl.runtime.launches import recording
from graphpdl.runtime.planning import planning

POST_NORM = """\
version: 1
dims: {tokens: [4], hidden: 128}
params: {multiplier: 12}
inputs: {x: {shape: [tokens, hidden], dtype: bf16}}
weights: {gain: {shape: [hidden], dtype: bf16}}
steps:
  - {op: add, x: x, scale: multiplier, out: h}
  - {op: add, x: h, norm: gain, eps: 1e-5, scale: 0.22, residual: x, out: y}
outputs: [h, y]
"""


def assert_right(y, x, residual=None, scale=1.0, norm=None, eps=1e-6):
    """The branch has float32's error, which a sum that cancels does not shrink."""
    branch = exact(x)
    if norm is not None:
        branch = branch / (branch.square().mean(-1, keepdim=True) + eps).sqrt() * exact(norm)
    expected = scale * branch + (0 if residual is None else exact(residual))
    assert_within(y, expected, ROUNDING * expected.abs() + 1e-5 * (scale * branch).abs())


@pytest.fixture
def terms(device):
    x, residual = bf16(3, 576, device=device), bf16(3, 576, device=device)
    return {"x": x, "residual": residual, "norm": gp.Weight(bf16(576, device=device))}


@pytest.mark.parametrize("columns", [1, 576, 1001, 5376, 33001])
@pytest.mark.parametrize(("normed", "added"), [*itertools.product([False, True], repeat=2)])
def test_any_size_is_right_and_stays_inside_its_output(device, columns, normed, added):
    norm = gp.Weight(bf16(columns, device=device)) if normed else None
    for rows in [(), (0,), (1,), (33,), (2, 5)]:
        x, guarded = bf16(*rows, columns, device=device), Guarded((*rows, columns), device, gap=8)
        residual = bf16(*rows, columns, device=device) if added else None
        assert gp.ops.add(x, residual, -0.22, norm, out=guarded.out) is guarded.out
        assert_right(guarded.out, x, residual, -0.22, norm)
        assert guarded.intact(), rows


def test_a_plain_sum_and_a_plain_product_have_torchs_bits(terms):
    x, residual = terms["x"], terms["residual"]
    x[0, 0] = -0.0
    assert torch.equal(gp.ops.add(x, residual), x + residual)
    assert torch.equal(gp.ops.add(x, scale=12).view(torch.int16), (x * 12).view(torch.int16))


@pytest.mark.parametrize("columns", [1001, 2816])
def test_out_scale_multiplies_the_residual_too(device, columns):
    x, residual = bf16(3, columns, device=device), bf16(3, columns, device=device)
    norm, factor = (gp.Weight(each.to(device)) for each in (bf16(columns), bf16(1).fill_(-0.375)))
    y = gp.ops.add(x, residual, 2.0, norm, out_scale=factor)
    assert_right(y, x, exact(residual) * -0.375, 2.0 * -0.375, norm)


@pytest.mark.parametrize("columns", [1001, 262144])
def test_a_soft_cap_bends_the_sum(device, columns):
    x, residual = bf16(2, columns, device=device) * 40, bf16(2, columns, device=device)
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, 3e38, 1e-3])
    residual[0, 3] = 0
    expected = 30 * torch.tanh((exact(x) + exact(residual)) / 30)
    assert_within(gp.ops.add(x, residual, soft_cap=30), expected, 1.01 * ROUNDING * expected.abs())


def test_eps_goes_under_the_root(terms):
    terms |= {"x": terms["x"] * 1e-3, "eps": 1e-5}
    assert_right(gp.ops.add(**terms), **terms)


def test_a_row_of_zeros_or_nan_keeps_to_itself(terms):
    x, residual = terms["x"], terms["residual"]
    x[0], x[1, 7] = 0, torch.nan
    y = gp.ops.add(**terms)
    assert torch.equal(y[0], residual[0])
    assert y[1].isnan().all()
    assert_right(y[2], x[2], residual[2], norm=terms["norm"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_a_tensor_changes_no_bit(terms, layout):
    lay_out = LAYOUTS[layout]
    out = lay_out(torch.zeros_like(terms["x"]))
    gp.ops.add(**{key: lay_out(value.data) for key, value in terms.items()}, out=out)
    assert torch.equal(out, gp.ops.add(**terms))


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shared", ["x", "residual", "x residual"])
def test_out_may_overlap_either_term(device, shared, normed, shift):
    memory, other = bf16(151, 5376, device=device), bf16(150, 5376, device=device)
    terms = {"x": other, "residual": other} | dict.fromkeys(shared.split(), memory[:150])
    terms["norm"] = bf16(5376, device=device) if normed else None
    expected = gp.ops.add(**terms)
    assert torch.equal(gp.ops.add(**terms, out=memory[shift:][:150]), expected)


@pytest.mark.parametrize("written", ["x", "residual"])
def test_writing_in_place_takes_one_kernel_and_no_copy(written):
    terms = {"x": meta(3, 576), "residual": meta(3, 576)}
    with planning() as launches:
        gp.ops.add(**terms, out=terms[written])
    assert [launch.program.name for launch in launches] == ["scaled_add"]


def test_scheduling_changes_no_bit(terms):
    expected = gp.ops.add(**terms, pdl=False)
    with gp.pdl(True):
        for ratio in RATIOS:
            assert torch.equal(gp.ops.add(**terms, overlap_ratio=ratio), expected), ratio


def test_a_pipeline_calls_it(tmp_path, device):
    pipe = load_text(tmp_path, POST_NORM, device)
    for _ in range(3):
        x = bf16(4, 128, device=device)
        results = pipe(x=x)
        assert_right(results["h"], x, scale=12)
        assert_right(results["y"], results["h"], x, 0.22, pipe.weights["gain"], 1e-5)
    with pytest.raises(PipelineError, match=":8: add has no key 'residul'; did you mean"):
        load_text(tmp_path, edited("residual", "residul", POST_NORM))


def test_a_users_op_of_the_same_name_keeps_working(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("add", lambda x, **_: x)
    assert "hides graphpdl's op" in caplog.text
    x = bf16(4, 128)
    assert torch.equal(load_text(tmp_path, POST_NORM)(x=x)["h"], x)


def test_the_json_schema_knows_its_keys():
    validator = pytest.importorskip("jsonschema").Draft7Validator(json_schema())
    assert validator.is_valid(yaml.safe_load(POST_NORM))
    assert not validator.is_valid(yaml.safe_load(edited("residual", "residul", POST_NORM)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_traces_it_whole(terms, backend):
    def block(x, residual, norm):
        h = gp.ops.add(x, scale=12)
        return gp.ops.add(h, residual, 0.22, norm, out=h)

    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    assert torch.equal(compiled(**terms), block(**terms))


@pytest.mark.slow
@pytest.mark.programmatic
def test_check_examines_its_launches(tmp_path, device):
    report = gp.check(load_text(tmp_path, POST_NORM, device), tokens=4)
    assert report.ok, str(report)
    examined = report.passed if device.type == "cuda" else [u.kernel for u in report.unchecked]
    assert list(examined) == ["scaled_add"] * 2


def test_the_sanitizers_launch_it_with_and_without_each_term():
    calls = []
    with torch.device("meta"), intercepting(calls.append):
        for case in GROUPS["add_examples"]:
            case()
    sources = [call.program.source for call in calls if call.program.name == "scaled_add"]
    assert len({("kNorm = 1" in each, "kResidual = 1" in each) for each in sources}) == 4


def test_only_a_weight_counts_as_one():
    with recording() as launches:
        for gain in (gp.Weight(meta(576)), meta(576)):
            gp.ops.add(meta(3, 576), norm=gain)
    assert [launch.weight_bytes for launch in launches] == [2 * 576, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("ratio", [0, 1])
def test_programmatic_edges_change_no_bit(ratio):
    gain = gp.Weight(bf16(5376, device="cuda"))

    def chain(x):
        for _ in range(4):
            h = gp.ops.add(x, scale=0.5, overlap_ratio=ratio)
            x = gp.ops.add(h, x, norm=gain, overlap_ratio=ratio)
        return x

    assert_edges_keep_the_bits(chain, bf16(33, 5376, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", [gp.Weight, torch.clone])
def test_a_slow_producer_changes_nothing(kind, in_place):
    gain = kind(bf16(576, device="cuda"))

    def step(x):
        h = x + 1
        return gp.ops.add(x, h, norm=gain, out=h if in_place else None)

    assert_safe_behind_a_slow_producer("scaled_add", step, bf16(3, 576, device="cuda"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 16)}, "x is float32; convert it to bfloat16"),
        ({"residual": bf16(16)}, r"residual has shape \[16\]; expected \[2, 16\]"),
        ({"residual": 1.0}, "residual is a float; expected a torch.Tensor"),
        ({"residual": meta(2, 16)}, "residual is on meta but x is on cpu"),
        ({"norm": bf16(8)}, r"norm has shape \[8\]; expected \[16\]"),
        ({"scale": -1e39}, r"scale is -1e\+39; expected a number that is finite in float32"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"scale": torch.tensor(2.0)}, "scale is tensor"),
        ({"eps": -1}, "eps is -1"),
        ({"soft_cap": 0}, "soft_cap is 0"),
        ({"out_scale": bf16(16)}, r"out_scale has shape \[16\]; expected \[1\]"),
        ({"out": bf16(3, 16)}, r"out has shape \[3, 16\]; expected \[2, 16\]"),
        ({"overlap_ratio": 1.5}, "overlap_ratio is 1.5"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=f"^add: {message}"):
        gp.ops.add(**{"x": bf16(2, 16), **change})
