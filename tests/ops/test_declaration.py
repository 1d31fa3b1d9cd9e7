"""What a declaration gives an op, shown on one with two results and an argument that it writes."""

import pytest
import torch
from support.cards import OTHERS
from support.ops import bf16, meta
from support.pipelines import edited, load_text

import graphpdl as gp
from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.ops import declaration
from graphpdl.ops.checks import Checks
from graphpdl.ops.dispatch import steered
from graphpdl.ops.scheduling import Scheduling
from graphpdl.pipeline import registry

Outs = tuple[torch.Tensor | None, torch.Tensor | None]


@pytest.fixture(scope="module")
def declared():
    """The op `halves`, its declaration, and the launches that it has made."""
    op, launches = declaration.KernelOp(writes=["calls"]), []

    @op.function
    def halves(
        x: torch.Tensor,
        calls: torch.Tensor | None = None,
        *,
        times: int = 1,
        out: Outs | None = None,
        pdl: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        check = Checks("halves")
        shape = len(check.rows("x", x)), x.shape[1] // 2
        check.outputs(out, (shape, x.dtype), (shape, torch.float32))
        return op.run(x.device, out, check.scheduling(pdl), x=x, calls=calls, times=times)

    @op.result
    def _(x, **_):
        shape = x.shape[0], x.shape[1] // 2
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.float32)

    @op.reference
    def _(x, calls, times):
        if calls is not None:
            calls += 1
        low, high = (x * times).chunk(2, dim=1)
        return low, high.float()

    @op.portable
    def _(out, scheduling, gpu, **operands):
        launches.append(("portable", scheduling))

    yield halves, op, launches
    del declaration.DECLARED["halves"], declaration.KERNEL_OPS["halves"]


@pytest.fixture
def halves(declared):
    return declared[0]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_the_torch_schema_follows_the_signature(halves):
    assert str(torch.ops.graphpdl.halves.default._schema) == (
        "graphpdl::halves(Tensor x, Tensor(a!)? calls, SymInt times, bool pdl, int revision=0) "
        "-> (Tensor, Tensor)"
    )


def test_an_annotation_that_torch_cannot_trace_is_named():
    def odd(x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        return x

    with pytest.raises(TypeError, match=r"odd: sizes is annotated list\[int\]"):
        declaration.KernelOp().function(odd)


@pytest.mark.parametrize("how", [lambda f: f, pytest.param(compiled, marks=pytest.mark.slow)])
def test_several_results_come_back_or_go_to_out(halves, how):
    x, calls, out = bf16(3, 8), torch.zeros(()), torch.zeros(3, 4)
    low, high = how(lambda: halves(x, calls, times=2, out=(None, out)))()
    assert torch.equal(low, 2 * x[:, :4])
    assert high is out
    assert torch.equal(out, 2 * x[:, 4:].float())
    assert calls == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda op, x: op(x, tims=2),
        lambda op, x: op(x, None, 2),
        lambda op, x: op(x, x=x),
        lambda op, x: op(times=2),
    ],
)
def test_a_traced_call_that_does_not_fit_the_signature_is_refused(halves, call):
    torch.compiler.reset()
    with pytest.raises(TypeError, match="halves"):
        torch.compile(lambda x: call(halves, x), backend="eager")(bf16(3, 8))


def test_each_op_has_its_own_allowance_of_recompilations():
    assert len({id(op.__code__) for op in (gp.ops.add, gp.ops.rmsnorm, gp.ops.sample)}) == 3


def test_hopper_prefers_its_own_kernels_and_nothing_is_launched_for_no_rows(declared, monkeypatch):
    halves, op, launches = declared
    launches.clear()
    halves(meta(0, 8))
    halves(meta(3, 8), pdl=False)
    monkeypatch.setattr(op, "_parts", dict(op._parts))
    op.hopper(lambda out, scheduling, gpu, **operands: launches.append(("hopper", scheduling)))
    halves(meta(3, 8))
    assert launches == [("portable", Scheduling(pdl=False)), ("hopper", Scheduling())]


def test_other_cards_take_the_portable_kernels_or_else_the_reference(declared, monkeypatch):
    halves, op, launches = declared
    launches.clear()
    monkeypatch.setattr(op, "_parts", dict(op._parts))
    op.hopper(lambda out, scheduling, gpu, **operands: launches.append(("hopper", scheduling)))
    with steered({}, OTHERS["8.6"]), steered({}):  # As a tuned step is planned.
        halves(meta(3, 8))
        del op._parts["portable"]
        halves(meta(3, 8))
    assert launches == [("portable", Scheduling())]


def test_torch_sees_a_kernels_write_to_a_declared_argument(halves):
    x, calls, out = meta(3, 8), meta(), meta(3, 4)
    low, high = halves(x, calls, out=(out, None))
    assert (x._version, calls._version) == (0, 1)
    assert low is out
    assert (high.shape, high.dtype) == ((3, 4), torch.float32)


SHARED = torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (bf16(3, 4), "out is a Tensor; expected a tuple of 2"),
        ((None,), "out is a tuple of 1; expected a tuple of 2"),
        ((None, bf16(3, 4)), r"out\[1\] is bfloat16; convert it to float32"),
        ((SHARED.view(torch.bfloat16)[:, :4], SHARED), r"out\[0\] and out\[1\] share memory"),
    ],
)
def test_a_bad_out_is_named(halves, out, message):
    with pytest.raises(ArgumentError, match=f"^halves: {message}"):
        halves(bf16(3, 8), out=out)


TWO_RESULTS = """\
version: 1
dims: {tokens: [2]}
inputs: {x: {shape: [tokens, 8], dtype: bf16}}
state: {kept: {shape: [2, 4], dtype: fp32}, old: {shape: [2, 4], dtype: fp32}}
steps:
  - {op: halves, x: x, times: 2, out: [low, high]}
outputs: [low, high]
"""


@pytest.mark.parametrize("second", ["high", "kept"])
def test_a_step_names_each_result_or_gives_it_a_state(halves, tmp_path, second):
    pipe, x = load_text(tmp_path, TWO_RESULTS.replace("high", second)), bf16(2, 8)
    results = pipe(x=x)
    assert torch.equal(results["low"], 2 * x[:, :4])
    assert torch.equal(results[second], 2 * x[:, 4:].float())
    assert torch.equal(pipe.state["kept"], results[second]) == (second == "kept")


def test_results_that_lie_in_the_states_being_written_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("pair", lambda a, b: (a, b, b))
    step = "{op: pair, a: old, b: kept, out: [kept, old, low]}"
    text = edited("{op: halves, x: x, times: 2, out: [low, high]}", step, TWO_RESULTS)
    pipe = load_text(tmp_path, edited("[low, high]", "[low]", text))
    pipe.state["kept"].fill_(1)
    assert pipe(x=bf16(2, 8))["low"].all()
    assert pipe.state["old"].all()
    assert not pipe.state["kept"].any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("low", r"returned a tuple of \(Tensor, Tensor\); `out` needs one tensor"),
        ("[low, high, more]", "`out` needs 3 tensors"),
        ("[low, kept, high]", "out is a tuple of 3; expected a tuple of 2"),
        ("[low, low]", "give each result a name of its own"),
        ("[]", "out is"),
    ],
)
def test_a_step_with_the_wrong_names_is_refused_when_loading(halves, tmp_path, out, message):
    text = edited("outputs: [low, high]", "outputs: [x]", TWO_RESULTS)
    with pytest.raises(PipelineError, match=f":6: halves: .*{message}"):
        load_text(tmp_path, edited("[low, high]", out, text))
