"""Layers that differ, and computed scalars, seen through an op whose every call leaves a mark."""

import pytest
import torch
from support.pipelines import edited, load_text

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline import registry
from graphpdl.pipeline.pipeline import plan_of
from graphpdl.pipeline.tuning import steps_by_key

HEAD = """\
version: 1
dims: {layers: 7, dense: 3, hidden: 16}
params: {kinds: [local, local, global], marks: [1, 2], near: 5, scalar: 256, root: scalar ** -0.5}
config:
  kinds: layer_types
  marks: {from: marks, else: [3, 4]}
  scalar: {from: query_pre_attn_scalar, else: 4 * hidden}
inputs: {x: {shape: [1], dtype: fp32}}
outputs: [x]
"""
BY_VALUE = f"""{HEAD}\
steps:
  - repeat: layers
    steps:
      - {{op: append, x: x, digit: {{match: kinds, local: near, global: 9}}, out: x}}
"""
BY_STEP = f"""{HEAD}\
steps:
  - repeat: layers
    steps:
      - match: kinds
        local: {{op: append, x: x, digit: near, out: x}}
        global: [{{op: append, x: x, digit: 9, out: x}}]
"""
BY_PARAMETER = edited("op: append, x: x,", "use: append.yaml,", BY_VALUE).replace(", out: x", "")
BY_LIST = edited("{match: kinds, local: near, global: 9}", "marks", BY_VALUE)
TWO_RUNS = f"""{HEAD}\
steps:
  - repeat: min(dense, layers)
    weights: {{w: {{shape: [], dtype: fp32, from: mlp.$i}}}}
    steps: [{{op: append, x: x, digit: w, out: x}}]
  - repeat: max(layers - dense, 0)
    start: dense
    weights: {{w: {{shape: [], dtype: fp32, from: moe.$i}}}}
    steps: [{{op: append, x: x, digit: w, out: x}}]
"""
FIVE_TO_ONE = {"layer_types": ["local"] * 5 + ["global", "local"]}


@pytest.fixture(autouse=True)
def _ops(monkeypatch, tmp_path):
    def typed(x: torch.Tensor, digit: float) -> torch.Tensor:
        return 10 * x + digit

    monkeypatch.setattr(registry, "_registered", {})
    gp.register_op("append", lambda x, digit: 10 * x + getattr(digit, "data", digit))
    gp.register_op("typed", typed)
    (tmp_path / "append.yaml").write_text(
        "version: 1\ntakes: {digit: 0}\nsteps: {op: append, x: x, digit: $digit, out: x}"
    )


def result(pipe):
    return pipe(x=torch.zeros(1))["x"].item()


@pytest.mark.parametrize("text", [BY_VALUE, BY_STEP, BY_PARAMETER], ids=["value", "step", "block"])
def test_a_match_follows_the_configs_list_or_else_repeats_the_files(tmp_path, text):
    assert result(load_text(tmp_path, text, config=FIVE_TO_ONE)) == 5555595
    assert result(load_text(tmp_path, text, config=FIVE_TO_ONE, dims={"layers": 6})) == 555559
    assert result(load_text(tmp_path, text)) == 5595595
    assert result(load_text(tmp_path, text, dims={"layers": 0})) == 0


@pytest.mark.parametrize(
    ("marks", "expected"), [([7, 6, 5, 4, 3, 2, 1], 7654321), (None, 3434343), (8, 8888888)]
)
def test_a_list_gives_each_layer_its_item(tmp_path, marks, expected):
    assert result(load_text(tmp_path, BY_LIST, config=FIVE_TO_ONE | {"marks": marks})) == expected


def test_a_list_goes_by_the_layers_number_also_in_a_computed_param(tmp_path):
    text = edited("repeat: layers", "repeat: 3\n    start: 1", BY_LIST)
    assert result(load_text(tmp_path, text)) == 212
    text = edited(
        "near: 5",
        "near: 3 * marks",
        edited("append, x: x, digit: marks", "typed, x: x, digit: near", text),
    )
    assert result(load_text(tmp_path, text)) == 636


