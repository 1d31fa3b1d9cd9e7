"""Reading inputs, weights and states."""

import math
import re
from dataclasses import replace
from typing import Literal

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import FP8, Fp8
from graphpdl.pipeline.parallel.split import read_shard
from graphpdl.pipeline.registry import Kind
from graphpdl.pipeline.spec.arguments import Arguments
from graphpdl.pipeline.spec.document import NOTHING, Node, scalar_of
from graphpdl.pipeline.spec.dtypes import dtype_of, name_of, storage_of
from graphpdl.pipeline.spec.schema import ARANGE, AUTO, DECLARATION_KEYS, Declared, Role
from graphpdl.pipeline.spec.scope import Scope
from graphpdl.pipeline.spec.sizes import LARGEST, Dims, require_identifier
from graphpdl.pipeline.spec.stored import Arrangement, read_item
from graphpdl.runtime.ranks import Ranks

_MOST_DIMENSIONS = 8


class Declarations:
    def __init__(self, dims: Dims, ranks: Ranks, scope: Scope, arguments: Arguments) -> None:
        self._dims, self._ranks, self._scope, self._arguments = dims, ranks, scope, arguments
        self.latest: dict[str, Declared] = {}
        """The last that was read under each name."""

    def read(self, entries: dict[str, Node], role: Role) -> list[Declared]:
        """All their names come into scope first, so a weight's `else` may name a later one."""
        for name, node in entries.items():
            self._scope.declare(name, node, role)
        found = {name: self._declared(name, node, role) for name, node in entries.items()}
        self.latest |= found
        return list(found.values())

    def _declared(self, name: str, node: Node, role: Role) -> Declared:
        what = f"{role} {name!r}"
        fields = node.fields(what, *DECLARATION_KEYS[role])
        if not isinstance(fields["shape"].value, list):
            raise fields["shape"].mismatch(f"the shape of {what}", "a list such as [rows, columns]")
        sizes = fields["shape"].items()
        batched = role == "input" and bool(sizes) and sizes[0].value == self._dims.bucketed
        dims = replace(self._dims, shares={}) if role == "weight" else self._dims
        shape = tuple(dims.size(size, f"a size of {what}", 1) for size in sizes[batched:])
        auto = role != "input" and fields["dtype"].text("dtype").lower() == AUTO
        if role == "weight":
            format, dtype = (Fp8, FP8) if auto else storage_of(fields["dtype"])
        else:
            format, dtype = Plain, torch.bfloat16 if auto else dtype_of(fields["dtype"])
        declared = Declared(name, node.place, shape, dtype, batched, auto=auto, format=format)
        largest = declared.shape_at(max(self._dims.buckets, default=1))
        if len(largest) > _MOST_DIMENSIONS:
            raise node.place.error(
                f"{what} has {len(largest)} dimensions; expected at most {_MOST_DIMENSIONS}"
            )
        if math.prod(largest) > LARGEST:
            raise node.place.error(f"{what} has shape {list(largest)}, too big for any memory")
        if role == "input":
            require_identifier(name, node, role)
            if name == self._dims.bucketed:
                raise node.place.error(f"{name!r} is both an input and a dim; rename one")
            example = self._example(fields["example"], what) if "example" in fields else None
            return replace(declared, pad=_pad(fields.get("pad"), declared), example=example)
        if role == "state":
            if "scale_from" in fields and not auto:
                raise fields["scale_from"].place.error(f"{what}: `scale_from` needs `dtype: auto`")
            node = fields.get("scale_from", NOTHING)
            return replace(declared, keys=self._keys(node.items(), "scale_from", declared))
        if format is not Plain and len(shape) not in (2, 3):
            raise node.place.error(
                f"{what} is {'auto' if auto else format.name} with shape {list(shape)}; "
                "expected [N, K] or [E, N, K], or bf16"
            )
        keys, arrangements = self._stored(fields, "from", declared, dims)
        other_keys, other_arrangements = self._stored(fields, "or", declared, dims)
        if other_keys and not keys:
            raise fields["or"].place.error(f"{what}: `or` is an alternative to `from`; add one")
        fallback = self._scope.ref(fields["else"], f"{what}: else") if "else" in fields else None
        if fallback is not None and (fallback.role != "weight" or fallback.name == name):
            raise fields["else"].mismatch(f"{what}: else", "the name of another weight")
        if "when" in fields and fallback is None:
            raise fields["when"].place.error(f"{what}: `when` is a condition on `else`; add one")
        if "when" in fields and not self._arguments.read(
            fields["when"], f"{what}: when", Kind.FLAG
        ):
            fallback = None
        shard = None
        if "shard" in fields:
            joined = max(len(keys), len(other_keys))
            shard = read_shard(fields["shard"], what, shape, joined, self._dims, self._ranks)
        if other_keys != keys:
            declared = replace(
                declared, other_keys=other_keys, other_arrangements=other_arrangements
            )
        if "offset" in fields:
            declared = replace(declared, offset=self._offset(fields["offset"], declared))
        return replace(
            declared, keys=keys, arrangements=arrangements, fallback=fallback, shard=shard
        )

    def _stored(
        self, fields: dict[str, Node], field: str, weight: Declared, dims: Dims
    ) -> tuple[tuple[str, ...], tuple[Arrangement, ...]]:
        what = f"weight {weight.name!r}: {field}"
        items = [read_item(item, what, dims) for item in fields.get(field, NOTHING).items()]
        return self._keys([key for key, _ in items], field, weight), tuple(a for _, a in items)

    def _keys(self, nodes: list[Node], field: str, weight: Declared) -> tuple[str, ...]:
        keys = tuple(_key(node, field, weight, self._scope.depth) for node in nodes)
        if len({"$e" in key for key in keys}) > 1:
            raise nodes[0].place.error(
                f"weight {weight.name!r}: write $e in every key of `{field}`, or in none"
            )
        return keys

    def _offset(self, node: Node, weight: Declared) -> float:
        what = f"weight {weight.name!r}: offset"
        offset = self._arguments.read(node, what, Kind.NUMBER) or 0
        if isinstance(offset, bool) or not isinstance(offset, int | float) or math.isinf(offset):
            raise node.mismatch(what, "a finite number")
        if offset and (len(weight.shape) > 1 or not weight.dtype.is_floating_point):
            raise node.place.error(f"{what} is only for a vector of real numbers, such as a gain")
        return offset

    def _example(self, node: Node, what: str) -> int | Literal["arange"]:
        return ARANGE if node.value == ARANGE else self._dims.size(node, f"example of {what}")


