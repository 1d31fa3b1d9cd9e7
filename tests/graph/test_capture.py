"""What only a real graph can show: edges, failed captures, streams and memory."""

import gc
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver
from torch.testing import assert_close

import graphpdl as gp
from graphpdl.errors import ArgumentError, CaptureError
from graphpdl.graph.capture import capture
from graphpdl.graph.wrap import has_graph, prepare
from graphpdl.runtime.driver import call

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*counting.runs in Python")]


@pytest.fixture
def x():
    return torch.randn(4, 256, device="cuda", dtype=torch.bfloat16)


@pytest.fixture
def gain():
    return gp.Weight(torch.rand(256, device="cuda", dtype=torch.bfloat16))


def memory_in_use():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def counted(function):
    """The captures of one call count once, since wrap puts the counter back between them."""

    def counting(*args, **kwargs):
        counting.runs += 1
        return function(*args, **kwargs)

    counting.runs = 0
    counting.__wrapped__ = function
    return counting


def test_python_runs_once_eagerly_and_once_for_the_capture(x):
    function = counted(lambda x, y: x + y)
    step = gp.wrap(function, buckets=[4])
    for rows in [4, 3, 1]:
        assert_close([step(x[:rows], x[:rows]), step(y=x[:rows], x=x[:rows])], [2 * x[:rows]] * 2)
    assert function.runs == 2


def test_after_capture_no_bucket_runs_python(x):
    function = counted(lambda x: x + 1)
    step = gp.wrap(function, buckets=[1, 2, 4])
    step.capture(x[:1])
    for rows in range(5):
        assert_close(step(x[:rows]), x[:rows] + 1)
    assert function.runs == 6
    with pytest.raises(ArgumentError, match="past the largest bucket"):
        step.graph(x.repeat(2, 1))


def test_only_the_least_recently_used_signature_loses_its_graph(x):
    function = counted(lambda x, scale: x * scale)
    step = gp.wrap(function, max_signatures=2)
    for scale in [1, 1, 2, 2, 1, 3, 3, 1]:
        assert_close(step(x, scale), x * scale)
    assert function.runs == 6
    assert_close(step(x, 2), x * 2)
    assert function.runs == 7


@pytest.mark.programmatic
def test_edges_into_torchs_kernels_stay_plain_and_the_flag_flips_the_rest(x, gain):
    def function(x):
        h = gp.ops.rmsnorm(gp.ops.rmsnorm(x, gain), gain).neg()
        return gp.ops.rmsnorm(gp.ops.rmsnorm(h, gain), gain, pdl=False)

    step, expected = gp.wrap(counted(function)), function(x)
    for flag in [True, False, True, False]:
        with gp.pdl(flag):
            graph = step.graph(x)
            assert step(x).equal(expected)
        early = "programmatic" if flag else "plain"
        assert [edge.kind for edge in graph.edges] == [early, "plain", early, "plain"], graph
        assert graph.to_dot().count("dashed") == 2 * flag
    assert not graph.planned
    assert [node.name == "rmsnorm" for node in graph.nodes] == [True, True, False, True, True]
    assert "does not declare" in graph.edges[1].reason
    assert "pdl=False" in graph.edges[3].reason
    assert step.__wrapped__.runs == 2


def test_an_edge_after_a_copy_is_plain(x, gain):
    with gp.pdl(True):
        (edge,) = gp.wrap(lambda x: gp.ops.rmsnorm(x.clone(), gain)).graph(x).edges
    assert (edge.source.kind, edge.kind) == ("memcpy", "plain")


def test_a_graph_keeps_its_weights_alive(x):
    weights = [gp.Weight(x[0])]
    expected, alive = gp.ops.rmsnorm(x, weights[0]), weakref.ref(weights[0])
    captured, y = capture(lambda: gp.ops.rmsnorm(x, weights.pop()), x.device)
    captured.replay()
    assert alive() is not None
    assert y.equal(expected)
    captured.close()
    with pytest.raises(CaptureError, match="closed"):
        captured.replay()


