"""The `tuned` section of a pipeline file: reading it, and applying what fits of it.

docs/tuning.md has the format. A tuning only ever changes speed, so one that does not fit is left
out with a notice, and never stops a pipeline from loading.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from graphpdl.errors import ArgumentError
from graphpdl.formats.weight import Weight, format_of
from graphpdl.ops.checks import Checks
from graphpdl.ops.dispatch import steered
from graphpdl.pipeline.execute import TunedPlan, with_steps
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.registry import is_built_in
from graphpdl.pipeline.rehearse import check_steps
from graphpdl.pipeline.spec.document import Node, Scalar
from graphpdl.pipeline.spec.dtypes import name_of
from graphpdl.pipeline.spec.schema import Step
from graphpdl.runtime.device import H100, Gpu, gpu_of, log
from graphpdl.runtime.jit.program import Call, intercepting

SECTION = "tuned"
VERSION = 1
ARGUMENTS = ("overlap_ratio", "prefetch_ratio", "pdl")
"""The knobs that are arguments of ops. All others are launch settings."""
_ALIASES = {"unasked": "unissued", "unused": "unconsumed"}
"""Other spellings that stored triggers may have."""


class Knob(NamedTuple):
    step: str
    name: str


Settings = Mapping[Knob, Scalar]


@dataclass(frozen=True)
class Tuning:
    gpu: str
    bucket: int
    weights: Mapping[str, str]
    """The dtype and shape of each, in the first round of a repeat."""
    settings: Settings
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Written for people, and never read back."""

    def replaces(self, other: Tuning) -> bool:
        return (self.gpu, self.bucket, self.weights) == (other.gpu, other.bucket, other.weights)

    def to_dict(self) -> dict[str, Any]:
        steps: dict[str, dict[str, Any]] = {}
        for (step, name), value in self.settings.items():
            own = steps.setdefault(step, {})
            (own if name in ARGUMENTS else own.setdefault("launch", {}))[name] = value
        facts = {"version": VERSION, "gpu": self.gpu, "bucket": self.bucket}
        return {**facts, "weights": dict(self.weights), "notes": dict(self.notes), "steps": steps}


def set_apart(root: Node) -> tuple[Node, list[Node]]:
    """A file's pipeline, and the entries of its `tuned` section."""
    fields = dict(root.entries("the file"))
    entries = fields.pop(SECTION).items() if SECTION in fields else []
    return replace(root, value=fields), entries


def read_tunings(entries: Sequence[Node]) -> list[Tuning | None]:
    """None stands for an entry in a later version of the format."""
    return [_read_tuning(entry) for entry in entries]


def apply_tunings(
    file: str,
    plan: Plan,
    weights: Mapping[str, Weight],
    tunings: Sequence[Tuning | None],
    device: torch.device,
) -> Plan:
    """The plan with the tunings that fit it, given meta `weights`. One notice tells of losses."""
    if not tunings:
        return plan
    gpu = gpu_of(device) if device.type == "cuda" else None
    fitting, reason = _fitting(tunings, gpu, describe_weights(plan, weights), buckets_of(plan))
    if not fitting:
        log.warning(f"graphpdl: {file} {reason}, so the defaults apply; tune it again")
        return plan
    tuned, lost = {}, set[Knob]()
    for bucket, tuning in fitting.items():
        kept = Probe(plan, weights, bucket, gpu or H100).applicable(tuning.settings)
        lost |= tuning.settings.keys() - kept.keys()
        tuned[bucket] = tuned_steps(plan, kept)
    if lost:
        names = ", ".join(f"{knob.name} of {knob.step!r}" for knob in sorted(lost))
        log.warning(
            f"graphpdl: {file} has tuned settings that no longer apply, and their defaults are "
            f"used: {names}; tune it again"
        )
    return TunedPlan(plan.spec, plan.weights, plan.state, plan.calls, tuned)


def buckets_of(plan: Plan) -> tuple[int, ...]:
    """A pipeline without batched inputs has the one bucket 1."""
    batched = any(declared.batched for declared in plan.spec.inputs.values())
    return plan.spec.dims.buckets if batched else (1,)


def steps_by_key(plan: Plan) -> dict[str, Step]:
    """Steps under their names. The second of a name is "name#2"."""
    seen: Counter[str] = Counter()
    steps = {}
    for step in dict.fromkeys(call.step for call in plan.calls):
        seen[step.name] += 1
        steps[step.name + (f"#{seen[step.name]}" if seen[step.name] > 1 else "")] = step
    return steps


def describe_weights(plan: Plan, weights: Mapping[str, Weight]) -> dict[str, str]:
    """What a tuning depends on. The number of rounds and a cache's length are left free."""
    first_rounds = {call.step: call for call in reversed(plan.calls)}
    used = {call.tensors[key] for step, call in first_rounds.items() for key in step.tensors}
    return {
        name: f"{_kind_of(weight)} {'x'.join(map(str, weight.shape))}".strip()
        for name, weight in weights.items()
        if name in used
    }


def _kind_of(weight: Weight) -> str:
    format = format_of(weight)
    return name_of(weight.dtype) if format.has_gemms else format.name


def settings_of(step: str, settings: Settings) -> dict[str, Scalar]:
    return {knob.name: value for knob, value in settings.items() if knob.step == step}


def tuned_steps(plan: Plan, settings: Settings) -> dict[Step, Step]:
    return {
        step: _tuned_step(step, own)
        for key, step in steps_by_key(plan).items()
        if (own := settings_of(key, settings))
    }


@dataclass(frozen=True)
class Effect:
    """What one step does under some settings."""

    offered: Mapping[str, Sequence[Scalar]]
    """The values that each launch setting may take, the default first."""
    calls: Sequence[Call]


