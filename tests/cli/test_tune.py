import json

import pytest
from support.pipelines import MLP

from graphpdl.measure.tune.writer import tunings_in


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "mlp.yaml").write_text(f"# Mine.\n{MLP}")
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cpu"], "which do not run on cpu"),
        (["--budget", "0"], "budget is 0"),
        (["--budget", "nan"], "budget is nan"),
        (["--output", "absent/t.yaml"], "cannot be written"),
        (["--output", "."], "no writable file"),
    ],
)
def test_a_refusal_is_one_message_and_leaves_no_file(cli, source, options, message):
    status, out, err = cli("tune", source, *options)
    assert (status, out) == (2, "")
    assert message in err
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("name", ["run", "graph", "bench", "check"])
def test_precision_reaches_the_loader(cli, source, name):
    status, _, err = cli(name, source, "--precision", "fp4")
    assert status == 2
    assert "precision is 'fp4'" in err


@pytest.mark.gpu
def test_a_second_bucket_joins_the_first_and_commands_take_the_file(cli, source, caplog):
    for tokens in (1, 4):
        options = ["--dim", f"tokens={tokens}", "--budget", 1.5, "--json"]
        status, out, err = cli("tune", "mlp.yaml", *options)
        assert status == 0, err
        assert [each["bucket"] for each in json.loads(out)["buckets"]] == [tokens]
    tuned = source.with_name("mlp.tuned.yaml")
    assert source.read_text() == f"# Mine.\n{MLP}"
    assert tuned.read_text().startswith(source.read_text())
    assert [tuning.bucket for tuning in tunings_in(tuned)] == [4, 1]
    assert cli("run", tuned)[0] == 0
    assert "tune it again" not in caplog.text
