"""What a wrapped step promises on any device: the results and effects of the bare function."""

import collections
import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import graphpdl as gp
from graphpdl.errors import ArgumentError, DeviceError
from graphpdl.graph.wrap import has_graph

Pair = collections.namedtuple("Pair", "first second")
CALLS = range(4)  # The eager run, the capture, and replays.


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    scale: int


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


def test_each_call_has_one_steps_effects(device):
    @gp.wrap(static=["total"])
    def step(x, total):
        return total.add_(x)

    total = torch.zeros(3, device=device)
    for count in range(1, 6):
        assert step(torch.ones(3, device=device), total) is total
        assert total.tolist() == [count] * 3


def test_kept_results_do_not_change_and_can_be_fed_back(device):
    step = gp.wrap(lambda x: x * 2)
    inputs = [torch.randn(5, device=device) for _ in CALLS]
    assert_close([step(x) for x in inputs], [x * 2 for x in inputs])
    assert_close(step(step(inputs[0])), inputs[0] * 4)


def test_a_result_that_views_an_argument_or_a_workspace_is_the_callers(device):
    workspace = torch.empty(4, device=device)
    step = gp.wrap(lambda x: (x.view(2, 2), torch.neg(x, out=workspace)))
    inputs = [torch.randn(4, device=device) for _ in CALLS]
    assert_close([step(x) for x in inputs], [(x.view(2, 2), -x) for x in inputs])


def test_nested_and_keyword_arguments_and_results_keep_their_form(device):
    def function(batch, *rest, extra):
        total = batch.x * batch.scale + rest[0][1] + extra["pair"].second
        return {"pair": Pair(total, None), "more": [Batch(-total, 7), Box(total + 1), total.max(1)]}

    step = gp.wrap(function, buckets=[4])
    for _ in CALLS:
        a, b, c = torch.randn(3, 3, 2, device=device)
        result = step(Batch(a, 2), ["text", b], extra={"pair": Pair(None, c)})
        batch, box, largest = result["more"]
        assert_close(result["pair"], Pair(a * 2 + b + c, None))
        assert_close((batch.x, batch.scale), (-(a * 2 + b + c), 7))
        assert_close(box.tensor, a * 2 + b + c + 1)
        assert_close(largest.values, (a * 2 + b + c).amax(1))


def test_python_scalars_select_a_graph(device):
    step = gp.wrap(lambda x, scale: x * scale)
    x = torch.ones(2, dtype=torch.int32, device=device)
    for scale in [1, 1.0, 2, 0.0, -0.0] * 3:
        assert_close(step(x, scale), x * scale)
        assert step(x, scale=scale).signbit().equal((x * scale).signbit())


