"""An item of a weight's `from`: a checkpoint's key, and how to rearrange the tensor under it."""

from __future__ import annotations

from dataclasses import dataclass

from graphpdl.pipeline.spec.document import Keys, Node
from graphpdl.pipeline.spec.sizes import Dims

ITEM_KEYS = Keys(("key",), ("rows", "columns", "take", "reshape", "transpose"))

_AXES = {"rows": -2, "columns": -1}


@dataclass(frozen=True)
class Arrangement:
    """What is done to a stored tensor: it is de-interleaved, reshaped, and then transposed."""

    axis: int = -2
    lengths: tuple[int, ...] = ()
    """Of the parts that take turns along `axis`."""
    taken: tuple[int, ...] = ()
    """The parts that the result holds, each in one stretch."""
    reshape: tuple[int, ...] = ()
    transpose: bool = False


AS_STORED = Arrangement()


def read_item(node: Node, what: str, dims: Dims) -> tuple[Node, Arrangement]:
    if not isinstance(node.value, dict):
        return node, AS_STORED
    fields = node.fields(what, *ITEM_KEYS)

    def sizes(key: str) -> tuple[int, ...]:
        if not isinstance(fields[key].value, list) or not fields[key].value:
            raise fields[key].mismatch(f"{what}: {key}", "a list of sizes")
        return tuple(dims.size(item, f"{what}: {key}", 1) for item in fields[key].items())

    along = [key for key in _AXES if key in fields]
    if len(along) > 1 or ("take" in fields and not along):
        raise node.place.error(f"{what} needs either `rows` or `columns` to list its parts")
    lengths = sizes(along[0]) if along else ()
    taken = tuple(range(len(lengths)))
    if "take" in fields:
        taken = (dims.size(fields["take"], f"{what}: take", 0),)
        if taken[0] >= len(lengths):
            raise fields["take"].mismatch(f"{what}: take", f"0 to {len(lengths) - 1}")
    transpose = "transpose" in fields and fields["transpose"].scalar(f"{what}: transpose")
    if not isinstance(transpose, bool):
        raise fields["transpose"].mismatch(f"{what}: transpose", "true or false")
    axis = _AXES[along[0] if along else "rows"]
    reshape = sizes("reshape") if "reshape" in fields else ()
    if transpose and len(reshape) == 1:
        raise node.place.error(f"{what}: a vector has nothing to transpose")
    return fields["key"], Arrangement(axis, lengths, taken, reshape, transpose)
