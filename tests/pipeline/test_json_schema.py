import json

import pytest
import yaml
from support.pipelines import MLP, edited, load_text

import graphpdl as gp
from graphpdl.cli import main
from graphpdl.errors import PipelineError
from graphpdl.pipeline import registry
from graphpdl.pipeline.spec.json_schema import json_schema
from graphpdl.pipeline.tuning import Knob, Tuning
from graphpdl.runtime import shipped

Validator = pytest.importorskip("jsonschema").Draft7Validator


def problems(text):
    return [error.message for error in Validator(json_schema()).iter_errors(yaml.safe_load(text))]


def test_the_command_prints_a_valid_schema(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["schema"])
    printed = json.loads(capsys.readouterr().out)
    Validator.check_schema(printed)
    assert printed == json_schema()


@pytest.mark.parametrize(
    "path", (shipped.PIPELINES | shipped.BLOCKS).values(), ids=lambda path: path.stem
)
def test_a_shipped_file_validates(path):
    assert problems(path.read_text()) == []


TUNING = Tuning("H100", 1, {}, {Knob("h", "prefetch_ratio"): 0.5}).to_dict()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bf16", "Torch.BFloat16"),
        ("fp8", "AUTO"),
        ("fp8", "int4"),
        ("fp8", "MXFP4"),
        ("[x]", "x"),
        ("name: mlp", "state:"),
        ("residual: x", "residual: x, bias: null, pdl: false"),
        ("name: mlp", f"tuned: [{json.dumps(TUNING)}]"),
    ],
)
def test_what_the_reader_accepts_validates(tmp_path, old, new):
    load_text(tmp_path, edited(old, new))
    assert problems(edited(old, new)) == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("name:", "nmae:", "nmae"),
        ("op: linear", "op: liner", "liner"),
        ("residual:", "residul:", "residul"),
        ("residual: x", "top_k: 2", "top_k"),
        ("weight: down, ", "", "weight"),
        ("    weights:", "    wieghts:", "wieghts"),
        ("from:", "form:", "form"),
        ("dtype: bf16}", "dtype: bf16, from: a}", "from"),
        ("dtype: bf16}", "dtype: auto}", "auto"),
        ("dtype: bf16}", "dtype: int4}", "int4"),
        ("fp8", "fp88", "fp88"),
        ("version: 1", "version: 2", "2"),
    ],
)
def test_a_mistake_is_refused_by_both_the_schema_and_the_reader(tmp_path, old, new, named):
    assert any(named in problem for problem in problems(edited(old, new)))
    with pytest.raises(PipelineError):
        load_text(tmp_path, edited(old, new))


COMPOSED = """\
version: 1
extends: decoder
params: {kinds: [a, b]}
steps:
  - repeat: layers - 1
    start: 1
    steps:
      - {use: my/own.yaml, keys: [a, b], theta: {match: kinds, a: 1, b: hidden ** 0.5}}
      - match: kinds
        a: {use: mlp}
        b: [{op: rmsnorm, x: x, weight: w, eps: {match: kinds, a: 1, b: 2}}]
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("decoder", "decodr", "decodr"),
        ("use: mlp", "use: mpl", "mpl"),
        ("start:", "strat:", "strat"),
        ("eps: {match: kinds,", "eps: {", "match"),
        ("weight: w", "wieght: w", "wieght"),
        ("keys: [a, b]", "keys: [[a]]", "['a']"),
        ("extends: decoder", "takes: {a: 1}", "params"),
    ],
)
def test_the_keys_that_compose_are_validated(old, new, named):
    assert problems(COMPOSED) == []
    assert any(named in problem for problem in problems(edited(old, new, COMPOSED)))


def test_a_parameter_may_stand_for_a_shape_or_a_dtype():
    weights = "weights: {w: {shape: $shape, dtype: $dtype}}"
    assert not problems(f"version: 1\ntakes: {{shape: [1], dtype: fp8}}\n{weights}\nsteps: []")


def test_the_schema_follows_an_ops_signature(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    text = edited("outputs:", "  - {op: scale, x: x, by: 2, out: x}\noutputs:", MLP)
    assert problems(text)
    gp.register_op("scale", lambda x, by: x * by)
    assert not problems(text)
    gp.register_op("scale", lambda x, factor=1: x * factor)
    assert problems(text)
    gp.register_op("scale", lambda x, **options: x)
    assert not problems(text)
