from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cards import CARD
from support.ops import bf16
from support.pipelines import MLP, edited, load_text

import graphpdl as gp
from graphpdl.measure.tune import tune
from graphpdl.measure.tune.space import Space
from graphpdl.measure.tune.writer import save
from graphpdl.ops.dispatch import steered
from graphpdl.ops.linear import reference
from graphpdl.pipeline.loader import locate
from graphpdl.pipeline.pipeline import plan_of
from graphpdl.pipeline.rehearse import meta_like
from graphpdl.pipeline.tuning import Knob, Probe, Tuning, describe_weights
from graphpdl.runtime.device import H100
from graphpdl.runtime.jit.program import intercepting

SMALL = {"layers": 2, "hidden": 256, "width": 512, "vocab": 512, "heads": 4, "kv_heads": 2}


def space_of(pipe, bucket=1):
    weights = {name: meta_like(weight) for name, weight in pipe.weights.items()}
    return Space(Probe(plan_of(pipe), weights, bucket, H100))


def test_a_repeat_has_one_set_of_knobs_and_each_op_only_its_own():
    knobs = space_of(gp.load("llama", dims=SMALL, device="cpu")).knobs()
    assert len(set(knobs)) == len(knobs)
    assert {k.step for k in knobs} == {"embed", "qkv", "attention", "o", "gate_up", "down", "head"}
    assert {k.name for k in knobs if k.step == "attention"} == {"overlap_ratio", "pdl"}
    assert {k.name for k in knobs if k.step == "down"} == {
        *("overlap_ratio", "prefetch_ratio", "pdl"),
        *("tiling", "batch", "trigger", "early_in_flight", "in_flight"),
    }


def test_values_that_launch_the_same_are_tried_once():
    space, knob = space_of(gp.load("llama", dims=SMALL, device="cpu")), Knob("embed", "pdl")
    assert space.rivals(knob, {}) == [{knob: False}]
    assert space.rivals(knob, {knob: False}) == [{}]
    # The kernel knows four trigger points, and has the first by default.
    assert len(space.rivals(Knob("embed", "overlap_ratio"), {})) == 4


def test_a_ratio_displaces_the_trigger_that_it_would_hide(tmp_path):
    space, ratio = space_of(load_text(tmp_path, MLP)), Knob("h", "overlap_ratio")
    rivals = space.rivals(ratio, {Knob("h", "trigger"): "0 unissued"})
    assert {ratio: 0} in rivals
    assert all(len(rival) == 1 for rival in rivals)


def test_a_step_that_opts_out_of_pdl_is_left_so(tmp_path):
    knobs = space_of(load_text(tmp_path, edited("out: h}", "out: h, pdl: false}"))).knobs()
    assert [knob.step for knob in knobs if knob.name == "pdl"] == ["x"]


@pytest.mark.hopper
def test_a_decoder_takes_a_tuning_made_with_another_context(tmp_path, device, caplog):
    pipe = gp.load("llama", dims=SMALL | {"tokens": 1}, device=device)
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else H100.name
    weights = describe_weights(plan_of(pipe), pipe.weights)
    settings = {Knob("o", "pdl"): False, Knob("down", "trigger"): "0 unissued"}
    save(locate("llama")[0], tmp_path / "t.yaml", Tuning(gpu, 1, weights, settings))
    dims = SMALL | {"tokens": [1, 2], "context": 256}
    tuned = gp.Decoder(gp.load(tmp_path / "t.yaml", dims=dims, device=device))
    with gp.pdl(True):
        assert tuned.generate([[1]], 4) == gp.Decoder(pipe).generate([[1]], 4)
        edges = tuned.pipeline.graph().edges
    assert [edge.target.label for edge in edges if edge.kind == "plain"] == ["o.0", "o.1"]
    assert "tune it again" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rows"), [(1, 18000), (16, 9000)])
@pytest.mark.hopper
def test_every_launch_setting_on_offer_gives_the_right_values(tokens, rows):
    x, gain = bf16(tokens, 2048, device="cuda"), gp.Weight(bf16(2048, device="cuda"))
    weight = gp.Weight.quantize(bf16(rows, 2048, device="cuda") / 45)
    calls = []

    def run(settings):
        with steered(settings) as offered:
            return gp.ops.linear(x, weight, norm=gain), offered

    with intercepting(calls.append):
        cases = [{knob: value} for knob, values in run({})[1].items() for value in values[:6]]
        for case in cases:
            run(case)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda call: call.program.binary(), calls))
    exact = reference(x, weight, norm=gain).float()
    for case in cases:
        assert (run(case)[0] - exact).norm() / exact.norm() < 4e-3, case


@pytest.mark.gpu
def test_tuning_restores_the_flag_and_never_reports_a_loss(tmp_path):
    result = tune(load_text(tmp_path, MLP, "cuda"), 4, seconds=3)
    assert result.after_us <= result.before_us
    assert (result.tuning.gpu, result.tuning.bucket) == (CARD.title, 4)
    assert not gp.get_pdl()
