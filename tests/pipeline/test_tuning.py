import struct

import pytest
import torch
from support.ops import bf16
from support.pipelines import MLP, edited, load_text
from support.tuning import GPU, TUNED, launches_of

import graphpdl as gp
from graphpdl.errors import PipelineError
from graphpdl.pipeline import tuning
from graphpdl.runtime.device import Gpu


def notices(caplog):
    return [message for message in caplog.messages if "tune it again" in message]


def test_every_round_of_the_tuned_bucket_gets_the_settings(tmp_path, caplog):
    tuned, plain = load_text(tmp_path, TUNED), load_text(tmp_path, MLP)
    launches = launches_of(tuned, 4)
    assert launches[:2] == launches[2:]
    (program, _, pacing), (_, pdl, down_pacing) = launches[:2]
    assert "kFold = 2" in program.source
    assert "kFold = 2" not in launches_of(plain, 4)[0][0].source
    assert struct.unpack_from("6i", pacing)[4:] == (0, -1)
    assert (pdl, struct.unpack_from("6i", down_pacing)[0]) == (False, 0)
    assert launches_of(tuned, 1) == launches_of(plain, 1)
    assert not notices(caplog)


@pytest.mark.hopper
def test_the_graph_and_the_values_follow_the_file(tmp_path, device):
    tuned, plain = load_text(tmp_path, TUNED, device), load_text(tmp_path, MLP, device)
    x = bf16(3, 128, device=device)
    with gp.pdl(True):
        results = [tuned(x=x)["x"] for _ in range(3)]
        kinds = [[edge.kind for edge in tuned.graph(tokens=n).edges] for n in (1, 3)]
    assert kinds == [["programmatic"] * 3, ["plain", "programmatic", "plain"]]
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], plain(x=x)["x"], atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("split 1 fold 2 groups 1", "split 5 fold 3 groups 1", "tiling of 'h'"),
        ("tiling:", "warps:", "warps of 'h'"),
        ("      h:", "      gone:", "tiling of 'gone'"),
    ],
)
def test_a_stale_setting_costs_one_notice_and_no_other_setting(tmp_path, caplog, old, new, named):
    launches = launches_of(load_text(tmp_path, edited(old, new, TUNED)), 4)
    (notice,) = notices(caplog)
    assert named in notice
    assert launches[0][0] is launches_of(load_text(tmp_path, MLP), 4)[0][0]
    assert [pdl for _, pdl, _ in launches] == [True, False] * 2


@pytest.mark.parametrize(
    ("text", "dims", "why"),
    [
        (TUNED, {"width": 384}, "'gate_up.0' fp8 512x128, and here it is fp8 768x128"),
        (TUNED, {"tokens": [2, 8]}, "buckets [4] only"),
        (edited("- version: 1", "- version: 2\n    novel: [1]", TUNED), {}, "a later graphpdl"),
    ],
    ids=["weights", "bucket", "version"],
)
def test_a_tuning_that_does_not_fit_leaves_the_defaults(tmp_path, caplog, text, dims, why):
    tuned, plain = load_text(tmp_path, text, dims=dims), load_text(tmp_path, MLP, dims=dims)
    (notice,) = notices(caplog)
    assert why in notice
    assert launches_of(tuned, 4) == launches_of(plain, 4)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "lossless"])
def test_a_tuning_tells_apart_formats_whose_values_are_bytes(tmp_path, caplog, format):
    load_text(tmp_path, TUNED.replace("dtype: fp8", f"dtype: {format}"))
    assert f"and here it is {format} 512x128" in notices(caplog)[0]


def test_each_gpu_takes_its_own_tuning():
    tunings = [tuning.Tuning(name, 1, {}, {}) for name in ("A", "B")]
    fitting = [tuning._fitting(tunings, Gpu(name, (9, 0), 1, 1), {}, [1]) for name in "BC"]
    assert fitting[0][0] == {1: tunings[1]}
    assert fitting[1] == ({}, "was tuned on A and this is C")


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"prefers_portable": True}, "A (portable)"),
        ({"capability": (8, 6), "stands_in": True}, "A (as 8.6)"),
        ({"prefers_references": True}, "A (references)"),
    ],
)
def test_a_tuning_for_hoppers_kernels_does_not_fit_its_other_paths(change, title):
    gpu = Gpu(**{"name": "A", "capability": (9, 0), "sm_count": 1, "l2_bytes": 1} | change)
    found = tuning._fitting([tuning.Tuning("A", 1, {}, {})], gpu, {}, [1])
    assert found == ({}, f"was tuned on A and this is {title}")


def test_the_number_of_rounds_is_free(tmp_path, caplog):
    pipe = load_text(tmp_path, TUNED, dims={"layers": 3})
    assert [pdl for _, pdl, _ in launches_of(pipe, 4)] == [True, False] * 3
    assert not notices(caplog)


def test_no_tuning_lifts_a_steps_own_opt_out(tmp_path):
    text = edited("out: x}", "out: x, pdl: false}", edited("{pdl: false", "{pdl: true", TUNED))
    assert [pdl for _, pdl, _ in launches_of(load_text(tmp_path, text), 4)] == [True, False] * 2


def test_a_users_op_gets_its_tuned_ratio_in_that_bucket_alone(tmp_path):
    def scaled(x: torch.Tensor, overlap_ratio: float = 1.0):
        return x.new_full(x.shape, overlap_ratio + 0 * int(x.sum()))  # It needs real data.

    gp.register_op("tuning.scaled", scaled)
    text = f"""
        version: 1
        dims: {{tokens: [1, 4]}}
        inputs: {{x: {{shape: [tokens, 8], dtype: bf16}}}}
        steps: [{{op: tuning.scaled, x: x, out: y}}, {{op: tuning.scaled, x: x, out: y}}]
        outputs: [y]
        tuned:
          - {{version: 1, gpu: {GPU}, bucket: 4, weights: {{}},
             steps: {{y#2: {{overlap_ratio: 0.5}}}}}}
    """
    pipe = load_text(tmp_path, text)
    assert [pipe(x=bf16(rows, 8))["y"].mean() for rows in (1, 2, 4, 5)] == [1, 0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("prefetch_ratio: -1", "prefetch_ratio: 7", r"mlp.yaml:25: .*prefetch_ratio is 7"),
        ("prefetch_ratio", "prefetch_ration", "did you mean 'prefetch_ratio'"),
        ("bucket: 4", "bucket: four", "bucket is 'four'"),
    ],
)
def test_a_mistyped_tuning_names_its_line(tmp_path, old, new, message):
    with pytest.raises(PipelineError, match=message):
        load_text(tmp_path, edited(old, new, TUNED))