class Probe:
    """Calls graphpdl's own ops on meta tensors, to see what settings would make of one bucket."""

    def __init__(self, plan: Plan, weights: Mapping[str, Weight], bucket: int, gpu: Gpu) -> None:
        self.steps, self._gpu = steps_by_key(plan), gpu
        self._arguments: dict[Step, dict[str, Any]] = {}
        self._effects: dict[Hashable, Effect] = {}

        def spy(step: Step, /, **arguments: Any) -> Any:
            self._arguments.setdefault(step, arguments)
            return step.op.function(**arguments)

        ours = [step for step in self.steps.values() if is_built_in(step.op)]
        spied = with_steps(plan, {s: _calling(s, functools.partial(spy, s)) for s in ours})
        dims = replace(plan.spec.dims, buckets=(bucket,))
        check_steps(replace(spied, spec=replace(plan.spec, dims=dims)), weights)

    def effect(self, key: str, settings: Settings) -> Effect | None:
        """None for a step that cannot be seen into, such as a user's op."""
        step, own = self.steps[key], settings_of(key, settings)
        if step not in self._arguments:
            return None
        case = step, frozenset(own.items())
        if case not in self._effects:
            calls: list[Call] = []
            with steered(own, self._gpu) as offered, intercepting(calls.append):
                step.op.function(**self._arguments[step] | _scalars(step, own))
            self._effects[case] = Effect(offered, calls)
        return self._effects[case]

    def applicable(self, settings: Settings) -> Settings:
        """Without those that name a step, a knob or a value that there is not."""
        kept = {}
        for key in {knob.step for knob in settings} & self.steps.keys():
            effect = self.effect(key, settings)
            offered = effect.offered if effect else {}
            taken = _scalars(self.steps[key], settings_of(key, settings))
            for name, value in settings_of(key, settings).items():
                if name in taken if name in ARGUMENTS else value in offered.get(name, ()):
                    kept[Knob(key, name)] = value
        return dict(sorted(kept.items()))


def takes(step: Step, argument: str) -> bool:
    """A step's own `pdl: false` may be there for safety, so no tuning lifts it."""
    return argument in step.op.kinds and (argument != "pdl" or bool(step.scalars.get("pdl", True)))


def _scalars(step: Step, own: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: own[name] for name in ARGUMENTS if name in own and takes(step, name)}


def _tuned_step(step: Step, own: Mapping[str, Scalar]) -> Step:
    def function(**arguments: Any) -> Any:
        with steered(own):
            return step.op.function(**arguments)

    tuned = _calling(step, function) if own.keys() - ARGUMENTS else step
    return replace(tuned, scalars=step.scalars | _scalars(step, own))


def _calling(step: Step, function: Callable[..., Any]) -> Step:
    return replace(step, op=replace(step.op, function=function))


def _fitting(
    tunings: Sequence[Tuning | None],
    gpu: Gpu | None,
    weights: Mapping[str, str],
    buckets: Sequence[int],
) -> tuple[dict[int, Tuning], str]:
    """The first that fits each bucket, or else why none does. A CPU plans with any GPU's."""
    readable = [tuning for tuning in tunings if tuning is not None]
    here = [tuning for tuning in readable if gpu is None or tuning.gpu == gpu.title]
    alike = [tuning for tuning in here if tuning.weights == weights]
    fitting = {tuning.bucket: tuning for tuning in reversed(alike) if tuning.bucket in buckets}
    if not readable:
        return {}, "was tuned by a later graphpdl"
    if gpu and not here:
        return {}, f"was tuned on {readable[0].gpu} and this is {gpu.title}"
    if not alike:
        then = here[0].weights
        name = next(name for name in (*weights, *then) if weights.get(name) != then.get(name))
        was, now = then.get(name, "absent"), weights.get(name, "absent")
        return {}, f"was tuned with weight {name!r} {was}, and here it is {now}"
    return fitting, f"was tuned for the buckets {sorted({t.bucket for t in alike})} only"


def _read_tuning(entry: Node) -> Tuning | None:
    version = entry.entries("a tuning").get("version")
    if version is not None and _counting_number(version, "the version of a tuning") > VERSION:
        return None
    fields = entry.fields("a tuning", ["version", "gpu", "bucket", "weights", "steps"], ["notes"])
    settings: dict[Knob, Scalar] = {}
    for step, node in fields["steps"].entries("the steps of a tuning").items():
        own = dict(node.fields(f"the tuning of {step!r}", [], [*ARGUMENTS, "launch"]))
        launch = own.pop("launch").entries("launch") if "launch" in own else {}
        values = {name: value.scalar(name) for name, value in (launch | own).items()}
        ratios = {name: values[name] for name in ARGUMENTS if name in values}
        try:
            Checks(f"the tuning of {step!r}").scheduling(ratios.pop("pdl", True), **ratios)
        except ArgumentError as error:
            raise node.place.error(str(error)) from None
        if isinstance(trigger := values.get("trigger"), str):
            count, _, word = trigger.partition(" ")
            values["trigger"] = f"{count} {_ALIASES[word]}" if word in _ALIASES else trigger
        settings |= {Knob(step, name): value for name, value in values.items()}
    weights = fields["weights"].entries("the weights of a tuning")
    return Tuning(
        fields["gpu"].text("gpu"),
        _counting_number(fields["bucket"], "bucket"),
        {name: node.text(f"weight {name!r}") for name, node in weights.items()},
        settings,
    )


def _counting_number(node: Node, what: str) -> int:
    value = node.scalar(what)
    if type(value) is not int or value < 1:
        raise node.mismatch(what, "a whole number from 1 up")
    return value