@pytest.mark.parametrize("given", [True, False], ids=["given", "default"])
def test_a_parameters_match_may_choose_a_size_a_key_or_the_ops_default(tmp_path, given):
    gp.register_op("summed", lambda x, w, times=1: 10 * x + times * w.data.sum())
    values = (
        "size: {match: kinds, local: 1, global: 2}, key: {match: kinds, local: a, global: b}, "
        "times: {match: marks, 1: null, 2: 2}"
    )
    (tmp_path / "summed.yaml").write_text(
        f"version: 1\ntakes: {{{'size: 1, key: a, times: 1' if given else values}}}\n"
        "weights: {w: {shape: [$size], dtype: fp32, from: $key.$i}}\n"
        "steps: {op: summed, x: x, w: w, times: $times, out: x}"
    )
    text = f"{HEAD}steps: {{repeat: 6, steps: {{use: summed.yaml, {values if given else ''}}}}}"
    weights = {f"{k}.{i}": torch.ones(n) * n for k, n in {"a": 1, "b": 2}.items() for i in range(6)}
    assert result(load_text(tmp_path, text, weights=weights)) == 124218


def test_parameters_that_match_by_one_subject_do_not_multiply(tmp_path):
    names = [f"p{number}" for number in range(24)]
    steps = ", ".join(f"{{op: append, x: y, digit: ${name}, out: x}}" for name in names)
    takes = ", ".join(f"{name}: 0" for name in names)
    (tmp_path / "many.yaml").write_text(
        f"version: 1\ntakes: {{{takes}}}\nsteps: [{{op: slice, x: x, out: y}}, {steps}]"
    )

    def using(subject):
        values = ", ".join(f"{name}: {{match: {subject(name)}, 1: 3, 2: 4}}" for name in names)
        return f"{HEAD}steps: {{repeat: 2, steps: {{use: many.yaml, {values}}}}}"

    assert result(load_text(tmp_path, using(lambda name: "marks"))) == 34
    with pytest.raises(PipelineError, match="limit of 200,000 values"):
        load_text(tmp_path, using(lambda name: name))


def test_a_match_goes_by_the_value_of_a_computed_param(tmp_path):
    text = edited("kinds, local: near, global: 9", "near, 0: 7, 1: 8", BY_VALUE)
    assert result(load_text(tmp_path, edited("near: 5", "near: marks % 2", text))) == 8787878


def test_a_name_may_be_a_state_in_one_kind_of_layer_and_a_result_in_another(tmp_path):
    (tmp_path / "held.yaml").write_text(
        "version: 1\nstate: {s: {shape: [1], dtype: fp32}}\n"
        "steps: {op: append, x: s, digit: 3, out: s}"
    )
    text = edited("{op: append, x: x, digit: near, out: x}", "{use: held.yaml}", BY_STEP)
    text = edited("x: x, digit: 9, out: x", "x: x, digit: 0, out: s", text)
    text += "      - {op: append, x: x, digit: s, out: x}\n"
    assert result(load_text(tmp_path, text, dims={"layers": 3})) == 660


def test_a_match_takes_flags_and_numbers_and_a_case_may_be_empty(tmp_path):
    text = BY_STEP.replace("local: {", "true: {").replace("global: [{", "0: []\n        # ")
    config = {"layer_types": [1, 0, True, False, 0, 0, 1]}
    assert result(load_text(tmp_path, text, config=config)) == 555


@pytest.mark.parametrize(("dense", "expected"), [(3, 1236543), (0, 9876543), (9, 1234567)])
def test_a_second_repeat_goes_on_where_the_first_ends(tmp_path, dense, expected):
    weights = {f"mlp.{i}": torch.tensor(i + 1.0) for i in range(7)}
    weights |= {f"moe.{i}": torch.tensor(9.0 - i) for i in range(7)}
    pipe = load_text(tmp_path, TWO_RUNS, dims={"dense": dense}, weights=weights)
    assert result(pipe) == expected
    assert list(pipe.weights) == [f"w.{i}" for i in range(7)]


def test_layers_share_the_tuning_of_the_steps_that_they_have_in_common(tmp_path):
    common = "      - {op: append, x: x, digit: 0, name: both, out: x}\n"
    pipe = load_text(tmp_path, BY_VALUE + common + common)
    assert list(steps_by_key(plan_of(pipe))) == ["x", "both", "both#2", "x#2"]


