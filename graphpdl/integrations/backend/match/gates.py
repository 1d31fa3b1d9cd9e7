"""A sigmoid gate on attention's result, whose logits follow each query in their product."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match.linear import is_bare
from graphpdl.integrations.backend.probe import LOUD, Region, agrees, is_analytic


@dataclass(frozen=True)
class Gate:
    product: Node
    nodes: tuple[Node, ...]
    end: Node
    """The gated result."""


def gate_of(fuser: Fuser, attention: Node) -> Gate | None:
    traced = fuser.traced
    end, *others = traced.consumers(attention) or {traced.output}
    result = traced.tensor(end, torch.bfloat16)
    if others or result is None or not result.is_contiguous() or traced.names(end) != ["mul"]:
        return None
    region = Region.of(traced, [end], lambda n: n is not attention and is_analytic(traced, n))
    products = [leaf for leaf in region.leaves if leaf is not attention]
    if len(region.leaves) != 2 or len(products) != 1 or not is_bare(fuser, products[0]):
        return None
    if any(map(traced.writers, region.leaves)):
        return None
    is_gate = partial(_is_gate, region, attention, products[0])
    found = fuser.verdicts.of(region, [attention, *products], is_gate)
    return Gate(products[0], region.nodes, end) if found else None


def _is_gate(region: Region, attention: Node, product: Node) -> bool:
    rows, heads, _, size = region.traced.value(attention).shape
    count = region.traced.value(product).numel()
    if count % rows or count < 2 * rows * heads * size:
        return False
    for magnitude in (1.0, LOUD):
        leaves = {leaf: each * magnitude for leaf, each in region.draw().items()}
        pairs = (
            leaves[product].reshape(rows, -1)[:, : 2 * heads * size].unflatten(1, (heads, 2, -1))
        )
        expected = leaves[attention] * pairs[:, :, 1:].sigmoid()
        values = region.run(leaves)
        if values is None or not agrees(values[region.outputs[0]], expected):
            return False
    return True
