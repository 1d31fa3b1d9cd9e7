"""Attention of one token a row over a static cache, with the cache's update.

Nothing is assumed of the mask, the position or the angles: the kernel gets them as they are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.caches import Cache, MismatchError, cache_of, strided
from graphpdl.integrations.backend.match.gates import gate_of
from graphpdl.integrations.backend.match.heads import Heads, heads_of
from graphpdl.integrations.backend.match.linear import joined, place_joined
from graphpdl.integrations.backend.match.scores import spelt_out
from graphpdl.integrations.backend.traced import Facts, Traced, bound

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def find(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.nodes():
        try:
            if node.target is F.scaled_dot_product_attention:
                _match(fuser, node, node, bound(node, *_POSITIONAL))
            elif found := spelt_out(fuser, node):
                _match(fuser, node, *found)
        except MismatchError as error:
            traced.refuse(node, str(error))
    for node in traced.nodes():
        if traced.is_unused(node):  # Emitted for a match that failed.
            traced.erase(node)


def _match(fuser: Fuser, node: Node, first: Node, given: dict[str, Any]) -> None:
    """`first` reads the queries and the keys, and `node` the values. SDPA is both."""
    traced = fuser.traced
    query, result = traced.value(given["query"]), traced.value(node)
    if query.dim() != 4 or query.shape[2] != 1:
        raise MismatchError("it has more than one query in a row, and so is not a decode step")
    if result.shape != query.shape:
        raise MismatchError("its result differs in shape from its queries, as in latent attention")
    if given.get("dropout_p") or given.get("is_causal"):
        raise MismatchError("it has dropout, or is_causal")
    if any(traced.value(given[name]).dim() != 4 for name in ("key", "value")):
        raise MismatchError("its keys and values are not [rows, heads, positions, head size]")
    if not result.is_contiguous() or result.dtype != torch.bfloat16:
        raise MismatchError("its result is not contiguous bfloat16")
    keys, values = cache_of(traced, given["key"], first), cache_of(traced, given["value"], node)
    _require_undisturbed(traced, keys, values, first, node)
    rows, context, _, size = keys.shape
    if len(query) != rows or traced.value(keys.new).dtype != torch.bfloat16:
        raise MismatchError("its cache is not bfloat16 with a row for each query")

    arguments: dict[str, Any] = {
        "k_cache": traced.emit(node, strided, keys.root, keys.shape, keys.strides, keys.offset),
        "v_cache": traced.emit(
            node, strided, values.root, values.shape, values.strides, values.offset
        ),
        **{key: given.get(key) for key in ("scale", "soft_cap", "sinks")},
        "shape": tuple(result.shape),
        **_visible(traced, node, given.get("attn_mask"), rows, context),
    }
    pages = f"pages_{rows}"
    arguments["block_tables"] = traced.constant(
        node, pages, lambda: torch.arange(rows, dtype=torch.int32, device=result.device)[:, None]
    )
    index = traced.emit(node, from_the_start, keys.index, context) if keys.wraps else keys.index
    arguments["write_positions"] = traced.emit(node, torch.broadcast_to, index, (rows,))

    qkv = [given["query"], keys.new, values.new]
    gate, users = gate_of(fuser, node), {first, keys.write, values.write}
    try:
        heads = _from_products(fuser, node, heads_of(fuser, qkv, users, rows, size, gate))
        _require_accepted(fuser, arguments | heads, result.device)
        arguments |= heads
    except MismatchError as error:
        gate = None
        arguments["qkv"] = traced.emit(node, side_by_side, qkv, rows)
        traced.refuse(arguments["qkv"], str(error))
        _require_accepted(fuser, arguments, result.device)

    writes = traced.storages(keys.root) | traced.storages(values.root)
    facts = Facts(result, writes=writes, direct=True, trace=traced.facts[node].trace)
    fuser.require_range(node, index, context)
    fused = traced.place(node, facts, calls.attention, **arguments)
    traced.replace(node, fused)
    if gate is not None:
        shape = tuple(traced.value(gate.end).shape)
        traced.replace(gate.end, traced.emit(gate.end, torch.reshape, fused, shape))
    for write in (keys.write, values.write):
        traced.redirect(write, write.all_input_nodes[0], list(write.users))
        traced.erase(write)


def _from_products(fuser: Fuser, node: Node, heads: Heads) -> dict[str, Any]:
    whole, *others = heads.products
    if others:
        if (operands := joined(fuser, heads.products, node)) is None:
            raise MismatchError("q, k and v are not products of one input, in one format")
        whole = place_joined(fuser, heads.products, node, operands)
    return {"qkv": whole, **heads.arguments(fuser, node)}


def _require_accepted(fuser: Fuser, arguments: dict[str, Any], device: torch.device) -> None:
    if (reason := fuser.objection(calls.attention, arguments, device)) is not None:
        raise MismatchError(reason)


def _require_undisturbed(
    traced: Traced, keys: Cache, values: Cache, first: Node, node: Node
) -> None:
    """The writes move down to the attention, so nothing on the way may notice."""
    if (keys.index, keys.wraps) != (values.index, values.wraps) or keys.write is values.write:
        raise MismatchError("its keys and values are not written at one position")
    own = {keys.write, values.write, keys.copy, values.copy, first, node}
    memory = traced.storages(keys.root) | traced.storages(values.root)
    start = other = min(keys.write, values.write)
    while (other := other.next) is not node:
        if other not in own and traced.reads(other) & memory:
            raise MismatchError("something else uses its cache between the update and attention")
    for copy, reader in ((keys.copy, first), (values.copy, node)):
        if copy is not None and traced.writers(copy):
            raise MismatchError("the step writes to a copy of its cache")
        if copy is not None and traced.consumers(copy) != {reader}:
            raise MismatchError("its repeated keys or values are also used elsewhere")
    if any(traced.is_written(each, start, node) for each in (keys.index, keys.new, values.new)):
        raise MismatchError("the step changes the position, keys or values after it wrote them")


def _visible(traced: Traced, node: Node, mask: Any, rows: int, context: int) -> dict[str, Node]:
    if mask is None:
        device = traced.value(node).device
        last = traced.constant(
            node, f"last_{rows}_{context}", lambda: torch.full([rows], context - 1, device=device)
        )
        return {"positions": last}
    value = traced.value(mask)
    if value.dtype != torch.bool:
        raise MismatchError("its mask is added to the scores, and is not boolean")
    if value.dim() > 2 and value.shape[-3] != 1:
        raise MismatchError("its mask differs from head to head")
    by_row = traced.emit(node, mask_by_row, mask, rows, context)
    return {"mask": by_row, "positions": traced.emit(node, last_visible, by_row)}


def mask_by_row(mask: Tensor, rows: int, context: int) -> Tensor:
    return mask.expand(rows, 1, 1, context)[:, 0, 0]


def last_visible(mask: Tensor) -> Tensor:
    """So that the kernel reads no further than it must."""
    positions = torch.arange(mask.shape[1], dtype=torch.int32, device=mask.device)
    return positions.where(mask, 0).amax(1)


def from_the_start(index: Tensor, size: int) -> Tensor:
    return index.where(index >= 0, index + size)


def side_by_side(parts: list[Tensor], rows: int) -> Tensor:
    return torch.cat([each.reshape(rows, -1) for each in parts], 1)
