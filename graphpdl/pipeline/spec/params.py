"""The values of params: as written, computed from others, or one for each layer."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from graphpdl.pipeline.spec.document import Node, Scalar, scalar_of
from graphpdl.pipeline.spec.scope import Scope
from graphpdl.pipeline.spec.sizes import Dims, Number
from graphpdl.pipeline.words import choices

_LONGEST_CHAIN = 32
_OTHERWISE = "otherwise"


@dataclass(frozen=True)
class PerLayer:
    items: tuple[Scalar, ...]
    is_pattern: bool
    """A file's own list repeats. A model's must have an item for each layer."""

    def position(self, layer: int) -> int | None:
        if self.is_pattern and self.items:
            return layer % len(self.items)
        return layer if layer < len(self.items) else None


class Params:
    def __init__(
        self, entries: dict[str, Node], from_model: Collection[str], dims: Dims, scope: Scope
    ) -> None:
        self._nodes, self._dims, self._scope = entries, dims, scope
        self.values: dict[str, Scalar | PerLayer] = {}
        for name, node in entries.items():
            if name in dims.fixed or name == dims.bucketed:
                raise node.place.error(f"{name!r} is both a param and a dim; rename one")
            if isinstance(node.value, list):
                items = tuple(item.scalar(f"an item of param {name!r}") for item in node.value)
                self.values[name] = PerLayer(items, is_pattern=name not in from_model)
            else:
                self.values[name] = node.scalar(f"param {name!r}")
        self._lists = {k: v for k, v in self.values.items() if isinstance(v, PerLayer)}
        self._within_params = self._lists.keys() & {w for n in entries.values() for w in n.words()}
        self.enter(0)

    def __contains__(self, name: object) -> bool:
        return name in self.values

    def enter(self, layer: int) -> None:
        """From here on, lists give their items for this layer."""
        self._layer = layer
        self._computed: dict[tuple[str, int], Number] = {}

    def lists_in(self, node: Node) -> list[PerLayer]:
        """Those that reading `node` may consult."""
        named = self._lists.keys() & node.words() if self._lists else set()
        return [self._lists[name] for name in named | self._within_params]

    def value(self, name: str, user: Node, what: str) -> Scalar:
        value = self.values[name]
        if not isinstance(value, PerLayer):
            return value
        if self._scope.depth != 1:
            raise user.place.error(
                f"{what} uses {name!r}, which has a value for each layer; "
                "use it inside a repeat that is inside no other"
            )
        if (position := value.position(self._layer)) is None:
            raise user.place.error(
                f"{what} uses {name!r}, whose {len(value.items)} values do not reach layer "
                f"{self._layer}; give one for each layer"
            )
        return value.items[position]

    def mentions(self, node: Node) -> bool:
        """Whether it names a param or a dim."""
        dims = self._dims
        return any(w in self or w in dims.fixed or w == dims.bucketed for w in node.words())

    def computed(self, node: Node, what: str, chain: tuple[str, ...] = ()) -> Number:
        """Arithmetic over dims and params, on behalf of the params in `chain`."""
        names = dict.fromkeys(word for word in node.words() if word in self)
        numbers = {name: self.number(name, node, what, chain) for name in names}
        return self._dims.number(node, what, numbers, self.values)

    def number(self, name: str, user: Node, what: str, chain: tuple[str, ...] = ()) -> Number:
        """Quotes around a number make no difference, as in a step itself."""
        value = self.value(name, user, what)
        value = scalar_of(value) if isinstance(value, str) else value
        if isinstance(value, int | float) and not isinstance(value, bool):
            return value
        if (key := (name, self._scope.depth)) not in self._computed:
            node = Node(str(value), self._nodes[name].place)
            if not isinstance(value, str) or not ("**" in value or self.mentions(node)):
                raise user.place.error(
                    f"{what} {'uses' if user.value != name else 'is'} the param {name!r}, "
                    f"which is {value!r}; expected a number such as 2 or 0.5"
                )
            if name in chain or len(chain) == _LONGEST_CHAIN:
                raise node.place.error(
                    f"param {name!r} depends on itself, or on more than {_LONGEST_CHAIN} in a row "
                    f"({' uses '.join([*chain, name])}); give one a number"
                )
            self._computed[key] = self.computed(node, f"param {name!r}", (*chain, name))
        return self._computed[key]

    def chosen(self, node: Node) -> Node:
        """The case of a `match` that holds here.

        So that none holds by accident, the only default is that beside a lone `null`.
        """
        cases = dict(node.entries("a match"))
        subject = cases.pop("match")
        name = subject.text("match")
        value: Scalar = name  # As a block's parameter may give it.
        if name in self:
            value = self.value(name, subject, "match")
        elif name in self._dims.fixed:
            value = self._dims.fixed[name]
        wanted = scalar_of(value) if isinstance(value, str) else value
        if isinstance(wanted, str) and name in self and cases and all(map(_is_number, cases)):
            wanted = value = self.number(name, subject, "match")
        found = [case for key, case in cases.items() if scalar_of(key) == wanted]
        if cases.keys() == {"null", _OTHERWISE} and name in self and wanted is not None:
            return cases[_OTHERWISE]
        if len(found) == 1:
            return found[0]
        if name not in self and isinstance(wanted, str):
            cure = choices(name, [*self.values, *self._dims.fixed])
            raise subject.place.error(f"match: {name!r} is no param, dim or case; {cure}")
        where = f" in layer {self._layer}" if name in self._lists else ""
        raise subject.place.error(
            f"match: {name} is {value!r}{where}, which has {len(found) or 'no'} cases here; "
            f"expected exactly one of {', '.join(cases)[:200]}"
        )


def _is_number(text: str) -> bool:
    return type(scalar_of(text)) in (int, float)


def likeness(lists: list[PerLayer], layer: int) -> Hashable:
    """Equal for two layers that these lists do not tell apart."""
    positions = ((each, each.position(layer)) for each in lists)
    items = [() if at is None else each.items[at] for each, at in positions]
    return (*items, *map(type, items))  # 1, 1.0 and true differ to an op.
