import weakref

import pytest
import torch
from support.ops import bf16

import graphpdl as gp
from graphpdl.errors import ArgumentError
from graphpdl.ops import library
from graphpdl.ops.checks import Checks
from graphpdl.ops.declaration import DECLARED, KERNEL_OPS
from graphpdl.runtime.launches import recording
from graphpdl.runtime.torch_private import tree_leaves


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def block(x, gain, weight):
    h = gp.ops.rmsnorm(x, gain, 1e-5)
    return gp.ops.linear(h, weight, norm=gain, activation="swiglu", residual=x, overlap_ratio=0)


def operands(device):
    gain = gp.Weight(bf16(128, device=device))
    return bf16(2, 128, device=device), gain, gp.Weight.quantize(bf16(256, 128, device=device))


@pytest.fixture
def weights_seen(monkeypatch):
    """The weights that a compiled graph hands to `rmsnorm`."""
    seen = []

    def spy(self, name, value, **options):
        seen.append(value)
        return check_weight(self, name, value, **options)

    check_weight = Checks.weight
    monkeypatch.setattr(Checks, "weight", spy)
    return gp.ops.rmsnorm, seen


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL_OPS)
def test_compiled_examples_give_and_write_the_bits_of_eager_ones(device, name):
    def results(function):
        torch.manual_seed(0)
        calls = KERNEL_OPS[name].example_calls(device)
        written = [call.get(key) for call in calls for key in KERNEL_OPS[name].writes]
        return function(calls), written

    def call_all(calls):
        return [DECLARED[name](**arguments) for arguments in calls]

    torch.testing.assert_close(results(compiled(call_all)), results(call_all), rtol=0, atol=0)


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_a_declared_result_has_the_form_of_the_references(name):
    def forms(device):
        results = [DECLARED[name](**call) for call in KERNEL_OPS[name].example_calls(device)]
        return [(each.shape, each.dtype) for each in tree_leaves(results)]

    assert forms("meta") == forms("cpu") != []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_give_the_bits_of_eager_ones(device, backend):
    arguments = operands(device)
    assert torch.equal(compiled(block, backend)(*arguments), block(*arguments))


@pytest.mark.slow
def test_one_compilation_serves_other_weights_and_token_counts():
    function = compiled(block, dynamic=True)
    function(bf16(7, 128), *operands("cpu")[1:])
    _, gain, weight = operands("cpu")
    x = bf16(5, 128)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(x, gain, weight), block(x, gain, weight))


def test_a_compiled_call_sees_an_updated_weight():
    x, gain, weight = operands("cpu")
    function = compiled(block)
    before = function(x, gain, weight)
    weight.copy_(bf16(256, 128))
    assert torch.equal(function(x, gain, weight), block(x, gain, weight))
    assert not torch.equal(function(x, gain, weight), before)


def test_a_compiled_call_writes_out():
    x, gain, _ = operands("cpu")
    out = torch.zeros_like(x)
    assert compiled(lambda: gp.ops.rmsnorm(x, gain, out=out))() is out
    assert torch.equal(out, gp.ops.rmsnorm(x, gain))


def test_a_compiled_call_still_checks_its_arguments():
    _, _, weight = operands("cpu")
    with pytest.raises(ArgumentError, match="64 columns but weight expects 128"):
        compiled(lambda x: gp.ops.linear(x, weight))(bf16(2, 64))


def test_only_a_weight_reaches_the_op_as_a_weight(weights_seen):
    rmsnorm, seen = weights_seen
    x, gain, _ = operands("cpu")
    function = compiled(lambda: rmsnorm(rmsnorm(rmsnorm(x, gain), gain.data), gain.data * 2))
    function()
    function()
    assert [type(weight) for weight in seen[:3]] == [gp.Weight, torch.Tensor, torch.Tensor]
    assert seen[0].data.data_ptr() == gain.data.data_ptr()
    assert seen[3] is seen[0], "making a Weight synchronises, so it must happen once"


def test_an_eager_call_does_not_go_through_the_dispatcher():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block(*operands("cpu"))
        torch.ops.graphpdl.rmsnorm(bf16(16), bf16(16), None, None, 1e-6, True, None)
    ours = [event.name for event in profile.events() if event.name.startswith("graphpdl::")]
    assert ours == ["graphpdl::rmsnorm"]


def test_a_tensor_becomes_a_weight_anew_after_a_write_or_a_move():
    tensor = bf16(16)
    first = library.as_weight(tensor)
    assert library.as_weight(tensor) is first
    tensor.add_(1)
    assert library.as_weight(tensor) is not first
    tensor.data = bf16(16)
    assert library.as_weight(tensor).data.data_ptr() == tensor.data_ptr()


def test_a_dropped_tensor_takes_its_weight_along():
    tensor = bf16(16)
    weight = weakref.ref(library.as_weight(tensor))
    del tensor
    assert weight() is None


@pytest.mark.gpu
@pytest.mark.programmatic
def test_a_compiled_step_replays_with_its_weights_read_early():
    x, gain, weight = operands("cuda")
    function = compiled(block, "inductor")
    with recording() as launches:
        expected = function(x, gain, weight)
    assert [launch.weight_bytes for launch in launches] == [
        gain.nbytes,
        gain.nbytes + weight.nbytes,
    ]
    step = gp.wrap(lambda x: function(x, gain, weight))
    with gp.pdl(True):
        assert all(torch.equal(step(x), expected) for _ in range(3))
        assert "programmatic" in [edge.kind for edge in step.graph(x).edges]


def test_a_compiled_attention_writes_its_caches():
    qkv, positions, tables = bf16(2, 64), torch.arange(2), torch.zeros(2, 1, dtype=torch.int32)
    gain, caches = gp.Weight(bf16(16)), [bf16(1, 4, 1, 16) for _ in range(2)]
    copies = [cache.clone() for cache in caches]

    def attend(k_cache, v_cache):
        return gp.ops.attention(qkv, k_cache, v_cache, positions, tables, k_norm=gain, scale=0.5)

    assert torch.equal(compiled(attend)(*caches), attend(*copies))
    assert all(map(torch.equal, caches, copies))
