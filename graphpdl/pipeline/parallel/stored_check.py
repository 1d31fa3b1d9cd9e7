"""Refuses, from the config alone, a split that a quantised checkpoint's tensors would not allow."""

import re

import torch

from graphpdl.errors import ArgumentError
from graphpdl.formats.fp8 import Fp8
from graphpdl.pipeline.plan import Plan

_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore")


def require_whole_blocks(plan: Plan) -> None:
    """A module that may have been left in bf16 passes here, and is checked when it is read."""
    settings = plan.spec.quantization
    if not settings.get("weight_block_size"):
        return
    lists = (names for key in _EXEMPTIONS if isinstance(names := settings.get(key), list))
    exempt = {
        word for names in lists for name in names for word in re.findall(r"\w+", str(name))[-1:]
    }
    for weight in plan.weights.values():
        words = {word for key in weight.keys for word in key.split(".")}
        if weight.auto and weight.shard and weight.shard.along == "columns" and not words & exempt:
            layout = Fp8.pack(torch.empty(weight.shape, device="meta"))
            try:
                for span in weight.spans:
                    layout.narrow(-1, span)
            except ArgumentError as error:
                raise weight.place.error(f"weight {weight.name!r}: {error}") from None
