import pytest
import torch

import graphpdl as gp
from graphpdl.measure.traffic import Traffic
from graphpdl.runtime.launches import Launch

MB = 10**6


def test_a_weight_read_twice_counts_twice_but_is_held_once():
    first, second = gp.Weight(torch.ones(100)), gp.Weight(torch.ones(10))
    alias = gp.Weight(first.data, copy=False)
    launches = [Launch(None, None, True, (w,), w.nbytes, 0) for w in (first, second, alias)]
    assert Traffic.of(launches) == Traffic(weight_bytes=840, held_bytes=440)


@pytest.mark.parametrize(
    ("read", "held", "evicted", "words"),
    [
        (16, 16, 200, "200 MB of other data is read"),
        (0, 0, 200, "200 MB of other data is read"),
        (38, 600, 200, "200 MB of other data is read"),  # A few experts of many.
        (960, 16, 200, "reads again may come from L2"),
        (973, 973, 0, "at least 4 times the 50 MB of L2"),
    ],
)
def test_l2_is_cleared_unless_distinct_weights_flood_it(read, held, evicted, words):
    traffic = Traffic(read * MB, held * MB)
    assert traffic.eviction_bytes(50 * MB) == evicted * MB
    assert words in traffic.l2_in_words(50 * MB)
