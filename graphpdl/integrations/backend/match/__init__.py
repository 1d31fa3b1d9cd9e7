"""Finds the parts of a graph that our ops compute, and fuses them."""

from graphpdl.integrations.backend.fusing import Fuser
from graphpdl.integrations.backend.match import (
    attention,
    epilogues,
    experts,
    linear,
    norms,
    routers,
    tokens,
)
from graphpdl.integrations.backend.tidy import merge_repeats

_PASSES = (
    linear.find,
    epilogues.fold_biases,
    experts.find,
    routers.fold,
    tokens.find_embeddings,
    norms.find,
    attention.find,
    epilogues.fold_activations,
    epilogues.fold_residuals,
    linear.join_siblings,
    norms.fold,
    tokens.find_argmaxes,
)


def fuse_all(fuser: Fuser) -> None:
    for each in _PASSES:
        each(fuser)
    merge_repeats(fuser.traced)
