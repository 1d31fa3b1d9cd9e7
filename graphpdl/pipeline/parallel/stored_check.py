"""Refuses, from the config alone, a split that a quantised checkpoint's tensors would not allow."""

import re
from dataclasses import replace

import torch

from graphpdl.errors import ArgumentError
from graphpdl.formats.int4 import Int4
from graphpdl.pipeline.loading.quantization import ANY_MATRIX, Coverage, coverage_of
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.spec.schema import Declared


def require_stored_split(plan: Plan) -> None:
    """A module that may be stored otherwise passes here, and is checked when it is read."""
    cut = [w for w in plan.weights.values() if w.auto and w.shard and w.shard.along == "columns"]
    for coverage in coverage_of(plan.spec.quantization):
        # Makers match names as prefixes, suffixes, globs or regexes. All need the last word.
        alternatives = (each for name in coverage.exempt for each in name.split("|"))
        exempt = {word for each in alternatives for word in _words(each)[-1:]}
        for weight in cut:
            keys = weight.keys + weight.other_keys
            is_exempt = any(word in key for word in exempt for key in keys)
            if not is_exempt and any(_names(target, weight) for target in coverage.targets):
                _require_split(weight, coverage)


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name.removeprefix("re:"))


def _names(target: str, weight: Declared) -> bool:
    words = set(_words(target))
    return target == ANY_MATRIX or any(words <= set(key.split(".")) for key in weight.keys)


def _require_split(weight: Declared, coverage: Coverage) -> None:
    try:
        layout = coverage.format.pack(torch.empty(weight.shape, device="meta"))
    except ArgumentError:  # A maker may have left such a shape wide.
        return
    if isinstance(layout, Int4) and 0 < coverage.act_order_group < weight.shape[-1]:
        layout = replace(layout, order=torch.empty(weight.shape[-1], device="meta"))
    try:
        for span in weight.spans:
            layout.narrow(-1, span)
    except ArgumentError as error:
        raise weight.place.error(f"weight {weight.name!r}: {error}") from None