@pytest.mark.parametrize(
    ("digit", "scalar", "expected"),
    [
        ("hidden ** 0.5", None, 4),
        ("scalar ** -0.5", 16, 0.25),
        ("root", 16, 0.25),
        ("root", None, 0.125),
        ("1 / scalar", 0.5, 2),
        ("-root * near + 1.0 / hidden", 4, -2.4375),
    ],
)
def test_a_scalar_is_computed_from_the_config(tmp_path, digit, scalar, expected):
    text = f"{HEAD}steps: [{{op: typed, x: x, digit: {digit}, out: x}}]"
    config = FIVE_TO_ONE | {"query_pre_attn_scalar": scalar}
    assert result(load_text(tmp_path, text, config=config)) == expected


@pytest.mark.parametrize(
    ("written", "given"),
    [("near-scalar", "near-scalar"), ("near * 2", "near * 2"), ("root", "scalar ** -0.5")],
)
def test_text_for_a_parameter_without_annotation_stays_text(tmp_path, written, given):
    gp.register_op("length", lambda x, digit: x + len(digit))
    text = f"{HEAD}steps: [{{op: length, x: x, digit: {written}, out: x}}]"
    assert result(load_text(tmp_path, text)) == len(given)


@pytest.mark.parametrize(
    ("digit", "message"),
    [
        ("(0 - hidden) ** 0.5", "has no finite real value"),
        ("9 ** 9 ** 9 ** 9", "expected a number"),
        ("near * 1e308", "has no finite real value"),
        ("1 / (near - 5)", "divides by zero"),
        ("1 / hidden", "not a whole number"),
        ("scaler ** 2", "no dim or param 'scaler'; did you mean 'scalar'"),
        ("near.real", "expected a number, or"),
        ("loop", "param 'loop' depends on itself"),
        ("2 * word", "uses the param 'word', which is 'silu'; expected a number"),
        ("marks", "use it inside a repeat"),
    ],
)
def test_arithmetic_without_a_value_is_refused(tmp_path, digit, message):
    head = edited("near: 5", "near: 5, loop: loop + 1, word: silu", HEAD)
    with pytest.raises(PipelineError, match=rf"mlp.yaml:\d+: .*{message}"):
        load_text(tmp_path, f"{head}steps: [{{op: typed, x: x, digit: {digit}, out: x}}]")


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (["local"] * 6, ":13: .* 6 values do not reach layer 6"),
        ([], ":13: .* 0 values do not reach layer 0"),
        (["local", "chunked"] * 4, ":13: match: kinds is 'chunked' in layer 1, which has no cases"),
        ("local", ":5: config.json has layer_types = .* expected a list"),
        ([["local"]], ":5: config.json has layer_types = "),
    ],
)
def test_a_models_list_that_does_not_fit_is_refused(tmp_path, kinds, message):
    with pytest.raises(PipelineError, match=f"mlp.yaml{message}"):
        load_text(tmp_path, BY_STEP, config={"layer_types": kinds})


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (BY_STEP, "match: kinds", "match: kind", ":13: .* no param, dim or case; did you mean"),
        (BY_STEP, "global: [", "global:\n#", ":15: the case 'global' is empty; expected steps"),
        (BY_STEP, "layers: 7", "layers: 1000000000000", ":11: .* limit of 200,000 values"),
        (
            BY_LIST,
            "      - {op",
            "      - repeat: 2\n        steps:\n        - {op",
            "inside no other",
        ),
        (TWO_RUNS, "start: dense", "start: dense - 1", ":16: 'w.2' is declared twice"),
        (TWO_RUNS, "start: dense", "start: -1", ":15: start is -1; expected 0 or more"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, old, new, message):
    with pytest.raises(PipelineError, match=message):
        load_text(tmp_path, edited(old, new, text))


def test_otherwise_holds_only_beside_null(tmp_path):
    text = edited(
        "match: kinds, local: near, global: 9", "match: marks, null: 1, otherwise: 2", BY_VALUE
    )
    text = edited("marks: [1, 2]", "marks: [null, 0, 7]", text)
    calls = plan_of(load_text(tmp_path, text)).calls
    assert [call.step.scalars["digit"] for call in calls[:3]] == [1, 2, 2]
    with pytest.raises(PipelineError, match="marks is 0 in layer 1, which has no cases"):
        load_text(tmp_path, edited("null: 1,", "null: 1, 7: 3,", text))
