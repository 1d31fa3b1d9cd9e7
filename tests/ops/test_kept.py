"""Eager calls that repeat an earlier call's launches."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support.ops import LAYOUTS, bf16, meta
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.ops import dispatch, kept
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import DECLARED, KERNEL_OPS, KernelOp
from graphpdl.runtime import launches
from graphpdl.runtime.device import H100
from graphpdl.runtime.jit.program import Call, intercepting, pointee_of

KEEPING = [name for name, op in KERNEL_OPS.items() if op.keeps_launches]
WATCHERS = {
    "record": launches.recording,
    "choices": launches.noting_choices,
    "interceptor": lambda: intercepting(Call.launch),
    "tuning": lambda: dispatch.steered({}),
    "dispatch mode": lambda: FlopCounterMode(display=False),
}


class Subclass(torch.Tensor):
    pass


def key(*args, **kwargs):
    return kept.read_call(args, kwargs)[0]


def test_a_key_leaves_out_addresses_and_values():
    def arguments():
        return bf16(2, 32), gp.Weight.quantize(bf16(8, 32)), None, 0.5, "silu"

    (x, weight, *rest), others = arguments(), arguments()
    found, addresses = kept.read_call((x, weight, *rest), {})
    assert found == key(*others) == key(nn.Parameter(x), weight, *rest)
    assert addresses == [each.data_ptr() for each in (x, weight.data, weight.scales)]


def test_a_key_tells_apart_whatever_a_check_or_a_launch_looks_at():
    x, values = bf16(2, 32), bf16(2, 32).to(torch.float8_e4m3fn)
    tensors = [x, x.half(), x.view(1, 2, 32), x.view(4, 16), x[:1], x[:1].expand(2, 32), values]
    tensors += [values.view(torch.float8_e5m2), *(lay_out(x) for lay_out in LAYOUTS.values())]
    weights = [gp.Weight(x), gp.Weight(values)]
    weights += [gp.Weight(values, torch.ones(shape)) for shape in [(1,), (2,), (2, 1)]]
    constants = [None, False, True, 0, 1, -1, 0.0, -0.0, 1.0, 1e-6, "", "gelu", "gelu\0", "geglu"]
    keys = [key(value) for value in (*tensors, *weights, *constants)]
    keys += [key(), key(x, x), key(x, x.clone()), key(bias=x), key(norm=x), key("norm", x)]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bf16(4).as_subclass(Subclass),
        lambda: type("Own", (gp.Weight,), {})(bf16(4)),
        lambda: bf16(4).to_sparse(),
        lambda: meta(4),
        lambda: bf16(0),
        lambda: (bf16(4), None),
        lambda: type("Number", (float,), {})(1),
        lambda: 2**64,
        lambda: "\udc80",
    ],
)
def test_an_unusual_argument_has_no_key(make):
    assert kept.read_call((make(),), {}) is kept.read_call((), {"x": make()}) is None


def test_an_op_that_writes_its_arguments_cannot_keep_launches():
    with pytest.raises(TypeError, match="writes its arguments"):
        KernelOp(writes=["cache"], keeps_launches=True)


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_call_that_something_watches_is_not_even_read(watcher, monkeypatch):
    read = []
    monkeypatch.setattr(kept, "read_call", lambda *call: read.append(call))
    with WATCHERS[watcher]():
        gp.ops.rmsnorm(bf16(2, 64), bf16(64))
    assert not read
    gp.ops.rmsnorm(bf16(2, 64), bf16(64))
    assert len(read) == 1


class TestARecipe:
    """Hopper's launches are worked out for tensors on the CPU, and not made."""

    @pytest.fixture(autouse=True)
    def _rehearsed(self, monkeypatch):
        monkeypatch.setattr(dispatch, "runs_kernels", lambda _: True)
        monkeypatch.setattr(dispatch, "gpu_of", lambda _: H100)
        monkeypatch.setattr(Call, "launch", lambda _: None)

    def observed(self, function, **arguments):
        addresses = kept.read_call((), arguments)[1]
        return *kept.observe(lambda: function(**arguments), addresses), addresses

    def without_addresses(self, recipe):
        def constant(argument):
            if (tensor := pointee_of(argument)) is None:
                return getattr(argument, "part", argument)
            return tensor.shape, tensor.stride(), getattr(argument, "box_rows", None)

        return [
            (call.program, call.geometry, call.pdl, slots, list(map(constant, call.arguments)))
            for call, slots in recipe.launches
        ]

    @pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
    @pytest.mark.parametrize("name", KEEPING)
    def test_is_the_same_for_calls_with_one_key(self, name, mode):
        for first, second in zip(*map(KERNEL_OPS[name].example_calls, ["cpu"] * 2), strict=True):
            assert key(**first) == key(**second)
            with mode():
                _, recipe, _ = self.observed(DECLARED[name], **first)
            result, other, _ = self.observed(DECLARED[name], **second)
            assert self.without_addresses(recipe) == self.without_addresses(other)
            new = recipe.allocations[0]()
            assert (new.shape, new.dtype, new.is_inference()) == (result.shape, result.dtype, False)

    def test_numbers_the_arguments_then_the_result_then_the_scratch(self):
        x, weight = bf16(2, 20, 64).requires_grad_(), gp.Weight.quantize(bf16(72, 64))
        _, recipe, _ = self.observed(gp.ops.linear, x=x, weight=weight)
        quantize, gemm = (
            {call.program.parameter_names[slot.parameter]: slot[1:] for slot in slots}
            for call, slots in recipe.launches
        )
        assert quantize["x"] == (0, False)
        assert (quantize["values"], quantize["scales"]) == ((4, False), (5, False))
        assert gemm == {
            **{"weight": (1, True), "scales": (2, False), "y": (3, False)},
            **{"x": (4, True), "x_scales": (5, False)},
        }
        assert [make().nbytes for make in recipe.allocations] == [40 * 72 * 2, 40 * 64, 40 * 4]

    @pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
    def test_is_refused_for_a_call_that_does_more_than_launch(self, mode):
        x, gain, stray = bf16(4, 64), bf16(64), bf16(64)
        rmsnorm = gp.ops.rmsnorm
        more = {
            "copies": lambda x, gain: rmsnorm(LAYOUTS["every other"](x), gain),
            "reshapes by a copy": lambda x, gain: rmsnorm(x.view(2, 2, 64).transpose(0, 1), gain),
            "writes to out": lambda x, gain: rmsnorm(x, gain, out=x),
            "changes its result": lambda x, gain: rmsnorm(x, gain).neg_(),
            "returns a part": lambda x, gain: rmsnorm(x, gain)[:2],
            "returns two": lambda x, gain: (rmsnorm(x, gain), x),
            "reads a value": lambda x, gain: rmsnorm(x, gain, abs(x[0, 0].item())),
            "starts further in": lambda x, gain: rmsnorm(x[1:], gain),
            "uses other memory": lambda x, gain: rmsnorm(x, stray),
            "launches nothing": lambda x, gain: x.new_empty(4),
        }
        with mode():
            assert self.observed(rmsnorm, x=x, weight=gain)[1]
            assert not [name for name in more if self.observed(more[name], x=x, gain=gain)[1]]


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def checked(self, monkeypatch):
        """The ops whose checks have run."""
        names, start = [], Checks.__init__
        monkeypatch.setattr(kept, "_kept", {})
        monkeypatch.setattr(Checks, "__init__", lambda c, op: names.append(op) or start(c, op))
        return names

    def operands(self):
        return bf16(3, 64, device="cuda"), gp.Weight(bf16(72, 64, device="cuda"))

    @pytest.mark.parametrize(
        ("name", "examples"), [("linear", (0, 1, 3, 5)), ("rmsnorm", (0, 3)), ("moe", (0,))]
    )
    def test_a_repeat_on_other_memory_gives_a_checked_calls_bits(self, name, examples, checked):
        op = DECLARED[name]
        first, second = (KERNEL_OPS[name].example_calls("cuda") for _ in range(2))
        for index in examples:
            with torch.inference_mode():
                op(**first[index])
            expected = op.__wrapped__(**second[index])
            checked.clear()
            for flag in (False, True):
                with gp.pdl(flag):
                    found = op(**second[index])
                assert not checked, f"example {index} was not kept"
                assert torch.equal(found, expected), f"example {index} with pdl={flag}"
                assert not found.is_inference()

    def test_nothing_is_kept_alive_and_freed_memory_is_read_anew(self):
        for _ in range(4):
            x, weight = self.operands()
            result = gp.ops.linear(x, weight)
            assert torch.equal(result, gp.ops.linear.__wrapped__(x, weight))
            references = [weakref.ref(each) for each in (x, weight, weight.data, result)]
            del x, weight, result
            assert [each() for each in references] == [None] * 4

    def test_errors_are_raised_after_a_good_call(self):
        x, weight = self.operands()
        gp.ops.linear(x, weight, pdl=True)
        for bad, pdl, message in [
            (x.half(), True, "float16"),
            (x.cpu(), True, "move them to one device"),
            (x.view(4, 48), True, "48 columns"),
            (x, 1, "True or False"),
        ] * 2:
            with pytest.raises(ArgumentError, match=message):
                gp.ops.linear(bad, weight, pdl=pdl)

    def test_other_layouts_and_out_give_the_same_bits(self):
        _, weight = self.operands()
        for _ in range(2):
            x = bf16(3, 64, device="cuda")
            expected = gp.ops.linear(x, weight)
            for name, lay_out in LAYOUTS.items():
                assert torch.equal(gp.ops.linear(lay_out(x), weight), expected), name
            out = torch.zeros_like(expected)
            assert gp.ops.linear(x, weight, out=out) is out
            assert torch.equal(out, expected)

    def test_each_thread_launches_on_its_own_stream(self):
        def work(pair):
            x, weight = pair
            with torch.cuda.stream(torch.cuda.Stream()):
                late = torch.zeros_like(x)
                torch.cuda._sleep(10_000_000)
                late.copy_(x)
                return [gp.ops.linear(late, weight) for _ in range(20)][-1].cpu()

        pairs = [self.operands() for _ in range(4)]
        expected = [gp.ops.linear.__wrapped__(*pair).cpu() for pair in pairs]
        with ThreadPoolExecutor(4) as pool:
            assert all(map(torch.equal, pool.map(work, pairs), expected))

    def test_a_capture_and_a_record_check_again(self, checked):
        x, weight = self.operands()
        expected = gp.ops.linear(x, weight)
        with launches.recording() as record:
            gp.ops.linear(x, weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = gp.ops.linear(x, weight)
        graph.replay()
        assert (len(record), checked) == (1, ["linear"] * 3)
        assert torch.equal(result, expected)

    def test_only_so_many_calls_are_kept(self, monkeypatch):
        monkeypatch.setattr(kept, "MOST_KEPT", 3)
        x, weight = self.operands()
        for eps in range(10):
            gp.ops.linear(x, weight, eps=eps)
            assert 1 <= len(kept._kept) <= 3
