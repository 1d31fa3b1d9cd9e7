"""From a YAML tree to a `Spec`, by reading its steps from top to bottom."""

import difflib
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path

from graphpdl.errors import PipelineError
from graphpdl.pipeline.loading.model_config import Config
from graphpdl.pipeline.loading.quantization import settings_key
from graphpdl.pipeline.loading.text_model import as_read_by
from graphpdl.pipeline.parallel.split import with_shares
from graphpdl.pipeline.registry import ROPE_FROM, STEP_KEYS, Kind, known_ops, own_keys
from graphpdl.pipeline.spec.arguments import Arguments
from graphpdl.pipeline.spec.declarations import Declarations
from graphpdl.pipeline.spec.document import MOST_VALUES, NOTHING, Node, Place, section
from graphpdl.pipeline.spec.params import Params, likeness
from graphpdl.pipeline.spec.rope import Ropes
from graphpdl.pipeline.spec.schema import (
    FILE_KEYS,
    REPEAT_KEYS,
    STEP_KINDS,
    Body,
    Ref,
    Repeat,
    Spec,
    Step,
    step_kind,
)
from graphpdl.pipeline.spec.scope import Scope
from graphpdl.pipeline.spec.settings import Chosen, reach_of, read_settings
from graphpdl.pipeline.spec.sizes import Dims, Overrides, read_dims
from graphpdl.pipeline.words import choices
from graphpdl.runtime.ranks import ALONE, Ranks


def read_spec(
    root: Node, overrides: Overrides | None, config: Config | None = None, ranks: Ranks = ALONE
) -> Spec:
    """`root` is a composed tree."""
    fields = root.fields("a pipeline", *FILE_KEYS)
    named = fields.get("name", NOTHING)
    name = named.text("name") if named.value else Path(root.place.file).stem
    if config is not None:
        config = as_read_by(config, section(fields, "config"), section(fields, "supports"))
    chosen = read_settings(fields, overrides, config)
    dims = with_shares(chosen.dims, section(fields, "split"), ranks, name)
    if ranks.count > 1 and not dims.shares:
        raise root.place.error(
            f"{name} does not say how {ranks.count} ranks are to divide it; add `split`, as in "
            "blocks/decoder.yaml, or run it in one process"
        )
    reader = _Reader(chosen._replace(dims=dims), ranks)
    inputs = {one.name: one for one in reader.declarations.read(section(fields, "inputs"), "input")}
    body = reader.fill(Body(root.place), fields)
    body.weights.extend(reader.ropes.tables.values())
    outputs = reader.outputs(fields["outputs"])
    settings = config and config.get(settings_key(config))
    quantization = settings if isinstance(settings, Mapping) else {}
    params, notices = reader.params.values, tuple(sorted(reader.ropes.notices))
    skips = {
        part: tuple(item.text(f"skips: {part}") for item in node.items())
        for part, node in section(fields, "skips").items()
    }
    return Spec(name, dims, params, inputs, body, outputs, ranks, quantization, notices, skips)


