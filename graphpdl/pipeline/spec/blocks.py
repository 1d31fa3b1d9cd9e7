"""One use of a block: its file's tree, with the caller's values in place of each `$parameter`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from graphpdl.pipeline.spec.document import MOST_DEPTH, MOST_VALUES, Node, Place, section
from graphpdl.pipeline.spec.schema import BLOCK_KEYS, BODY_KEYS, REQUIRED
from graphpdl.pipeline.spec.stored import ITEM_KEYS
from graphpdl.pipeline.words import choices

_CHARACTERS_OF_A_VALUE = 64  # A longer text counts as several values.
_COUNTERS = ("i", "e")
_RESERVED = (*_COUNTERS, "op", "use", "match")
_NAMING_KEYS = ("from", "or", "scale_from", "name", "key")
_MENTION = re.compile(r"\$(?:\{(\w+)\}|(\w+))")


@dataclass
class Budget:
    """Blocks that use each other twice would double the pipeline with every file."""

    left: float = MOST_VALUES

    def spend(self, place: Place, values: float) -> None:
        self.left -= values
        if self.left < 0:
            raise place.error(
                f"with blocks expanded the pipeline passes the limit of {MOST_VALUES:,} values; "
                "write layers once, in a `repeat`"
            )


def used_from(root: Node, place: Place, budget: Budget) -> Node:
    """A copy whose errors also name `place`."""
    return _Copier(place, budget).copy(root)


def as_match(block: Node, use: Node, budget: Budget) -> Node | None:
    """If a parameter is a `match`, the step that chooses among a `use` for each of its cases."""
    given = use.entries("a step")
    defaults = section(block.entries("a block"), "takes")
    matches = {
        name: node if name in given else used_from(node, given["use"].place, budget)
        for name, node in (defaults | given).items()
        if name not in _RESERVED and isinstance(node.value, dict) and "match" in node.value
    }
    if not matches:
        return None
    first = next(iter(matches.values()))
    cases = {name: node.entries("a match") for name, node in matches.items()}
    choice = dict(first.entries("a match"))
    # Parameters that go by the same subject are chosen together, and not in every combination.
    alike = {
        name: own for name, own in cases.items() if own["match"].value == choice["match"].value
    }
    for key in [key for key in choice if key != "match"]:
        budget.spend(use.place, use.count)
        choice[key] = use.holding(given | {n: own[key] for n, own in alike.items() if key in own})
    return first.holding(choice)


def instance(block: Node, use: Node, budget: Budget) -> Node:
    """The block's weights, state and steps, as the step `use` asks for them."""
    given = dict(use.entries("a step"))
    named = given.pop("use")
    what = f"block {named.value!r}"
    fields = block.entries("a block")
    top = {key: node for key, node in fields.items() if key not in BODY_KEYS}
    body = {key: node for key, node in fields.items() if key in BODY_KEYS}
    heading = used_from(block.holding(top), named.place, budget)
    heading.holding(heading.entries(what) | body).fields(what, *BLOCK_KEYS)
    takes = section(heading.entries(what), "takes")
    for name in given:
        if name not in takes:
            cure = choices(name, takes)
            raise use.place_of(name).error(f"{what} has no parameter {name!r}; {cure}")
    for name, node in takes.items():
        if not name.isidentifier() or name in _RESERVED:
            raise node.place.error(
                f"parameter {name!r} needs a name of letters, digits and _, "
                f"other than {', '.join(_RESERVED)}"
            )
        if name not in given and node.value == REQUIRED:
            raise use.place.error(f"{what} needs the parameter {name!r}; add it")
        _require_value(given.get(name, node), name)
    copier = _Copier(named.place, budget, takes | given)
    filled = copier.copy(block.holding(body))
    for name, node in takes.items():
        if name not in copier.mentioned:
            raise node.place.error(f"parameter {name!r} is never used; write ${name}, or remove it")
    return filled


def _require_value(node: Node, name: str) -> None:
    """Steps cannot be passed, so each `use` stands in the file that its path is relative to."""

    def is_value(item: Node) -> bool:
        if isinstance(item.value, dict):
            return "key" in item.value and item.value.keys() <= {"key", *ITEM_KEYS.optional}
        return isinstance(item.value, str)

    if not all(map(is_value, node.items())):
        raise node.mismatch(f"parameter {name!r}", "a value, a list of values or a `match`")


@dataclass
class _Copier:
    used: Place
    budget: Budget
    parameters: Mapping[str, Node] | None = None
    mentioned: set[str] = field(default_factory=set)

    def copy(self, node: Node, under: str = "") -> Node:
        """`under` is the key whose value it is."""
        self.budget.spend(self.used, 1)
        node = self._moved(node)
        if isinstance(node.value, str):
            return self._scalar(node, node.value, under)
        if isinstance(node.value, list):
            node = node.holding([self.copy(item, under) for item in node.value])
        else:
            node = node.holding(self._entries(node.value))
        if node.height > MOST_DEPTH:
            raise node.place.error(f"parameters nest deeper than the limit of {MOST_DEPTH} levels")
        return node

    def _moved(self, node: Node) -> Node:
        return Node(node.value, Place(node.place.file, node.place.line, self.used), node.quoted)

    def _entries(self, entries: dict[str, Node]) -> dict[str, Node]:
        is_use = "use" in entries and "op" not in entries
        keeps_null = is_use or ("match" in entries and "op" not in entries)
        copies = {}
        for key, node in entries.items():
            moved = self._moved(node)
            name = self._text(key, moved.place, arithmetic=False)
            copy = moved if is_use and key == "use" else self.copy(node, key)
            if name in copies:
                raise moved.place.error(f"the key {name!r} is repeated; keep one")
            if keeps_null or node.is_null() or not copy.is_null():
                copies[name] = copy
        return copies

    def _scalar(self, node: Node, text: str, under: str) -> Node:
        """A parameter that stands alone keeps the caller's place, for errors in its value."""
        found = _MENTION.fullmatch(text)
        if found and (value := self._value(found, node.place)):
            self.budget.spend(self.used, value.count)
            return value
        return Node(
            self._text(text, node.place, under not in _NAMING_KEYS), node.place, node.quoted
        )

    def _text(self, text: str, place: Place, arithmetic: bool) -> str:
        def written(found: re.Match[str]) -> str:
            if (node := self._value(found, place)) is None:
                return found[0]
            if not isinstance(node.value, str) or node.is_null():
                raise node.mismatch(f"{found[0]} in {text[:80]!r}", "a single value, not null")
            self.budget.spend(self.used, len(node.value) / _CHARACTERS_OF_A_VALUE)
            # Without brackets, `2 * $width` would double only the first term of `a + b`.
            compound = arithmetic and not re.fullmatch(r"[\w.${}]+", node.value)
            return f"({node.value})" if compound else node.value

        self.budget.spend(self.used, len(text) // _CHARACTERS_OF_A_VALUE)
        return _MENTION.sub(written, text)

    def _value(self, found: re.Match[str], place: Place) -> Node | None:
        name = found[1] or found[2]
        if self.parameters is None or name in _COUNTERS:
            return None
        if name not in self.parameters:
            raise place.error(
                f"`takes` has no parameter {name[:80]!r}; {choices(name, self.parameters)}"
            )
        self.mentioned.add(name)
        return self.parameters[name]