def test_a_scalar_that_keeps_changing_is_named_in_one_warning(device):
    step = gp.wrap(lambda x, position: x + position, max_signatures=2)
    x = torch.zeros(2, device=device)
    with pytest.warns(UserWarning, match="'position' keeps changing") as caught:
        results = [step(x, position // 2)[0].item() for position in range(24)]
    assert results == [position // 2 for position in range(24)]
    assert [warning.filename for warning in caught] == [__file__]


def test_padding_is_the_same_in_every_bucket_and_past_the_last(device):
    def function(x, ids):
        return x + ids[:, None], ids.sum(), x.sum()

    step = gp.wrap(function, buckets=[8, 2], pad={"ids": -1})
    for rows, bucket in [(1, 2), (7, 8), (3, 8), (0, 2), (2, 2), (11, 11)] * 3:
        x, ids = torch.randn(rows, 3, device=device), torch.arange(rows, device=device)
        assert_close(step(x, ids), (x + ids[:, None], ids.sum() - (bucket - rows), x.sum()))


def test_nan_from_a_larger_call_reaches_neither_real_rows_nor_the_cache(device):
    def function(x, slots, cache):
        cache.index_copy_(0, slots, x)
        return x - x.sum(0)

    step = gp.wrap(function, buckets=[4, 8], static=["cache"], pad={"slots": 8})
    cache = torch.zeros(9, 3, device=device)
    for larger, rows in [(4, 3), (8, 3), (8, 5), (4, 1)] * 3:
        poison = torch.full((larger, 3), torch.nan, device=device)
        step(poison, torch.arange(larger, device=device), cache)
        cache.fill_(7)
        x = torch.randn(rows, 3, device=device)
        assert_close(step(x, torch.arange(rows, device=device), cache), x - x.sum(0))
        assert_close(cache[:rows], x)
        assert (cache[rows:8] == 7).all()


def test_pad_to_fixes_other_dimensions(device):
    step = gp.wrap(
        lambda table, bias: table.sum(1) + bias.sum(),
        buckets=[4],
        batched=["table"],
        pad={"table": -1},
        pad_to={"table": {1: 6}},
    )
    bias = torch.ones(9, device=device)
    for rows, columns in [(2, 6), (3, 1), (4, 3), (2, 2), (5, 2)] * 2:
        table = torch.rand(rows, columns, device=device)
        assert_close(step(table, bias), table.sum(1) - (6 - columns) + 9)


def test_a_workspace_that_grew_leaves_smaller_buckets_right(device):
    workspace = [torch.empty(0, device=device)]

    def function(x):
        if len(workspace[0]) < x.numel():
            workspace[0] = torch.empty(x.numel(), device=device)
        return torch.mul(x, 2, out=workspace[0][: x.numel()].view_as(x)) + 1

    step = gp.wrap(function, buckets=[1, 8])
    bystanders = []
    for rows in [1, 1, 1, 8, 8, 8, 1, 1]:
        bystanders += [torch.zeros(128, device=device) for _ in range(8)]
        x = torch.randn(rows, 128, device=device)
        assert_close(step(x), x * 2 + 1)
    assert not torch.stack(bystanders).any()


@pytest.mark.parametrize("buckets", [None, [4]])
def test_writes_to_an_ordinary_argument_reach_the_caller(device, buckets):
    step = gp.wrap(lambda x, y: (x.add_(1).sum(), y), buckets=buckets)
    x, y = torch.zeros(3, device=device), torch.zeros(1, device=device).expand(3)
    for count in range(1, 5):
        total, same = step(x, y)
        assert x.tolist() == [count] * 3
        assert total == 3 * count + bool(buckets)
        assert same is y


def test_writes_that_torch_does_not_count_reach_the_caller(device):
    def function(x, out):
        out.data.copy_(x * 2)

    step = gp.wrap(function, buckets=[4])
    for _ in CALLS:
        x, out = torch.randn(3, device=device), torch.zeros(3, device=device)
        assert step(x, out) is None
        assert_close(out, x * 2)


def test_strided_arguments_and_those_that_require_gradients_work(device):
    step = gp.wrap(lambda x, y: x - y, buckets=[4])
    for _ in CALLS:
        x = torch.randn(6, 3, device=device).T[:, ::2]
        y = torch.randn(3, 3, device=device, requires_grad=True)
        result = step(x, y)
        assert not result.requires_grad
        assert_close(result, x - y)


def test_a_cache_allocated_at_first_use_and_then_replaced_is_followed(device):
    def function(x, cache):
        if cache.total is None:
            cache.total = torch.zeros_like(x)
        return cache.total.add_(x) * 1, cache

    step = gp.wrap(function, static=["cache"])
    for _ in range(2):
        cache = SimpleNamespace(total=None)
        for count in range(1, 6):
            total, same = step(torch.ones(2, device=device), cache)
            assert same is cache
            assert total.tolist() == cache.total.tolist() == [count] * 2


def test_a_modules_new_weights_and_mode_take_effect(device):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(1.0)).to(device).eval()
    step = gp.wrap(module)
    x = torch.randn(2, 4, device=device)
    changes = [
        lambda: module[0].bias.data.add_(1),
        lambda: setattr(module[0].weight, "data", torch.randn(4, 4, device=device)),
        lambda: module.__setitem__(0, torch.nn.Linear(4, 4, device=device)),
        module.train,
    ]
    for change in changes:
        change()
        for _ in CALLS:
            assert_close(step(x), module(x))


def test_a_decorated_method_has_a_step_for_each_instance(device):
    class Scaler:
        def __init__(self, factor):
            self.factor = torch.tensor(factor, device=device)

        @gp.wrap(buckets=[4])
        def scale(self, x):
            return x * self.factor

    first, x = Scaler(2.0), torch.ones(3, device=device)
    for _ in CALLS:
        assert first.scale(x).tolist() == [2] * 3
    second = copy.copy(first)
    first.factor, second.factor = x[0] * 3, x[0] * 5
    for _ in CALLS:
        assert (first.scale(x)[0], second.scale(x)[0]) == (3, 5)


def test_random_numbers_are_those_of_the_bare_function(device):
    def function(x, generator):
        return torch.rand_like(x) + torch.rand(x.shape, generator=generator, device=x.device)

    generator, x = torch.Generator(device), torch.zeros(16, device=device)

    def draws(step):
        torch.manual_seed(1)
        generator.manual_seed(2)
        return [step(x, generator) for _ in CALLS]

    expected, step = draws(function), gp.wrap(function)
    assert not expected[-1].equal(expected[-2])
    assert_close([draws(step), draws(step)], [expected, expected])


@pytest.mark.parametrize("modes", [[True, True, False, True], [False, False, True, False]])
def test_calls_may_enter_and_leave_inference_mode(device, modes):
    step = gp.wrap(lambda x: x + torch.rand_like(x).floor(), buckets=[4])
    for rows in [3, 4]:
        for mode in modes:
            with torch.inference_mode(mode):
                x = torch.randn(rows, device=device)
                assert_close(step(x), x)


def test_threads_can_share_a_step_and_a_pool(device):
    weight = torch.randn(8, 8, device=device)
    shared = gp.wrap(lambda x: x @ weight, buckets=[2, 4])

    def work(index):
        own = gp.wrap(lambda x: x + index, pool=shared.pool)
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            inputs = [torch.full((index + 1, 8), float(n), device=device) for n in range(20)]
            results = [own(shared(x)) for x in inputs]
            return [r.cpu() for r in results], [(x @ weight + index).cpu() for x in inputs]

    weight.sum().item()
    with ThreadPoolExecutor(4) as threads:
        for results, expected in threads.map(work, range(4)):
            assert_close(results, expected, atol=1e-3, rtol=1e-4)


def test_a_step_can_call_another(device):
    inner = gp.wrap(lambda x: x.cumsum(0), buckets=[8])
    outer = gp.wrap(lambda x: inner(x) + inner(-2 * x))
    for _ in CALLS:
        x = torch.randn(3, device=device)
        assert_close(outer(x), -x.cumsum(0))


def test_capture_runs_the_largest_bucket_first_and_resets_after_each_run(device):
    seen, total = [], torch.zeros((), device=device)

    def function(x):
        seen.append(len(x))
        return x + total.add_(1)

    step = gp.wrap(function, buckets=[1, 4, 2])
    step.capture(torch.zeros(2, device=device), reset=total.zero_)
    assert list(dict.fromkeys(seen)) == [4, 2, 1]
    assert step(torch.zeros(3, device=device)).tolist() == [1, 1, 1]


def test_a_closed_step_starts_afresh(device):
    x = torch.ones(2, device=device)
    with gp.wrap(torch.neg) as step:
        kept = [step(x) for _ in CALLS]
    assert_close([*kept, *(step(x) for _ in CALLS)], [-x] * 8)


def test_a_steps_own_error_passes_through(device):
    failures = [ValueError("mine"), None]

    def function(x):
        if failures and (failure := failures.pop()):
            raise failure
        return x + 1

    step, x = gp.wrap(function), torch.zeros(2, device=device)
    step(x)
    with pytest.raises(ValueError, match=r"^mine$"):
        step(x)
    assert_close([step(x), step(x)], [x + 1] * 2)


def test_steady_use_warns_of_nothing(device):
    cache = torch.zeros(2, 3, device=device)
    step = gp.wrap(lambda x, rows: x + rows[0].sum(), static=["rows"], buckets=range(1, 13))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for rows in list(range(12)) * 2:
            step(torch.zeros(rows, device=device), [cache[0]])


def test_a_cpu_step_has_no_graph_and_is_not_run_to_find_out():
    total = torch.zeros(2)
    with pytest.raises(DeviceError, match="on cpu a step runs eagerly"):
        gp.wrap(lambda x: total.add_(x)).graph(torch.ones(2))
    assert not total.any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"buckets": []}, r"buckets is \[\]"),
        ({"buckets": [1, 0]}, "positive integers"),
        ({"buckets": 4}, "buckets is 4"),
        ({"static": ["cahce"]}, "no argument 'cahce'.*Did you mean 'cache'"),
        ({"static": [1]}, "names of arguments"),
        ({"static": ["cache"], "pad": {"cache": 0}}, "'cache' is static"),
        ({"pad": {"x": "zero"}}, "numbers by name"),
        ({"pad_to": {"x": 4}}, "sizes by name and dimension"),
        ({"watch": torch.zeros(1)}, "a list of objects"),
        ({"pool": "shared"}, r"gp.Pool\(\)"),
        ({"fallback": True}, "None or 'eager'"),
        ({"max_signatures": 0}, "a positive integer"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(ArgumentError, match=words):
        gp.wrap(lambda x, cache: x, **options)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (Box(torch.zeros(1)), r"Box with tensors inside.*static=\['x'\]"),
        ({1, 2}, "not hashable"),
        (torch.zeros(1, dtype=torch.uint8), "-1, which torch.uint8 cannot hold"),
    ],
)
def test_bad_arguments_are_refused_before_the_step_runs(x, words):
    with pytest.raises(ArgumentError, match=words):
        gp.wrap(lambda x: pytest.fail("it ran"), buckets=[2], pad={"x": -1})(x)


