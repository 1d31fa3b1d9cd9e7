"""What `gated_delta` refuses, and what it launches."""

import pytest
import torch
from support.gated_delta import Layer
from support.ops import meta
from support.resources import resources_of

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.runtime.launches import recording

FLOAT, INDEX = {"dtype": torch.float32}, {"dtype": torch.int64}


def arguments(rows=3, key_heads=2, heads=4, size=32, hidden=0):
    channels = (2 * key_heads + heads) * size
    given = {
        "qkvz": meta(rows, channels + heads * size),
        "ab": meta(rows, hidden or 2 * heads),
        "conv_state": meta(5, 4, channels),
        "state": meta(5, heads, size, size, **FLOAT),
        "positions": meta(rows, **INDEX),
        "slots": meta(rows, **INDEX),
        "conv": gp.Weight(meta(channels, 4)),
        "a_log": gp.Weight(meta(heads, **FLOAT)),
        "dt_bias": gp.Weight(meta(heads, **FLOAT)),
        "norm": gp.Weight(meta(size)),
    }
    if hidden:
        given["ab_weight"] = gp.Weight(meta(2 * heads, hidden))
        given["ab_norm"] = gp.Weight(meta(hidden))
    return given


def launches_of(given):
    with recording() as record:
        gp.ops.gated_delta(**given)
    return [launch.program for launch in record]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkvz": meta(3, 256)}, r"qkvz has shape \[3, 256\]; expected \[rows, 384\]"),
        ({"ab": meta(3, 4)}, r"ab has shape \[3, 4\]; expected \[3, 8\]"),
        ({"ab_norm": meta(8)}, "ab_norm is given without ab_weight"),
        ({"ab_weight": meta(8, 8)}, "hidden is a positive multiple of 16"),
        ({"ab": meta(3, 16), "ab_weight": meta(4, 16)}, r"ab_weight has shape \[4, 16\]"),
        ({"state": meta(5, 4, 32, 32)}, "state is bfloat16; convert it to float32"),
        ({"state": meta(4, 32, 32, **FLOAT)}, r"state has shape \[4, 32, 32\]"),
        ({"state": meta(5, 4, 24, 32, **FLOAT)}, "key size 24; expected a multiple of 16"),
        ({"state": meta(5, 4, 32, 256, **FLOAT)}, "value size 256; expected .* up to 128"),
        ({"state": meta(5, 4, 32, 32, **FLOAT).mT}, "state has strides .* each slot contiguous"),
        ({"state": meta(4, 32, 32, **FLOAT).expand(5, -1, -1, -1)}, "state is an expanded view"),
        ({"conv_state": meta(4, 4, 256)}, r"conv_state has shape \[4, 4, 256\]; expected \[5, "),
        ({"conv_state": meta(5, 256, 4)}, "a width of 2 to 4"),
        ({"conv_state": meta(5, 4, 320)}, "320 channels; .* a divisor of the state's 4 value"),
        ({"conv": meta(256, 3)}, r"conv has shape \[256, 3\]; expected \[256, 4\]"),
        ({"a_log": meta(4)}, "a_log is bfloat16; convert it to float32"),
        ({"slots": meta(2, **INDEX)}, r"expected \[3\], with one for each row of qkvz"),
        ({"query_starts": meta(2, **INDEX)}, r"expected \[1\], with one for each sequence"),
        ({"query_starts": meta(1, **INDEX)}, r"query_starts has shape \[1\]"),
        ({"positions": meta(3)}, "positions is bfloat16"),
        ({"eps": -1}, "eps is -1"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ArgumentError, match=f"^gated_delta: .*{message}"):
        gp.ops.gated_delta(**arguments() | change)


def test_the_two_states_must_be_apart():
    with torch.device("cpu"):
        given = arguments() | {"qkvz": torch.zeros(3, 384).bfloat16()}
        given["state"] = torch.zeros(5, 4, 32, 32)
    given["conv_state"] = given["state"].view(-1).view(torch.bfloat16)[:5120].view(5, 4, 256)
    with pytest.raises(ArgumentError, match="conv_state and state share memory"):
        gp.ops.gated_delta(**given)


@pytest.mark.parametrize("starts", [None, [0, 1, 2, 3]])
def test_a_shared_slot_is_refused_on_a_cpu_before_any_write(starts):
    layer = Layer("cpu")
    with pytest.raises(ArgumentError, match=r"several (rows|sequences) have the slot 1"):
        layer.call(*layer.inputs(3), [0, 0, 1], [0, 1, 1], starts)
    assert layer.conv_state.isnan().all()


def test_only_many_rows_take_a_launch_for_a_and_b():
    few, many = (launches_of(arguments(rows, hidden=64)) for rows in (32, 33))
    assert [program.name for program in few] == ["gated_delta"]
    assert [program.name for program in many] == ["quantize", "gemm", "gated_delta"]


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "hidden"), [(32, 4096), (48, 5120)])
def test_decode_leaves_room_for_a_cta_of_linear(heads, hidden):
    (program,) = launches_of(arguments(1, 16, heads, 128, hidden))
    registers, shared_bytes = resources_of(program.binary())
    assert 256 * registers + 16 * 32 * 72 <= 1 << 16
    assert shared_bytes <= 48 << 10
