import json

import pytest
from support.results import point

from graphpdl.errors import ArgumentError
from graphpdl.measure.regression import compare, read_baseline


@pytest.mark.parametrize(
    ("now", "regressed"),
    [
        (point(programmatic=101.9), []),
        (point(programmatic=102.1), ["programmatic"]),
        (point(programmatic=105, spread=5), []),
        (point(programmatic=106, spread=5), ["programmatic"]),
        (point(plain=130, programmatic=50), ["plain"]),
    ],
)
def test_a_regression_is_beyond_both_the_tolerance_and_the_noise(now, regressed):
    assert [c.mode for c in compare([now], [point()], 0.02) if c.regressed] == regressed


def test_points_are_matched_by_their_dims():
    changes = compare([point(1), point(4, 220, 200)], [point(4, 210, 190), point(8)], 0.02)
    assert [(c.saved_us, c.median_us) for c in changes] == [(210, 220), (190, 200)]
    assert "+5.3%, with +2.0% allowed): REGRESSED" in str(changes[1])


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (point(gpu="Other"), "GPU was Test card and is Other"),
        (point(2), "tokens was 1 and is 2"),
        (point() | {"precision": "bf16"}, "precision was auto and is bf16"),
    ],
)
def test_a_baseline_of_something_else_never_passes(now, message):
    with pytest.raises(ArgumentError, match=message):
        compare([now], [point()], 0.02)


def test_a_single_result_and_a_sweep_are_both_baselines(tmp_path):
    for document in (point(), {"sweep": "tokens", "points": [point()]}):
        (path := tmp_path / "saved.json").write_text(json.dumps(document))
        assert read_baseline(path) == [point()]


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"replayed": false}', '{"points": []}', json.dumps(point(plain=float("nan")))],
)
def test_a_file_without_times_is_refused(tmp_path, text):
    (path := tmp_path / "saved.json").write_text(text)
    with pytest.raises(ArgumentError, match="bench --save"):
        read_baseline(path)