def reads_a_value(x):
    return x * x.sum().item()


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def synchronises(x):
    return torch.cuda.synchronize() or x + 1


def synchronises_its_stream(x):
    return torch.cuda.current_stream().synchronize() or x + 1


def copies_to_the_cpu(x):
    return x.cpu().cuda()


def selects_by_mask(x):
    return x[x > 0]


def makes_a_weight(x):
    return gp.Weight(x).data + 1


def compiles(x):
    return gp.Kernel(IDLE, "idle").launch(1, 1) or x + 1


IDLE = 'extern "C" __global__ void idle() {}'
UNCAPTURABLE = [
    reads_a_value,
    branches,
    synchronises,
    synchronises_its_stream,
    copies_to_the_cpu,
    selects_by_mask,
    makes_a_weight,
    compiles,
]


@pytest.mark.parametrize("fault", UNCAPTURABLE)
def test_a_failed_capture_names_the_line_and_leaves_nothing_behind(x, fault):
    pool, line = gp.Pool(), inspect.getsourcelines(fault)[1] + 1
    neighbour = gp.wrap(lambda x: x + torch.rand_like(x).mul(0.5).floor(), pool=pool)
    neighbour.capture(x)

    def fail(pool):
        step = gp.wrap(lambda x: (x.repeat(8192, 1), fault(x)), pool=pool)
        step(x)
        with pytest.raises(CaptureError, match=rf"(?s)test_capture.py:{line}: .*fallback='eager'"):
            step(x)

    fail(None)
    before = memory_in_use()
    fail(None)
    assert memory_in_use() <= before
    fail(pool)
    assert not torch.rand(4, device="cuda").equal(torch.rand(4, device="cuda"))
    later = gp.wrap(torch.neg, pool=pool)
    for _ in range(3):
        assert_close(later(neighbour(x)), -x)


@pytest.mark.parametrize("fault", [reads_a_value, synchronises])
def test_fallback_gives_one_warning_and_one_steps_effects(x, fault):
    total = torch.zeros((), device="cuda")
    step = gp.wrap(lambda x: (total.add_(1), fault(x))[1], fallback="eager")
    with pytest.warns(UserWarning, match="running eagerly") as caught:
        results = [step(x) for _ in range(4)]
    assert sum("graphpdl" in str(warning.message) for warning in caught) == 1
    assert_close(results, [fault(x)] * 4)
    assert total == 4


def test_a_cache_that_grows_is_refused_and_left_intact(x):
    def function(x, cache):
        cache.keys = torch.cat([cache.keys, x])

    step, cache = gp.wrap(function, static=["cache"]), SimpleNamespace(keys=x[:0])
    for _ in range(3):
        step(x, cache)
    with pytest.raises(CaptureError, match=r"replaces cache\.keys"):
        step(x, cache)
    assert cache.keys.equal(x.repeat(3, 1))


def test_a_cpu_argument_is_refused_rather_than_frozen(x):
    step = gp.wrap(lambda x, scale: x * scale)
    step(x, torch.tensor(2.0))
    with pytest.raises(CaptureError, match="'scale' is on cpu"):
        step(x, torch.tensor(3.0))


@pytest.mark.parametrize("ours", [False, True])
def test_a_launch_on_the_default_stream_is_an_error(x, gain, ours):
    def function(x):
        y = x + 1
        with torch.cuda.stream(torch.cuda.default_stream()):
            return gp.ops.rmsnorm(y, gain, out=y) if ours else y.neg_()

    step = gp.wrap(function)
    step(x)
    with pytest.raises(CaptureError, match="stream outside the capture"):
        step(x)


def test_a_step_that_captures_nothing_is_an_error(x):
    step = gp.wrap(lambda x: x.view(-1))
    step(x)
    with pytest.raises(CaptureError, match=r"test_capture.py:\d+: the step launched nothing"):
        step(x)