def test_steps_given_one_of_torchs_handles_share_a_pool():
    first, second, other = (gp.wrap(torch.neg, pool=handle) for handle in [(0, 1), (0, 1), (0, 2)])
    assert first.pool is second.pool
    assert first.pool is not other.pool


class Slotted:
    __slots__ = ("tensor", "unset")

    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, list, tuple, collections.deque])
def test_a_result_of_a_containers_subclass_keeps_its_items_and_attributes(device, base):
    kind = type("Output", (base,), {})

    def function(x):
        result = kind({0: x + 1} if issubclass(base, dict) else [x + 1])
        result.extra = x + 2
        return result

    step = gp.wrap(function, buckets=[4])
    inputs = [torch.randn(3, device=device) for _ in CALLS]
    for x, result in zip(inputs, [step(x) for x in inputs], strict=True):
        assert (type(result), len(result)) == (kind, 1)
        assert_close((result[0], result.extra), (x + 1, x + 2))


def test_a_result_with_slots_is_trimmed_and_the_callers(device):
    step = gp.wrap(lambda x: Slotted(x + 1), buckets=[4])
    inputs = [torch.randn(3, device=device) for _ in CALLS]
    assert_close([each.tensor for each in [step(x) for x in inputs]], [x + 1 for x in inputs])


