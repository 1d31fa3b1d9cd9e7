"""The two ends of a step: the embedding of its tokens, and the choice of the next."""

import torch

from graphpdl.integrations.backend import calls
from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.traced import name_of


def find_embeddings(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.nodes():
        if traced.names(node) != ["embedding"] or len(node.all_input_nodes) != 2:
            continue
        table, ids = sorted(
            node.all_input_nodes, key=lambda n: not traced.value(n).is_floating_point()
        )
        if not traced.is_stable(table):
            traced.refuse(node, "the step computes or writes its table")
            continue
        place = node.next
        if fuser.fuse(node, calls.embedding, ids=ids, table=table):
            fuser.require_range(place.prev, ids, len(traced.value(table)))


def find_argmaxes(fuser: Fuser) -> None:
    traced = fuser.traced
    for node in traced.nodes():
        if traced.names(node) != ["argmax"] or name_of(node) != "argmax":
            continue
        logits, (_, axis, *_) = node.all_input_nodes[0], (*traced.facts[node].work[0].args, None)
        value = traced.value(logits)
        is_last = (
            axis in (-1, value.dim() - 1)
            if axis is not None
            else value.shape[-1:] == (value.numel(),)
        )
        if not is_last or not value.dim() or not traced.is_pure(node):
            continue
        source = traced.origin(logits)
        if traced.names(source) == ["_to_copy"] and value.dtype == torch.float32:
            narrow = source.all_input_nodes[0]
            same = traced.value(narrow).shape[-1:] == value.shape[-1:]
            if same and not traced.writers(source) and not traced.writers(narrow):
                logits = narrow
        if fuser.is_ours(traced.root(logits)):
            fuser.fuse(node, calls.argmax, logits=logits)