def test_a_side_stream_is_captured_if_it_is_joined(x, gain):
    side = torch.cuda.Stream()

    def function(x, join):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
        z = x + 1
        if join:
            torch.cuda.current_stream().wait_stream(side)
        return gp.ops.rmsnorm(y, gain), z

    step = gp.wrap(function)
    with pytest.raises(CaptureError, match="Join each side stream"):
        step.capture(x, join=False)
    with gp.pdl(True):
        for fresh in [x, -x, x.roll(1)]:
            assert_close(step(fresh, join=True), (gp.ops.rmsnorm(fresh * 2, gain), fresh + 1))


def test_calls_run_on_the_callers_stream_and_after_the_pools_last(x):
    total = torch.zeros_like(x)
    step = gp.wrap(lambda x: total.add_(x) * 1)
    step.capture(x, reset=total.zero_)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(50_000_000)
        once = step(x.clone())
    with torch.cuda.stream(second):
        twice = step(x)
    torch.cuda.synchronize()
    assert_close((once, twice), (x, 2 * x))


def test_a_step_dropped_during_a_capture_harms_nothing(x):
    def old_step_in_a_cycle():
        cycle = [gp.wrap(torch.neg)]
        cycle[0].capture(x)
        cycle.append(cycle)
        return cycle

    def function(x):
        if torch.cuda.is_current_stream_capturing():
            old.clear()
            gc.collect()
        return x + 1

    old, step = [old_step_in_a_cycle()], gp.wrap(function)
    assert_close([step(x) for _ in range(3)], [x + 1] * 3)
    assert not old
    assert gc.isenabled()


def test_closing_and_recapturing_in_one_pool_keeps_values_right_and_memory_flat(x):
    pool, weight = gp.Pool(), torch.eye(256, device="cuda", dtype=x.dtype)
    steps = [gp.wrap(lambda x, n=n: x @ weight * 2**n, pool=pool) for n in range(3)]
    reserved = []
    for choice in torch.randint(1, 8, (200,)).tolist():
        for n, step in enumerate(steps):
            if choice >> n & 1:
                step.close()
        for n, step in 2 * list(enumerate(steps)):
            assert step(x).equal(x * 2**n)
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[100:]) <= max(reserved[:100])


def test_closing_a_step_gives_its_memory_back_and_spares_other_pools(x):
    weight = torch.randn(256, 256, device="cuda", dtype=x.dtype)
    other = gp.wrap(lambda x: x @ weight)
    other.capture(x)
    before = memory_in_use()
    step = gp.wrap(lambda x: x.repeat(1 << 17, 1).relu_()[-4:] + 1)
    step.capture(x)
    assert memory_in_use() >= before + (256 << 20)
    step.close()
    assert memory_in_use() <= before + (4 << 20)
    assert_close(other(x), x @ weight)


def test_smaller_buckets_fit_in_the_memory_of_the_largest(x):
    def cost(buckets):
        before = memory_in_use()
        with gp.wrap(lambda x: x.repeat(1, 4096) + 1, buckets=buckets) as step:
            step.capture(x)
            used = memory_in_use() - before
            assert_close([step(x), step(-x)], [x.repeat(1, 4096) + 1, 1 - x.repeat(1, 4096)])
        return used

    assert cost(range(8, 65, 8)) <= 1.1 * cost([64])


def test_uncopied_outputs_are_the_graphs_own(x):
    step = gp.wrap(lambda x: x * 2, copy_outputs=False)
    step.capture(x)
    first, second = step(x), step(step(x))
    step.close()
    assert first.data_ptr() == second.data_ptr()
    assert_close(second, x * 4)


def test_a_step_can_be_captured_inside_the_users_own_graph(x):
    step, graph = gp.wrap(lambda x: x + 1, buckets=[8]), torch.cuda.CUDAGraph()
    step.capture(x)
    with torch.cuda.graph(graph):
        y = step(x)
    x.neg_()
    graph.replay()
    assert_close(y, x + 1)


def test_autocast_selects_a_graph(x):
    module, x = torch.nn.Linear(256, 8, device="cuda"), x.float()
    step = gp.wrap(module)
    for enabled in [False, True] * 3:
        with torch.autocast("cuda", torch.bfloat16, enabled):
            assert_close(step(x), module(x))