class _Reader:
    def __init__(self, chosen: Chosen, ranks: Ranks) -> None:
        self._dims, self._ranks, self._ops = chosen.dims, ranks, known_ops(ranks)
        self._scope = Scope()
        self.params = Params(chosen.params, chosen.from_model, self._dims, self._scope)
        self._arguments = Arguments(self._dims, self.params, self._scope)
        self.declarations = Declarations(self._dims, ranks, self._scope, self._arguments)
        self.ropes = Ropes(chosen.model, reach_of(chosen.dims))
        self._reread = 0
        self._own_dims = Dims()
        with suppress(PipelineError):  # The file's own dims need not be valid once replaced.
            self._own_dims = read_dims(chosen.sizes, None)

    def fill(self, body: Body, fields: dict[str, Node], is_block: bool = False) -> Body:
        body.weights.extend(self.declarations.read(section(fields, "weights"), "weight"))
        body.state.extend(self.declarations.read(section(fields, "state"), "state"))
        if not fields["steps"].items() and not (is_block and section(fields, "weights")):
            raise fields["steps"].place.error("steps is empty; expected at least one step")
        for node in fields["steps"].items():
            self._add(body, node)
        return body

    def outputs(self, node: Node) -> tuple[str, ...]:
        if not node.items():
            raise node.place.error("outputs is empty; name at least one result")
        for item in node.items():
            if self._scope.ref(item, "outputs").role == "weight":
                raise item.place.error(f"outputs: {item.value!r} is a weight; expected a result")
        return tuple(dict.fromkeys(item.text("outputs") for item in node.items()))

    def _add(self, body: Body, node: Node) -> None:
        entries = node.entries("a step")
        kind = step_kind(entries)
        if kind == "op":
            body.steps.append(self._step(node, entries["op"]))
        elif kind == "use":
            self.fill(body, entries["use"].entries("a block"), is_block=True)
        elif kind == "match":
            for step in self.params.chosen(node).items():
                self._add(body, step)
        elif kind == "repeat" or "steps" in entries:
            body.steps.append(self._repeat(node))
        else:
            near = ((k, difflib.get_close_matches(k, map(str.lower, entries))) for k in STEP_KINDS)
            cures = (
                f"did you mean {k!r} where it says {found[0]!r}?" for k, found in near if found
            )
            raise node.place.error(
                f"a step needs the key 'op', 'use', 'repeat' or 'match'; {next(cures, 'add one')}"
            )

    def _repeat(self, node: Node) -> Repeat:
        """Its body is read once for each kind of layer that the lists in it tell apart."""
        fields = node.fields("a repeat", *REPEAT_KEYS)
        place, rounds, left_out = fields["repeat"].place, _rounds(fields, self._dims), range(0)
        with suppress(PipelineError):
            left_out = range(rounds.stop, _rounds(fields, self._own_dims).stop)
        is_outermost = self._scope.depth == 0
        lists = self.params.lists_in(node) if is_outermost else []
        self._charge(place, len(rounds) * len(lists))
        kinds: dict[Hashable, Body] = {}
        steps: dict[Hashable, Step] = {}
        bodies = []
        for layer in rounds if lists and rounds else [0]:
            if (kind := likeness(lists, layer)) not in kinds:
                self._charge(place, node.count if kinds else 0)
                if is_outermost:
                    self.params.enter(layer)
                with self._scope.round(runs=bool(rounds)):
                    kinds[kind] = _sharing(self.fill(Body(place), fields), steps)
            bodies.append(kinds[kind])
        return Repeat(place, rounds, bodies, left_out)

    def _charge(self, place: Place, values: int) -> None:
        self._reread += values
        if self._reread > MOST_VALUES:
            raise place.error(
                f"layers that differ take the pipeline past the limit of {MOST_VALUES:,} values; "
                "repeat less"
            )

    def _step(self, node: Node, op_node: Node) -> Step:
        op = self._ops.get(wanted := op_node.text("op"))
        if op is None:
            raise op_node.place.error(
                f"there is no op {wanted!r}; {choices(wanted, self._ops)} (an op of your own needs "
                "gp.register_op first, which a command runs with --import MODULE)"
            )
        keys = node.entries("a step") if op.takes_any_key else [*op.kinds, *own_keys(op)]
        fields = node.fields(op.name, op.required, keys)
        given = {k: self._arguments.settled(v) for k, v in fields.items() if k not in STEP_KEYS}
        rope = given.pop(ROPE_FROM, Node("", node.place)) if ROPE_FROM in own_keys(op) else None
        once = {k: inner for k, v in given.items() if (inner := self._arguments.once(op, k, v))}
        arguments = {
            key: self._arguments.read(value, f"{op.name}: {key}", op.kinds.get(key, Kind.ANY))
            for key, value in (given | once).items()
        }
        if rope is not None:
            arguments = self.ropes.scaled(rope, arguments, self.declarations.latest)
        out = self._scope.bind_all(fields["out"], f"{op.name}: out") if "out" in fields else ()
        default = (fields["out"].items() or [fields["out"]])[0] if out else op_node
        name = fields.get("name", default).text(f"{op.name}: name")
        tensors = {key: value for key, value in arguments.items() if isinstance(value, Ref)}
        scalars = {key: value for key, value in arguments.items() if not isinstance(value, Ref)}
        scalars |= dict.fromkeys(once if self._ranks.rank else ())
        return Step(name, node.place, op, tensors, scalars, out, frozenset(once))


def _rounds(fields: dict[str, Node], dims: Dims) -> range:
    start = dims.size(fields["start"], "start", least=0) if "start" in fields else 0
    return range(start, start + dims.size(fields["repeat"], "repeat", least=0))


def _sharing(body: Body, known: dict[Hashable, Step]) -> Body:
    """A step that is the same in two kinds of layer stays one step, with one tuning."""
    seen: Counter[Hashable] = Counter()
    for index, step in enumerate(body.steps):
        if isinstance(step, Step):
            operands = tuple(step.tensors.items()), repr(step.scalars), step.once, step.out
            seen[key := (step.place, step.name, step.op, operands)] += 1
            body.steps[index] = known.setdefault((key, seen[key]), step)
    return body
