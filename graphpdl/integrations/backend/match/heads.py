"""What lies between the q, k and v products and attention: head norms and RoPE."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.caches import MismatchError
from graphpdl.integrations.backend.match.gates import Gate
from graphpdl.integrations.backend.match.linear import is_bare
from graphpdl.integrations.backend.match.norms import normalised
from graphpdl.integrations.backend.probe import LOUD, Region, StandIn, Values, agrees, is_analytic

_MOST_STEPS = 40  # From a product to attention.
_MAGNITUDES = (1e-3, 1.0, LOUD)  # The first shows a norm's epsilon.
_UNUSUAL = "what it does to q, k and v is not an RMSNorm of each head, then RoPE"


class _Table(NamedTuple):
    """Where each row's cosines, or its sines, are found."""

    place: int
    """Among the region's leaves and nodes."""
    width: int
    start: int
    step: int


class _Rope(NamedTuple):
    cos: _Table
    sin: _Table
    interleaved: bool
    pairs: int


class _Form(NamedTuple):
    rope: _Rope | None
    flags: tuple[str, ...]
    """Those of `attention` that are set."""


@dataclass(frozen=True)
class Heads:
    """Attention does all of it, given the products side by side."""

    products: list[Node]
    region: Region
    norms: dict[str, Any]
    form: _Form
    rows: int

    def arguments(self, fuser: Fuser, before: Node) -> dict[str, Any]:
        rope, arguments = self.form.rope, self.norms | dict.fromkeys(self.form.flags, True)
        if rope is None:
            return arguments
        nodes = (*self.region.leaves, *self.region.nodes)
        cos, sin = (
            fuser.traced.emit(before, angles, nodes[table.place], self.rows, rope.pairs, *table[1:])
            for table in rope[:2]
        )
        return arguments | {"rope_cos": cos, "rope_sin": sin, "rope_interleaved": rope.interleaved}


def angles(table: Tensor, rows: int, count: int, width: int, start: int, step: int) -> Tensor:
    real = torch.view_as_real(table.resolve_conj()) if table.is_complex() else table
    return real.reshape(-1, width)[:, start::step][:, :count].expand(rows, count)


def heads_of(
    fuser: Fuser, qkv: list[Node], users: set[Node], rows: int, size: int, gate: Gate | None
) -> Heads:
    """`qkv` are the three as attention gets them, and only `users` may use them."""
    traced = fuser.traced
    paths = [_path(fuser, each) for each in qkv]
    inner = set().union(*paths)
    sources = ([each for each in sorted(path) if is_bare(fuser, each)] for path in paths)
    products = list(dict.fromkeys(itertools.chain(*sources)))
    if not all(paths):
        raise MismatchError("q, k or v does not come from a linear through a norm and RoPE alone")
    if gate is not None and gate.product is not products[0]:
        raise MismatchError("its gate does not come from the product that gives q")
    users = users.union(gate.nodes if gate else ())
    if any(not set(node.users) <= inner | users for node in inner):
        raise MismatchError("q, k or v is also used elsewhere")

    def holds(node: Node) -> bool:
        if node in inner:
            return node not in products
        return is_analytic(traced, node) and not traced.is_stable(node)

    region = Region.of(traced, qkv, holds)
    norms = [[each for each in path if fuser.is_ours(each, calls.norm)] for path in paths[:2]]
    arguments = _norm_arguments(norms)
    # Only what the products' own arithmetic reads can be a table, and so is no more than it was.
    tables = [
        n for node in sorted(inner - set(products)) for n in node.all_input_nodes if n not in inner
    ]
    tables = [each for each in dict.fromkeys(tables) if traced.tensor(each) is not None]
    tables = list(dict.fromkeys([*tables, *map(traced.root, tables)]))
    if any(map(traced.writers, (*inner, *tables))):
        raise MismatchError("the step writes q, k, v or RoPE's angles in place")
    gains = [arguments.get("q_norm"), arguments.get("k_norm")]
    identify = partial(
        _identify, fuser, region, products, arguments, tables, rows, size, bool(gate)
    )

    def at_every_magnitude() -> _Form | str:
        first, *others = set(map(identify, _MAGNITUDES))
        return _UNUSUAL if others else first

    found = fuser.verdicts.of(
        region, [*products, *gains, gate.product if gate else None], at_every_magnitude
    )
    if isinstance(found, str):
        raise MismatchError(found)
    return Heads(products, region, arguments, found, rows)


