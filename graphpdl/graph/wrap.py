"""`wrap`: a step that runs eagerly once, and from then on as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError, CaptureError, DeviceError, require_callback
from graphpdl.graph.blame import definition, depth_of_caller, listed
from graphpdl.graph.buckets import Layout
from graphpdl.graph.buffers import allocate, borrowed, corner, require_dense, require_fit
from graphpdl.graph.call import Call, Form, Role, form_of
from graphpdl.graph.capture import Captured, LimitedStreamError, capture
from graphpdl.graph.eager import run_eagerly
from graphpdl.graph.evidence import Trials
from graphpdl.graph.interrupt import uninterrupted
from graphpdl.graph.members import Unwatched
from graphpdl.graph.options import Options, parameters_of, parse
from graphpdl.graph.pool import TURN, Pool, queue_up
from graphpdl.graph.replay import Graph, Route, Signature
from graphpdl.graph.results import Template, take_apart
from graphpdl.graph.subject import Subject
from graphpdl.graph.variants import Read, Variants
from graphpdl.graph.view import GraphView
from graphpdl.graph.watch import Watch
from graphpdl.graph.work import Work
from graphpdl.runtime.device import gpu_of, is_capturing, resolve, runs_kernels
from graphpdl.runtime.locks import Turn, new_lock, other_threads_seconds
from graphpdl.runtime.torch_private import version_of

_CHANGES_BEFORE_WARNING = 8
_MOST_RESTLESS_RUNS = 3  # A cache allocated at its first use takes one.
_MOST_ROUTES = 4096  # Each is a few views; forgetting one costs no capture.
_BINDING = new_lock()


@overload
def wrap(fn: Callable[..., Any], **options: Any) -> Step: ...
@overload
def wrap(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], Step]: ...
def wrap(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    buckets: Iterable[int] | None = None,
    batched: Iterable[str] | None = None,
    pad: Mapping[str, float] | None = None,
    pad_to: Mapping[str, Mapping[int, int]] | None = None,
    static: Iterable[str] = (),
    watch: Sequence[Any] = (),
    pool: Pool | None = None,
    copy_outputs: bool = True,
    fallback: Literal["eager"] | None = None,
    max_signatures: int = 32,
) -> Step | Callable[[Callable[..., Any]], Step]:
    """Make a function or a module replay as a CUDA graph. Also a decorator.

    Each call has one step's effects on tensors and random state. Python side effects are not
    replayed, and tensors that change from call to call must be arguments.

    buckets: sizes that the first dimension is padded to; results are trimmed again.
    batched: the arguments that `buckets` applies to; by default all that are not static.
    pad: the value that an argument is padded with; by default zero.
    pad_to: fixed sizes for other dimensions, such as `{"tables": {1: 128}}`.
    static: arguments whose tensors are used in place and never copied, such as a cache.
    watch: other objects that the step uses. If a tensor in one moves, or a Python value in one
        changes, the step is captured again.
    pool: memory shared with other steps.
    copy_outputs: if False, results are the graph's own buffers, good until the pool's next call.
    fallback: "eager" turns a failed capture into one warning.
    max_signatures: how many signatures keep their graphs; the least recently used goes first.
    """
    options = parse(
        buckets=buckets,
        batched=batched,
        pad=pad,
        pad_to=pad_to,
        static=static,
        watch=watch,
        pool=pool,
        copy_outputs=copy_outputs,
        fallback=fallback,
        max_signatures=max_signatures,
    )
    return functools.partial(Step, options=options) if fn is None else Step(fn, options)


class Step(Unwatched):
    """A wrapped function. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._parameters = parameters_of(function, options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._pool = options.pool or Pool()
        self._subject = Subject(function, options.watch)
        self._turn = Turn("this step")
        """Its own while it runs on a CPU, and then the one that all steps on GPUs share."""
        self._attribute: str | None = None
        self._forms: dict[Hashable, Form] = {}
        self._signatures: dict[Any, Signature] = {}
        self._routes: dict[Hashable, Route] = {}
        self._calls = 0
        self._changes: Counter[str] = Counter()
        self._warned: set[str] = set()

    @property
    def pool(self) -> Pool:
        """The memory of this step's graphs, to share with `wrap(other, pool=step.pool)`."""
        return self._pool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._read(args, kwargs)
        key = call.key, self._mode()
        with self._turn if self._turn is TURN else self._turn_for(call):
            self._calls += 1
            route = self._routes.get(key)
            try:
                if (
                    route is None
                    or torch.cuda.is_current_stream_capturing()
                    or (route.is_watched and self._stale(route, call))
                ):
                    layout = self._layout(call)
                    if layout.oversized or is_capturing():
                        return self._run_apart(call, layout)
                    signature = self._signature(call, layout)
                    if not self._try_capture(signature, call, layout):
                        return self._run_and_weigh(signature, call, layout)
                    if len(self._routes) >= _MOST_ROUTES:
                        self._routes.clear()
                    route = self._routes[key] = self._route(signature, call, layout)
                route.signature.last_used = self._calls
                return route.replay(call.tensors)
            except LimitedStreamError as error:
                self._fall_back(error)
            return self._run_apart(call, self._layout(call))

    def capture(
        self, /, *args: Any, reset: Callable[[], object] | None = None, **kwargs: Any
    ) -> None:
        """Prepare every bucket now, largest first, so that the others fit in its memory.

        This runs the step for real, on these arguments cut or padded to each bucket, and calls
        `reset` after each run.
        """
        require_callback("capture: reset", reset)
        call = self._read(args, kwargs)
        with self._turn_for(call):
            layout = self._layout(call)
            buckets = self._options.padding.buckets if layout.rows is not None else ()
            calls = [self._cut(call, layout, bucket) for bucket in reversed(buckets)]
            for each, its_layout in calls or [(call, layout)]:
                signature = self._make_ready(each, its_layout, reset)
            for each, its_layout in calls if signature.is_on_gpu else ():
                self._make_ready(each, its_layout, reset)  # Later runs may have changed a value.

    def graph(self, /, *args: Any, **kwargs: Any) -> GraphView:
        """The graph that these arguments replay. If there is none yet, this runs the step."""
        return prepare(self, *args, **kwargs).captured.view()

    def close(self) -> None:
        """Give back the graphs and their memory. A later call starts afresh."""
        with self._turn, uninterrupted():
            while self._signatures:
                self._drop_graphs(self._signatures.popitem()[1])

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __set_name__(self, _owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Step:
        """A decorated method gives each instance a step of its own, which watches it."""
        if instance is None or self._attribute is None or not hasattr(self._function, "__get__"):
            return self
        name = f"_wrapped_{self._attribute}_{id(self):x}"
        with _BINDING:
            step = vars(instance).get(name)
            if step is None or step._function.__self__ is not instance:  # It may be a copy's.
                also = () if isinstance(instance, torch.nn.Module) else (instance,)
                options = replace(
                    self._options,
                    static=self._options.static - {self._parameters[0].name},
                    watch=self._options.watch + also,
                )
                step = vars(instance)[name] = Step(self._function.__get__(instance, owner), options)
            return step

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        spelling = (len(args), *kwargs) if kwargs else len(args)
        form = self._forms.get(spelling)
        if form is None:
            form = form_of(self._parameters, self._options.static, len(args), list(kwargs))
            self._forms[spelling] = form
        return Call(form, args, kwargs)

    def _turn_for(self, call: Call) -> Turn:
        is_on_cpu = bool(call.tensors) and all(tensor.is_cpu for tensor in call.tensors)
        if self._turn is not TURN and torch.cuda.is_initialized() and not is_on_cpu:
            with self._turn:
                self._turn = TURN
        return self._turn

    def _mode(self) -> Hashable:
        """What selects kernels besides the arguments."""
        return (
            torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda"),
            self._subject.module is not None and self._subject.module.training,
        )

    def _layout(self, call: Call) -> Layout:
        names = call.names(Role.COPIED)
        for name, tensor in zip(names, call.tensors, strict=True):
            require_dense(name, tensor)
        layout = self._options.padding.layout(names, [tuple(t.shape) for t in call.tensors])
        for name, tensor, fill in zip(names, call.tensors, layout.fills, strict=True):
            require_fit(name, tensor.dtype, fill)
        return layout

    def _cut(self, call: Call, layout: Layout, bucket: int) -> tuple[Call, Layout]:
        """The call with at most `bucket` rows, and its padding to that bucket."""
        tensors = [
            t[:bucket] if b else t for t, b in zip(call.tensors, layout.batched, strict=True)
        ]
        cut = call.invoke(lambda *args, **kwargs: self._read(args, kwargs), tensors)
        return cut, layout.in_bucket(bucket)

    def _stale(self, route: Route, call: Call) -> bool:
        signature = route.signature
        roots = call.static + self._subject.watched
        is_current = route.variant is signature.variants.current
        return not (is_current and signature.watch.holds(roots) and route.variant.values.holds())

    def _signature(self, call: Call, layout: Layout) -> Signature:
        """The call's signature, with only those graphs that still hold."""
        key = (*call.describe(layout.with_rows(0)), ("autocast or training mode", self._mode()))
        signature = self._signatures.get(key)
        if signature is None:
            self._make_room(key)
            signature = self._signatures[key] = Signature(
                self._subject.tensors(call), Variants(self._options.max_signatures)
            )
        elif moved := self._follow(signature, self._subject.tensors(call, signature.watch)):
            self._count_change(
                f"static tensors, such as {moved}, keep moving between calls, and each move needs "
                "a new capture. Update them in place, or wrap one step for each set",
                topic="moves",
            )
            self._adopt_values(signature, call)
        elif signature.has_variants and (changed := signature.variants.follow(self._values(call))):
            signature.streak.extend(changed, self._calls, signature.last_used)
            self._count_change(
                f"{listed(changed)} keeps changing, and each new value needs its own capture. Keep "
                "a changing number in a tensor, and what the step does not use in another object",
                topic="values",
                cause=f"value {min(changed)}",
            )
        signature.last_used = self._calls
        return signature

    def _follow(self, signature: Signature, watch: Watch) -> str | None:
        """Take a newer snapshot. If anything has moved, drop the graphs and name it."""
        moved = None if watch is signature.watch else watch.moved_since(signature.watch)
        if moved:
            self._drop_graphs(signature)
        signature.watch = watch
        return moved

    def _values(self, call: Call) -> Read:
        return functools.partial(self._subject.values, call)

    def _adopt_values(self, signature: Signature, call: Call) -> None:
        if signature.has_variants:
            signature.variants.adopt(self._values(call))

    def _run_and_weigh(self, signature: Signature, call: Call, layout: Layout) -> Any:
        """Run eagerly, and see whether the values that change at every call need following."""
        streak = signature.streak
        if not streak.wants_evidence(self._calls) or signature.uncapturable:
            return self._run(signature, call, layout)
        given, others = signature.variants.current.values, other_threads_seconds()
        result = self._run(signature, call, layout)
        if signature.last_moved:
            return result
        # The captures must see what the caller set, such as a flag that the run has cleared.
        left = signature.variants.current.values
        overwritten = streak.paths & left.changed_since(given)
        rewound = overwritten if other_threads_seconds() == others else frozenset()
        try:
            given.restore(rewound, left, containers=False)
            work = self._work(signature, call, layout, overwritten)
        finally:
            left.restore(rewound, given, containers=False)
        self._adopt_values(signature, call)
        if streak.weigh(layout.bucket, work):
            signature.variants.ignore(self._values(call), streak.paths)
            self._warn_once(
                f"ignored {min(streak.paths)}",
                f"{listed(streak.paths)} changes at every call and has made no difference, so it "
                "is no longer followed: a later branch on it cannot be seen",
            )
        return result

    def _work(
        self, signature: Signature, call: Call, layout: Layout, overwritten: frozenset[str]
    ) -> Work | None:
        """None unless captures show that the `overwritten` values make no difference to it."""
        trials = self._trials(signature, call, layout)
        try:
            verdict = trials.verdict(definition(self._function))
        except CaptureError as error:
            self._warn_once("weighing", f"running eagerly, since the capture failed: {error}")
            return None
        verdict.graph.captured.close()
        trials.undo()
        return verdict.work if overwritten <= verdict.frozen else None

    def _make_room(self, key: tuple[tuple[str, Hashable], ...]) -> None:
        newest = next(reversed(self._signatures), key)
        for name in sorted({name for name, _ in set(key).difference(newest)}):
            self._count_change(
                f"{name!r} keeps changing, and each new Python value or shape needs its own "
                "capture. Pass a changing value as a tensor; for shapes use buckets or pad_to",
                topic="signatures",
                cause=name,
            )
        if len(self._signatures) >= self._options.max_signatures:
            oldest = min(self._signatures, key=lambda each: self._signatures[each].last_used)
            self._drop_graphs(self._signatures.pop(oldest))

    @uninterrupted()
    def _drop_graphs(self, signature: Signature) -> None:
        self._routes = {k: r for k, r in self._routes.items() if r.signature is not signature}
        signature.variants.close()

    def _run_apart(self, call: Call, layout: Layout) -> Any:
        """Run past the largest bucket, or as part of somebody else's capture."""
        look = functools.partial(self._subject.tensors, call)
        if not is_capturing():
            self._queue_up(t.device for t in call.tensors)
        return run_eagerly(self._function, call, layout, look, rehearsal=False).result

    def _run(self, signature: Signature, call: Call, layout: Layout) -> Any:
        """Run eagerly, and learn what a capture needs to know."""
        devices = [t.device for t in (*call.tensors, *signature.watch.tensors)]
        self._queue_up([*devices, *filter(None, [signature.device])])
        rehearsal = any(device.type == "cuda" for device in devices) and not signature.uncapturable
        before = self._subject.reach(call) if rehearsal else None
        run = run_eagerly(
            self._function,
            call,
            layout,
            lambda: self._subject.tensors(call, signature.watch),
            rehearsal=rehearsal,
            written=signature.written,
        )
        signature.written |= run.written
        signature.last_moved = self._follow(signature, run.watch)
        signature.restless_runs = signature.restless_runs + 1 if signature.last_moved else 0
        if signature.device is None:
            signature.device = _device_among(devices + run.devices)
        if signature.is_on_gpu:
            self._turn = TURN
        if before is not None:
            signature.own |= self._subject.reach(call).changed_since(before)
        self._adopt_values(signature, call)
        if not signature.last_moved:
            signature.variants.current.rehearsed.add((layout.bucket, threading.get_ident()))
        return run.result

    def _queue_up(self, devices: Iterable[torch.device]) -> None:
        for device in set(devices):
            if device.type == "cuda":
                queue_up(self._pool, device.index)

    def _try_capture(self, signature: Signature, call: Call, layout: Layout) -> bool:
        """Whether the call has a graph, after capturing one if it is time to."""
        if layout.bucket in signature.graphs:
            return True
        if signature.uncapturable or not signature.is_on_gpu:
            return False
        try:
            if signature.restless_runs >= _MOST_RESTLESS_RUNS:
                signature.restless_runs = 0
                raise CaptureError(
                    f"{definition(self._function)}: {_replaces(signature.last_moved)}"
                )
            if (layout.bucket, threading.get_ident()) not in signature.variants.current.rehearsed:
                return False
            verdict = self._trials(signature, call, layout).verdict(definition(self._function))
        except LimitedStreamError:
            raise
        except CaptureError as error:
            self._fall_back(error)
            signature.uncapturable = True
            return False
        signature.variants.ignore(self._values(call), verdict.frozen)
        signature.graphs[layout.bucket] = verdict.graph
        verdict.graph.captured.instantiate()
        if verdict.frozen:
            self._warn_once(
                f"frozen {min(verdict.frozen)}",
                f"the step changes {listed(verdict.frozen)} in Python, which a replay will not. "
                "Two captures agree, but a later branch on it cannot be seen",
            )
        return True

    def _fall_back(self, error: CaptureError) -> None:
        if not self._options.fallback:
            cure = "To run such a step uncaptured, pass fallback='eager'."
            raise CaptureError(f"{error}\n{cure}") from error.__cause__
        self._warn_once("fallback", f"running eagerly, since the capture failed: {error}")

    def _trials(self, signature: Signature, call: Call, layout: Layout) -> Trials:
        record = functools.partial(self._capture, signature, call, layout)
        return Trials(record, functools.partial(self._subject.reach, call), signature.own)

    def _capture(self, signature: Signature, call: Call, layout: Layout) -> tuple[Graph, Work]:
        device, options = resolve(signature.device), self._options
        for name, tensor in zip(call.names(Role.COPIED), call.tensors, strict=True):
            if tensor.device != device:
                raise CaptureError(
                    f"{definition(self._function)}: {name!r} is on {tensor.device} but the step "
                    f"runs on {device}. Move it there before the call"
                )
        if signature.buffers is None:
            largest = layout.with_rows(max(options.padding.buckets, default=0))
            signature.buffers = list(map(allocate, call.tensors, largest))
        with torch.inference_mode(False):
            inputs = list(map(corner, signature.buffers, layout.shapes))
        versions = list(map(version_of, inputs))

        def run() -> tuple[Template, list[Tensor]]:
            result = call.invoke(self._function, inputs)
            watch = self._subject.tensors(call, signature.watch)
            if moved := watch.moved_since(signature.watch):
                raise CaptureError(_replaces(moved))
            template, outputs = take_apart(result, inputs, watch)
            return template, list(map(borrowed, outputs)) if options.copy_outputs else outputs

        generators, work = _gpu_generators(signature.watch), Work(device)
        captured, (template, outputs) = capture(
            run, device, self._pool, generators=generators, origin=self._function, work=work
        )
        work.add("the result", [*itertools.chain(*template.sources), *template.constants])
        signature.written |= {i for i, each in enumerate(inputs) if version_of(each) != versions[i]}
        signature.written |= template.returned_inputs  # Most likely as some kernel's `out`.
        return Graph(captured, inputs, outputs, template), work

    def _route(self, signature: Signature, call: Call, layout: Layout) -> Route:
        return Route(signature, layout, call.tensors, self._pool, self._options.copy_outputs)

    def _make_ready(
        self, call: Call, layout: Layout, reset: Callable[[], object] | None = None
    ) -> Signature:
        """Run the step until the call has a graph, or is known never to get one."""
        for _ in range(_MOST_RESTLESS_RUNS + 1):
            signature = self._signature(call, layout)
            if self._try_capture(signature, call, layout) or signature.uncapturable:
                return signature
            self._run(signature, call, layout)
            if reset is not None:
                reset()
                self._adopt_values(signature, call)
            if not signature.is_on_gpu:
                return signature
        raise CaptureError(
            f"{definition(self._function)}: static tensors move before every run, so the step "
            "cannot be captured. Let `reset` restore them in place, with copy_ or zero_"
        )

    def _count_change(self, message: str, topic: str, cause: str = "") -> None:
        self._changes[cause] += 1
        if self._changes[cause] >= _CHANGES_BEFORE_WARNING:
            self._warn_once(topic, message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"graphpdl: {message}", stacklevel=depth_of_caller())


@dataclass(frozen=True)
class Prepared:
    """One captured call, for the tools that measure and check it."""

    captured: Captured
    load: Callable[[], None]
    """Copies the arguments into the graph's buffers again."""
    run: Callable[[], Any]
    """Calls the bare function on those buffers, eagerly or inside the caller's own capture."""
    outputs: list[Tensor]
    """The graph's own, good until the next replay of any graph in its pool."""
    static: list[Tensor]
    inputs: list[Tensor]
    """The buffers that `load` fills."""
    generators: list[torch.Generator]
    """Those besides the default one that a capture of `run` must be told of."""


def prepare(step: Step, /, *args: Any, **kwargs: Any) -> Prepared:
    """Warm up and capture this call if need be, and load its arguments."""
    call = step._read(args, kwargs)
    with step._turn_for(call):
        layout = step._layout(call)
        if layout.oversized:
            raise ArgumentError(
                f"{layout.rows} rows are past the largest bucket, "
                f"{step._options.padding.buckets[-1]}, so the call has no graph; pass fewer rows"
            )
        known = [t.device for t in (*call.tensors, *step._subject.tensors(call).tensors)]
        _require_gpu(_device_among(known))
        signature = step._make_ready(call, layout)
        _require_gpu(signature.device)
        if layout.bucket not in signature.graphs:
            raise CaptureError("the step fell back to running eagerly, so it has no graph")
        route = step._route(signature, call, layout)
        route.load(call.tensors)
    return Prepared(
        route.graph.captured,
        functools.partial(route.load, call.tensors),
        functools.partial(call.invoke, step._function, route.graph.inputs),
        route.graph.outputs,
        signature.watch.tensors,
        route.graph.inputs,
        _gpu_generators(signature.watch),
    )


def has_graph(step: Step, /, *args: Any, **kwargs: Any) -> bool:
    """Whether `prepare` would find this call's graph, and so run nothing."""
    call = step._read(args, kwargs)
    with step._turn_for(call):
        layout = step._layout(call)
        return not layout.oversized and layout.bucket in step._signature(call, layout).graphs


def _gpu_generators(watch: Watch) -> list[torch.Generator]:
    return [each for each in watch.generators if each.device.type == "cuda"]


def _device_among(devices: Sequence[torch.device]) -> torch.device:
    """Where a step with tensors on these devices runs. Without kernels, one notice says so."""
    device = next(
        (d for d in devices if d.type == "cuda"), devices[0] if devices else resolve(None)
    )
    if device.type != "cuda" or gpu_of(device).capability != (9, 0):
        runs_kernels(device)  # On Hopper it may raise, though the step may have no op of ours.
    return device


def _require_gpu(device: torch.device | None) -> None:
    if device is None or device.type != "cuda":
        raise DeviceError(
            f"on {device} a step runs eagerly and has no graph; move its tensors to a CUDA GPU"
        )


def _replaces(path: str | None) -> str:
    return (
        f"the step replaces {path}, and a replay can only write to the memory that was captured. "
        "Allocate it once and update it in place, as transformers' StaticCache does"
    )
