"""`use` and `extends`: what they mean, where their errors point, and what bounds them."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.ops import bf16
from support.pipelines import MLP, RELEASED_LLAMA, edited

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline.loader import read_plan
from graphpdl.pipeline.tuning import steps_by_key
from graphpdl.runtime.ranks import ALONE, Ranks
from graphpdl.runtime.shipped import MODELS

BLOCK = """\
version: 1
takes: {width: required, eps: null, module: layers.$i}
weights:
  gain: {shape: [hidden], dtype: bf16, from: $module.norm}
  gate_up: {shape: [2 * $width, hidden], dtype: fp8, from: [$module.gate, $module.up]}
  down: {shape: [hidden, $width], dtype: fp8, from: $module.down}
steps:
  - {op: linear, x: x, norm: gain, eps: $eps, weight: gate_up, activation: swiglu, out: h}
  - {op: linear, x: h, weight: down, residual: x, out: x}
"""
BASE = """\
version: 1
name: base
dims: {tokens: [1, 4], hidden: 64, layers: 2}
params: {tiny: 1}
inputs:
  x: {shape: [tokens, hidden], dtype: bf16}
outputs: [x]
"""
MAIN = """\
version: 1
extends: parts/base.yaml
dims: {hidden: 128}
params: {tiny: 1e-5}
steps:
  - repeat: layers
    steps:
      - use: parts/mlp.yaml
        width: hidden + 128
        eps: tiny