def _path(fuser: Fuser, end: Node) -> set[Node]:
    """`end`, the products that it comes from, and the nodes between."""
    known: dict[Node, bool] = {}

    def leads_back(node: Node, steps: int) -> bool:
        if node not in known:
            passes = fuser.is_ours(node, calls.norm) or is_analytic(fuser.traced, node)
            inputs = node.all_input_nodes if passes and steps < _MOST_STEPS else []
            found = [leads_back(each, steps + 1) for each in inputs]
            known[node] = is_bare(fuser, node) or any(found)
        return known[node]

    leads_back(end, 0)
    return {node for node, leads in known.items() if leads}


def _norm_arguments(norms: list[list[Node]]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, found in zip(("q_norm", "k_norm"), norms, strict=True):
        for norm in found[:1]:
            given = norm.kwargs
            arguments |= {name: given["gain"], "eps": given["eps"]}
            arguments["norm_offset"] = given.get("offset", 0.0)
    return arguments


def _identify(
    fuser: Fuser,
    region: Region,
    products: list[Node],
    norms: dict[str, Any],
    tables: list[Node],
    rows: int,
    size: int,
    gated: bool,
    magnitude: float,
) -> _Form | str:
    """What it applies besides the norms of q and k, or else why attention cannot do its work."""
    stand_ins = {n: _as_norm(n) for n in region.nodes if fuser.is_ours(n, calls.norm)}
    leaves = region.draw()
    for leaf in leaves.keys() & {*products, norms.get("q_norm"), norms.get("k_norm")}:
        leaves[leaf] = leaves[leaf] * magnitude
    values = region.run(leaves, stand_ins)
    if values is None or any(values[each].numel() % (rows * size) for each in region.outputs):
        return _UNUSUAL
    q, k, v = (values[each].reshape(rows, -1, size) for each in region.outputs)
    counts = [q.shape[1] * (1 + gated), k.shape[1], v.shape[1]]
    total = sum(leaves[each].numel() for each in products)
    if k_equals_v := total == rows * sum(counts[:2]) * size:
        counts.pop()
    elif total != rows * sum(counts) * size:
        return _UNUSUAL
    whole = torch.cat([leaves[each].reshape(rows, -1) for each in products], 1)
    given = list(whole.view(rows, -1, size).split(counts, 1))
    given = [given[0][:, :: 1 + gated], given[1], given[-1]]
    for i, name in enumerate(("q_norm", "k_norm")):
        if name in norms:
            if len(gain := values[norms[name]]) != size:
                return _UNUSUAL
            normed = normalised(given[i], gain, norms["eps"], offset=norms["norm_offset"])
            given[i] = normed.view_as(given[i])
    ones = torch.ones(size, dtype=v.dtype)
    v_norm = "eps" in norms and agrees(v, normalised(given[2], ones, norms["eps"]))
    if not (v_norm or agrees(v, given[2])):
        return _UNUSUAL
    chosen = {"gated": gated, "k_equals_v": k_equals_v, "v_norm": v_norm}
    flags = tuple(name for name, is_set in chosen.items() if is_set)
    if agrees(q, given[0]) and agrees(k, given[1]):
        return _Form(None, flags)
    # Partial RoPE leaves the last columns as they are.
    count = next(
        (n for n in range(1, size // 2) if agrees(q[..., 2 * n :], given[0][..., 2 * n :])),
        size // 2,
    )
    order = (*region.leaves, *region.nodes)
    found = [
        (table, angles(values[node], rows, count, *table[1:]))
        for node in tables
        if node in order and values[node] is not None
        for table in _tables_in(values[node], order.index(node), rows, count)
    ]
    for (cos, sin), interleaved in itertools.product(
        itertools.permutations(found, 2), (False, True)
    ):
        pairs = zip((q, k), given, strict=False)
        if all(agrees(y, _rotated(x, cos[1], sin[1], interleaved)) for y, x in pairs):
            return _Form(_Rope(cos[0], sin[0], interleaved, count), flags)
    return _UNUSUAL


def _as_norm(node: Node) -> StandIn:
    def stand_in(values: Values) -> Tensor:
        given: Any = fx.map_arg(node.kwargs, values.__getitem__)
        return normalised(**given).view(given["shape"])

    return stand_in


def _tables_in(value: Tensor, place: int, rows: int, count: int) -> Iterator[_Table]:
    """It may hold one set of angles for all rows or one for each, alone or beside another."""
    numbers = value.numel() * (2 if value.is_complex() else 1)
    if numbers in (count, rows * count):
        yield _Table(place, count, 0, 1)
    if numbers in (2 * count, 2 * rows * count):
        for start, step in ((0, 1), (count, 1), (0, 2), (1, 2)):
            yield _Table(place, 2 * count, start, step)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    axis = -1 if interleaved else -2
    x, rest = x.tensor_split([2 * cos.shape[1]], -1)
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    cos, sin = cos[:, None], sin[:, None]
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2), rest], -1)