def _key(node: Node, field: str, weight: Declared, depth: int) -> str:
    key = re.sub(r"\$\{([ie])\}", r"$\1", node.text(field))
    if re.search(r"\$(?![ie])", key):
        raise node.mismatch(field, "no $ but in $i, the round, and $e, the expert")
    if "$i" in key and depth == 0:
        raise node.place.error(f"{key!r} uses $i outside a repeat; move the weight into one")
    if "$e" in key and len(weight.shape) < 2:
        raise node.place.error(
            f"{key!r} stacks experts, but {weight.name!r} has shape {list(weight.shape)}; "
            "put their number first"
        )
    return key


def _pad(node: Node | None, declared: Declared) -> float | None:
    if node is None:
        return None
    what, dtype = f"pad of input {declared.name!r}", declared.dtype
    if not declared.batched:
        raise node.place.error(f"{what} has no use, since its shape starts with no bucketed dim")
    value = scalar_of(node.text(what))
    if dtype == torch.bool:
        fits = value in (False, True)
    elif dtype.is_floating_point:
        fits = isinstance(value, int | float) and not torch.finfo(dtype).max < abs(value) < math.inf
    else:
        fits = type(value) is int and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    if not fits or not isinstance(value, int | float):
        raise node.mismatch(what, f"a number that {name_of(dtype)} can hold")
    return value
