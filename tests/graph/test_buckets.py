import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphpdl.errors import ArgumentError
from graphpdl.graph.buckets import Padding


@settings(derandomize=True, max_examples=50)
@given(st.sets(st.integers(1, 40), min_size=1), st.integers(0, 50))
def test_a_call_gets_the_smallest_bucket_that_holds_it(buckets, rows):
    layout = Padding(tuple(sorted(buckets)), None, {}, {}).layout(["x"], [(rows, 3)])
    assert layout.shapes == ((min((b for b in buckets if b >= rows), default=rows), 3),)
    assert layout.oversized == (rows > max(buckets))


def test_only_batched_tensors_with_a_first_dimension_get_rows():
    padding = Padding((4,), frozenset({"x", "scalar"}), {"x": -1}, {"table": {-1: 8}})
    layout = padding.layout(["x", "scalar", "table"], [(3,), (), (7, 2)])
    assert layout.shapes == ((4,), (), (7, 8))
    assert layout.fills == (-1, 0, 0)


@pytest.mark.parametrize(
    ("pad_to", "shapes", "words"),
    [
        ({}, [(3, 2), (5, 2)], "'x' has 3 rows but 'y' has 5.*batched="),
        ({"y": {1: 4}}, [(3, 2), (3, 5)], "'y' has size 5 in dimension 1; expected at most 4"),
        ({"y": {2: 4}}, [(3, 2), (3, 2)], "dimension 2 of 'y'"),
        ({"y": {0: 4}}, [(3, 2), (3, 2)], "both buckets and pad_to"),
    ],
)
def test_shapes_that_cannot_be_padded_are_refused(pad_to, shapes, words):
    with pytest.raises(ArgumentError, match=words):
        Padding((8,), None, {}, pad_to).layout(["x", "y"], shapes)