"""
FILES = {"main.yaml": MAIN, "parts/mlp.yaml": BLOCK, "parts/base.yaml": BASE, "flat.yaml": MLP}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("parts")
    for name, text in FILES.items():
        Path(name).write_text(text)


def edit(name, old, new):
    Path(name).write_text(edited(old, new, Path(name).read_text()))


def plan(pipeline="main.yaml", ranks=ALONE):
    return read_plan(pipeline, None, None, None, ranks)[1]


def meaning(plan):
    """With a bf16 KV cache."""
    tensors = plan.spec.inputs | plan.weights | plan.state
    calls = [(c.label, c.step.op.name, c.tensors, c.step.scalars, c.outs) for c in plan.calls]
    tensors |= {name: replace(one, auto=False, keys=()) for name, one in plan.state.items()}
    declared = {name: replace(one, place=None) for name, one in tensors.items()}
    return declared, calls, list(steps_by_key(plan)), plan.spec.outputs


def refusal(pipeline="main.yaml"):
    start = time.process_time()
    with pytest.raises(PipelineError) as caught:
        gp.load(pipeline, device="cpu")
    assert time.process_time() - start < 10
    return str(caught.value)


def chain(length, step):
    """Blocks that each have `step`, in which NEXT names the one after."""
    for n in range(length):
        Path(f"b{n}.yaml").write_text(f"version: 1\n{step}".replace("NEXT", f"b{n + 1}.yaml"))
    takes, name = ("takes: {a: 1}\n", "name: $a, ") if "takes" in step else ("", "")
    last = f"version: 1\n{takes}steps: {{op: slice, {name}x: x, out: x}}"
    Path(f"b{length}.yaml").write_text(last)
    Path("main.yaml").write_text(f"{BASE}steps: [use: b0.yaml]")


@pytest.mark.parametrize("step", ["op: slice, x: x", "use: b1.yaml"])
def test_a_mistyped_key_is_named_where_it_stands_and_not_where_its_value_does(step):
    chain(1, f"takes: {{a: 1}}\nsteps: [{{{step}, typo: $a}}]")
    Path("main.yaml").write_text(f"{BASE}steps: [{{use: b0.yaml, a: 2}}]")
    assert refusal().startswith("b0.yaml:3: ")


def test_a_composed_pipeline_is_the_one_written_out():
    assert meaning(plan()) == meaning(plan("flat.yaml"))
    x = bf16(3, 128) * 0.003  # Small enough for eps to matter.
    composed, flat = (gp.load(name, device="cpu") for name in ("main.yaml", "flat.yaml"))
    assert torch.equal(composed(x=x)["x"], flat(x=x)["x"])
    assert composed.name == "main"


@pytest.mark.parametrize("ranks", [Ranks(0, 1), Ranks(1, 2)])
def test_the_released_llama_still_loads_and_is_the_shipped_one(ranks):
    old, new = plan(RELEASED_LLAMA, ranks), plan("llama", ranks)
    assert meaning(new) == meaning(old)
    assert (new.spec.dims, new.spec.params) == (old.spec.dims, old.spec.params)


@pytest.mark.parametrize("name", MODELS)
def test_a_shipped_model_may_be_copied_or_extended(name):
    Path("copy.yaml").write_text(MODELS[name].read_text())
    Path(f"{name}.yaml").write_text(f"version: 1\nextends: {name}\ndims: {{layers: 1}}")
    assert meaning(plan("copy.yaml")) == meaning(plan(name))
    assert meaning(plan(f"{name}.yaml")) == meaning(read_plan(name, {"layers": 1}, None, None)[1])


@pytest.mark.parametrize("eps", ["", "eps: null"])
def test_a_null_parameter_leaves_its_key_out(eps):
    edit("main.yaml", "eps: tiny", eps)
    assert plan().calls[0].step.scalars == {"activation": "swiglu"}


def test_parameters_name_weights_and_pass_from_block_to_block():
    Path("parts/norm.yaml").write_text(
        "version: 1\ntakes: {of: required, eps: 0.5}\n"
        "weights:\n  ${of}_gain: {shape: [hidden], dtype: bf16, from: $of.weight}\n"
        "steps: [{op: rmsnorm, x: x, weight: '${of}_gain', eps: $eps, out: x}]"
    )
    Path("parts/pair.yaml").write_text(
        "version: 1\ntakes: {eps: null}\n"
        "steps: [{use: norm.yaml, of: pre}, {use: ./norm.yaml, of: post, eps: $eps}]"
    )
    Path("main.yaml").write_text(f"{BASE}steps: [use: parts/pair.yaml]")
    assert {name: w.keys for name, w in plan().weights.items()} == {
        "pre_gain": ("pre.weight",),
        "post_gain": ("post.weight",),
    }
    assert [call.step.scalars for call in plan().calls] == [{"eps": 0.5}, {}]


def test_paths_start_at_the_file_itself_whatever_the_folder_or_link(tmp_path):
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    os.symlink(tmp_path / "main.yaml", "link.yaml")
    assert (
        meaning(plan("link.yaml")) == meaning(plan("../main.yaml")) == meaning(plan("../flat.yaml"))
    )


MLP_AT, BASE_AT = "parts/mlp.yaml", "parts/base.yaml"


@pytest.mark.parametrize(
    ("file", "old", "new", "where", "message"),
    [
        ("main.yaml", " eps:", " esp:", 10, "has no parameter 'esp'; did you mean 'eps'?"),
        ("main.yaml", "eps: tiny", "eps: tinny", 10, "eps is 'tinny', which is no number"),
        ("main.yaml", "eps: tiny", "eps: {use: mlp}", 10, "a list of values or a `match`"),
        ("main.yaml", "hidden + 128", "[1]", 9, "$width in '2 * $width' is a list"),
        ("main.yaml", "hidden + 128", "null", 9, "expected a single value, not null"),
        ("main.yaml", "        width: hidden + 128\n", "", 8, "needs the parameter 'width'"),
        ("main.yaml", "parts/mlp.yaml", "mpl", 8, "is shipped; did you mean 'mlp'?"),
        ("main.yaml", "parts/mlp.yaml", "mlp.yaml", 8, "mlp.yaml cannot be read: No such file"),
        ("main.yaml", "parts/mlp.yaml", '"a\\0.yaml"', 8, "without control characters"),
        ("main.yaml", "use:", "uses:", 8, "did you mean 'use' where it says 'uses'?"),
        ("main.yaml", "{tiny:", "{tiny: 1, tyni:", 4, "param 'tyni' is never used"),
        ("main.yaml", "{hidden:", "{hiden:", 3, "base's; did you mean 'hidden'?"),
        (MLP_AT, "x: h,", "x: x,", 9, "linear: x has 128 columns but weight 'down' expects 256"),
        (MLP_AT, "eps: $eps, ", "", 2, "parameter 'eps' is never used"),
        (MLP_AT, "$eps", "$esp", 8, "`takes` has no parameter 'esp'; did you mean 'eps'?"),
        (MLP_AT, "takes: {", "takes: {i: 1, ", 2, "other than i, e"),
        (MLP_AT, "takes:", "dims:", 2, "has no key 'dims'"),
        (MLP_AT, "version: 1", "version: 2", 1, "expected 1"),
        (MLP_AT, "  gain:", "\tgain:", 4, "a tab indents this line"),
        (BASE_AT, "bf16", "bf61", 6, "did you mean 'bf16'?"),
        (BASE_AT, "params:", "prams:", 4, "did you mean 'params'?"),
    ],
)
def test_a_mistake_names_its_own_file_and_line_and_where_that_was_used(
    file, old, new, where, message
):
    edit(file, old, new)
    found = refusal()
    assert found.startswith(f"{file}:{where}: ")
    assert message in found
    used = {MLP_AT: "main.yaml:8)", BASE_AT: "main.yaml:2)"}.get(file, "")
    assert found.partition(" (used from ")[2] == used


def test_an_error_in_a_shipped_block_leads_back_to_the_users_file():
    Path("own.yaml").write_text("version: 1\nextends: qwen3\nparams: {theta: high}")
    found = refusal("own.yaml")
    assert found.startswith("blocks/attention.yaml:")
    assert found.endswith("(used from models/qwen3.yaml:22, from own.yaml:2)")


@pytest.mark.parametrize(
    "name", ["mlp.yaml", "../main.yaml", "soft.yaml", "hard.yaml", "up/mlp.yaml"]
)
def test_a_file_that_leads_back_to_itself_is_refused(name):
    Path(MLP_AT).write_text(f"{BLOCK}  - {{use: {name}, width: 1}}")
    os.symlink("mlp.yaml", "parts/soft.yaml")
    os.link(MLP_AT, "parts/hard.yaml")
    os.symlink(".", "parts/up")
    assert "leads back to itself (main.yaml -> parts/mlp.yaml -> " in refusal()


def test_bases_that_extend_each_other_are_refused():
    edit(BASE_AT, "name: base", "extends: ../main.yaml")
    assert "(main.yaml -> parts/base.yaml -> main.yaml)" in refusal()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda to: os.symlink(os.devnull, to)])
def test_what_is_no_regular_file_is_not_opened(make):
    os.remove(MLP_AT)
    make(MLP_AT)
    assert refusal().startswith("main.yaml:8: use: parts/mlp.yaml is empty or no regular file")


def test_a_pipeline_from_a_pipe_names_no_file_by_its_path():
    reader, writer = os.pipe()
    with open(reader):
        with open(writer, "w") as stream:
            stream.write(MAIN)
        assert "can name only shipped files" in refusal(f"/dev/fd/{reader}")


@pytest.mark.parametrize(
    ("length", "step", "message"),
    [
        (40, "steps: [use: NEXT]", "limit of 32 levels"),
        (3, f"steps: [use: NEXT]\n#{'.' * 400_000}", "1 MiB in all"),
        pytest.param(30, "steps: [use: NEXT, use: NEXT]", "200,000 values", marks=pytest.mark.slow),
        (30, "takes: {a: a}\nsteps: [{use: NEXT, a: $a$a$a$a$a$a$a$a}]", "200,000 values"),
        (14, "takes: {a: 1}\nsteps: [{use: NEXT, a: {match: 1, 1: $a, 2: $a}}]", "200,000 values"),
    ],
    ids=["depth", "bytes", "steps", "text", "values"],
)
def test_blocks_past_a_limit_are_refused_soon(length, step, message):
    chain(length, step)
    assert message in refusal()


def test_no_more_than_64_files_are_read():
    chain(64, "extends: NEXT")
    Path("b64.yaml").write_text(f"{BASE}steps: {{op: slice, x: x, out: x}}")
    Path("main.yaml").write_text("version: 1\nextends: b1.yaml")
    assert len(plan().calls) == 1
    edit("main.yaml", "b1", "b0")
    assert "limit of 64 files" in refusal()


@pytest.mark.slow
@settings(
    derandomize=True,
    max_examples=400,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    file=st.sampled_from(["main.yaml", MLP_AT, BASE_AT]),
    share=st.floats(0, 1),
    length=st.integers(0, 12),
    new=st.sampled_from([*"[]{}:,-*'\n0$", "", "null", "[]", "{}", "$eps", "match", "use"]),
)
def test_damaged_files_load_or_are_refused_in_our_words(file, share, length, new):
    start = int(share * len(text := FILES[file]))
    Path(file).write_text(text[:start] + new + text[start + length :])
    try:
        plan()
    except PipelineError as error:
        message = str(error)
    else:
        return
    finally:
        Path(file).write_text(text)
    assert message.startswith(("main.yaml", "parts/"))
