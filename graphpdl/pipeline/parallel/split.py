"""How ranks divide a pipeline: their shares of its dims, and of its weights. All pure."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphpdl.pipeline.spec.document import Keys, Node
from graphpdl.pipeline.spec.sizes import Dims
from graphpdl.pipeline.words import choices
from graphpdl.runtime.ranks import Ranks

EVENLY, OR_REPEAT, OR_WHOLE = RULES = ("evenly", "or_repeat", "or_whole")
AXES = ("experts", "heads", "rows", "columns")
SHARD_KEYS = Keys((), AXES)

_MOST_SUGGESTED = 64


@dataclass(frozen=True)
class Shard:
    """The part of a weight that this rank holds."""

    along: str
    axis: int
    """Counted from the last."""
    dims: tuple[str, ...]
    spans: tuple[range, ...]
    """The indices on that axis. There are none where this rank holds them all."""

    @property
    def is_summed(self) -> bool:
        """Whether a product with it is only this rank's part of a sum."""
        return self.along in ("experts", "columns")

    def shape_of(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        shape = list(whole)
        shape[self.axis] = sum(map(len, self.spans)) or shape[self.axis]
        return tuple(shape)


def share_of(size: int, rule: str, rank: int, count: int) -> range | None:
    """None if the rule does not let `count` ranks divide `size`."""
    if size % count == 0:
        return range(rank * size // count, (rank + 1) * size // count)
    if rule == OR_REPEAT and count % size == 0:
        return range(own := rank * size // count, own + 1)
    return range(size) if rule == OR_WHOLE else None


def with_shares(dims: Dims, entries: Mapping[str, Node], ranks: Ranks, name: str) -> Dims:
    """`entries` are those of the `split` section of the pipeline `name`."""
    rules = {dim: _rule(dim, node, dims) for dim, node in entries.items()}

    def divides(count: int) -> bool:
        return all(share_of(dims.fixed[d], rule, 0, count) is not None for d, rule in rules.items())

    shares = {}
    for dim, rule in rules.items():
        if (share := share_of(dims.fixed[dim], rule, ranks.rank, ranks.count)) is None:
            *fewer, most = map(str, filter(divides, range(1, _MOST_SUGGESTED + 1)))
            cure = f"use {', '.join(fewer)} or {most} ranks" if fewer else "use one rank"
            raise entries[dim].place.error(
                f"{name} cannot be split: {dim} is {dims.fixed[dim]}, which {ranks.count} ranks "
                f"cannot share equally; {cure}"
            )
        shares[dim] = share
    return replace(dims, shares=shares, rules=rules)


def read_shard(
    node: Node, what: str, shape: tuple[int, ...], joined: int, dims: Dims, ranks: Ranks
) -> Shard:
    """For a weight whose rows are those of `joined` tensors.

    Each dim that `node` lists counts the units of one stretch. All units are equally long, unless
    each gives its length, as in `heads * head_size`.
    """
    what = f"{what}: shard"
    if not isinstance(node.value, dict) or len(node.value) != 1:
        raise node.mismatch(what, "one of rows, columns or experts with dims, as in {rows: heads}")
    ((along, listed),) = node.fields(what, *SHARD_KEYS).items()
    axis = {"rows": -min(len(shape), 2), "columns": -1}.get(along, -len(shape))
    if len(shape) < (2 if along in ("experts", "columns") else 1):
        raise node.place.error(f"{what}: the shape {list(shape)} has no {along}")
    stretches = [_stretch(item, what, dims) for item in listed.items()]
    names = tuple(name for name, _ in stretches)
    lengths = [length for _, length in stretches if length]
    if lengths and len(lengths) < len(names):
        raise listed.place.error(f"{what}: give each dim its length, as in heads * 1, or give none")
    if not any(names) or (along != "rows" and len(names) > 1):
        raise listed.mismatch(f"{what}: {along}", "a dim of `split`; only rows take several")
    if along == "rows" and len(names) < joined:
        raise node.place.error(
            f"{what}: its rows join {joined} tensors, and a rank needs its share of each; "
            "list a dim for every one, as in {rows: [width, width]}"
        )
    uncut = Shard(along, axis, names, spans=())
    if uncut.is_summed and (rule := dims.rules[names[0]]) != EVENLY:
        raise node.place.error(
            f"{what}: under {rule}, several ranks could add the same {along} to a sum; "
            f"split {names[0]} {EVENLY}"
        )
    counts = [dims.fixed.get(name, 1) for name in names]
    if lengths and (total := sum(map(operator.mul, counts, lengths))) != shape[axis]:
        raise node.place.error(f"{what}: it has {shape[axis]} {along}, and these add up to {total}")
    if ranks.count == 1:
        return uncut
    if not lengths and (not (units := sum(counts)) or shape[axis] % units):
        raise node.place.error(
            f"{what}: its {shape[axis]} {along} are no multiple of {' + '.join(names)} = {units}"
        )
    start, spans = 0, []
    for name, length in zip(names, lengths or [shape[axis] // units] * len(names), strict=True):
        share = dims.shares.get(name, range(1))
        spans.append(range(start + share.start * length, start + share.stop * length))
        start += dims.fixed.get(name, 1) * length
    return uncut if sum(map(len, spans)) == shape[axis] else replace(uncut, spans=tuple(spans))


def _stretch(node: Node, what: str, dims: Dims) -> tuple[str, int | None]:
    """Its dim and the length of a unit. `whole(size)` has no dim, and goes to every rank."""
    if whole := re.fullmatch(r"whole *\((.*)\)", node.text(what)):
        return "", dims.size(Node(whole[1], node.place), what, 1)
    name, times, length = map(str.strip, node.text(what).partition("*"))
    if name not in dims.shares:
        cure = choices(name, dims.shares)
        raise node.place.error(f"{what}: {name!r} is no dim of `split`; {cure}")
    return name, dims.size(Node(length, node.place), what, 1) if times else None


def _rule(dim: str, node: Node, dims: Dims) -> str:
    if dim == dims.bucketed:
        raise node.place.error(f"split: {dim!r} has buckets, and every rank gets all its rows")
    if dim not in dims.fixed:
        raise node.place.error(f"split: there is no dim {dim!r}; {choices(dim, dims.fixed)}")
    rule = node.text(f"split: {dim}").lower()
    if rule not in RULES:
        raise node.place.error(f"split: {dim} is {node.value!r}; {choices(rule, RULES)}")
    return rule