def test_prepare_exposes_the_graph_and_its_buffers(x):
    cache = torch.zeros(256, device="cuda", dtype=x.dtype)
    step = gp.wrap(lambda x, cache: x + cache, buckets=[8], static=["cache"])
    prepared = prepare(step, x, cache)
    step(-x, cache)
    prepared.load()
    prepared.captured.replay()
    padded = torch.cat([x, torch.zeros_like(x)])
    assert_close([*prepared.outputs, prepared.run()], [padded, padded])
    assert [id(tensor) for tensor in prepared.static] == [id(cache)]


def test_a_result_on_its_way_to_the_cpu_is_this_calls(x):
    host = torch.zeros(x.shape, dtype=x.dtype, pin_memory=True)

    def function(x):
        torch.cuda._sleep(10_000_000)
        return host.copy_(x + 1, non_blocking=True)

    step = gp.wrap(function)
    inputs = [x * scale for scale in range(4)]
    assert_close([step(each) for each in inputs], [(each + 1).cpu() for each in inputs])


def test_the_garbage_collector_is_held_off_for_the_capture_alone(x):
    collections = []

    def note(_phase, _details):
        collections.append(torch.cuda.is_current_stream_capturing())

    def function():
        litter = [[] for _ in range(10 * gc.get_threshold()[0])]
        return x + len(litter)

    gc.callbacks.append(note)
    try:
        function()
        capture(function, x.device)
    finally:
        gc.callbacks.remove(note)
    assert set(collections) == {False}
    assert gc.isenabled()


def test_a_torch_that_registers_generators_itself_is_not_asked_to(x, monkeypatch):
    def removed(_graph):
        raise AttributeError("register_generator_state")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "register_generator_state", property(removed))
    step = gp.wrap(lambda x: x + torch.rand_like(x))
    torch.manual_seed(1)
    expected = [x + torch.rand_like(x) for _ in range(4)]
    torch.manual_seed(1)
    assert_close([step(x) for _ in range(4)], expected)


WHERE = """
extern "C" __global__ void where(int* sms) {
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sms[blockIdx.x]));
  __nanosleep(20000);
}
"""


@pytest.fixture(scope="module")
def green_stream():
    """One that may use 32 SMs. torch's caches outlive a test, so it is never destroyed."""
    torch.zeros(1, device="cuda")
    gpu = call(driver.cuDeviceGet, 0)
    whole = call(
        driver.cuDeviceGetDevResource, gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    )
    parts, *_ = call(driver.cuDevSmResourceSplitByCount, 1, whole, 0, 32)
    description = call(driver.cuDevResourceGenerateDesc, parts, 1)
    default = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
    context = call(driver.cuGreenCtxCreate, description, gpu, default)
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
    return torch.cuda.ExternalStream(int(call(driver.cuGreenCtxStreamCreate, context, flags, 0)))


@pytest.mark.parametrize("captured_before", [False, True])
def test_a_green_contexts_limit_holds_or_the_call_is_refused(green_stream, captured_before):
    where, sms = gp.Kernel(WHERE, "where"), torch.zeros(4096, dtype=torch.int32, device="cuda")

    def function(sms):
        where.launch(len(sms), 1, sms)
        return sms

    strict, lenient = gp.wrap(function), gp.wrap(function, fallback="eager")
    for step in (strict, lenient):
        for _ in range(1 + captured_before):
            step(sms)
    torch.cuda.synchronize()
    with torch.cuda.stream(green_stream):
        with pytest.raises(CaptureError, match="green context of 32 SMs"):
            strict(sms)
        with pytest.warns(UserWarning, match="green context"):
            assert [len(lenient(sms).unique()) for _ in range(3)] == [32] * 3
    torch.cuda.synchronize()
    assert len(strict(sms).unique()) > 32
    assert len(lenient(sms).unique()) > 32
    assert has_graph(lenient, sms)