def test_a_dataclass_argument_keeps_what_it_computed_for_itself(device):
    @dataclass
    class Request:
        x: torch.Tensor

        def __post_init__(self):
            self.doubled = self.x * 2

    step = gp.wrap(lambda request: request.x + request.doubled, buckets=[4])
    for _ in CALLS:
        x = torch.randn(3, device=device)
        assert_close(step(Request(x)), 3 * x)


def test_a_shape_comes_back_as_a_shape():
    assert gp.wrap(lambda x: x.shape)(torch.ones(2, 3)).numel() == 6


def test_a_result_that_refers_to_itself_is_explained():
    def function(x):
        box = Box(x + 1)
        box.owner = box
        return box

    with pytest.raises(ArgumentError, match="a Box, has an object that refers back"):
        gp.wrap(function)(torch.ones(1))


@pytest.mark.parametrize("buckets", [None, [4]])
def test_a_sparse_argument_is_refused_by_name(buckets):
    step = gp.wrap(lambda x: x * 2, buckets=buckets)
    with pytest.raises(ArgumentError, match=r"'x' has layout torch\.sparse_coo"):
        step(torch.eye(3).to_sparse())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("static", [[], ["x"]])
@pytest.mark.parametrize("packed", [lambda x: x, lambda x: [x]], ids=["alone", "in a list"])
def test_a_nested_tensor_is_refused_by_name(static, packed):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(ArgumentError, match=r"'x(\[0\])?' is or has a nested tensor"):
        gp.wrap(lambda x: pytest.fail("it ran"), static=static)(packed(nested))


def test_a_static_sparse_argument_may_be_replaced():
    step, x = gp.wrap(lambda matrix, x: matrix @ x, static=["matrix"]), torch.randn(3, 2)
    for scale in (1, 2):
        assert_close(step((scale * torch.eye(3)).to_sparse(), x), scale * x)


def test_a_reset_that_is_no_function_is_refused_before_the_step_runs():
    x = torch.zeros(1)
    with pytest.raises(ArgumentError, match="reset is 3"):
        gp.wrap(lambda x: x.add_(1)).capture(x, reset=3)
    assert x == 0


def test_asking_for_a_graph_runs_nothing(device):
    step, x = gp.wrap(lambda x: x.add_(1), buckets=[2, 4]), torch.zeros(2, device=device)
    assert not has_graph(step, x)
    assert not x.any()
    step(x), step(x)
    assert has_graph(step, x) == (device.type == "cuda")
    assert not has_graph(step, torch.zeros(3, device=device))
