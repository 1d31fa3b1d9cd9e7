"""Which bucket a call falls in, and the shapes that its tensors are padded to."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphpdl.errors import ArgumentError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The padding of one call. The tuples have one entry for each of its tensors."""

    rows: int | None
    """None if no tensor is batched."""
    bucket: int | None
    """Equal to `rows` past the largest bucket."""
    oversized: bool
    batched: tuple[bool, ...]
    shapes: tuple[Shape, ...]
    fills: tuple[float, ...]

    def in_bucket(self, bucket: int) -> "Layout":
        """The layout in another bucket, of as many of the rows as fit."""
        rows = min(self.rows or 0, bucket)
        return Layout(rows, bucket, False, self.batched, self.with_rows(bucket), self.fills)

    def with_rows(self, rows: int) -> tuple[Shape, ...]:
        """The padded shapes that another bucket would have."""
        return tuple(
            (rows, *shape[1:]) if batched else shape
            for shape, batched in zip(self.shapes, self.batched, strict=True)
        )


@dataclass(frozen=True)
class Padding:
    """`wrap`'s options for padding, by argument name."""

    buckets: tuple[int, ...]
    """Ascending."""
    batched: frozenset[str] | None
    pad: Mapping[str, float]
    pad_to: Mapping[str, Mapping[int, int]]

    def layout(self, names: Sequence[str], shapes: Sequence[Shape]) -> Layout:
        """`names` gives the argument that each tensor belongs to."""
        batched = tuple(map(self._is_batched, names, shapes))
        rows = _rows([(n, s[0]) for n, s, b in zip(names, shapes, batched, strict=True) if b])
        bucket, oversized = rows, False
        if rows is not None:
            oversized = rows > self.buckets[-1]
            bucket = rows if oversized else self.buckets[bisect.bisect_left(self.buckets, rows)]
        padded = tuple(
            self._padded(name, shape, bucket if is_batched else None)
            for name, shape, is_batched in zip(names, shapes, batched, strict=True)
        )
        fills = tuple(self.pad.get(name, 0) for name in names)
        return Layout(rows, bucket, oversized, batched, padded, fills)

    def _is_batched(self, name: str, shape: Shape) -> bool:
        return bool(self.buckets and shape) and (self.batched is None or name in self.batched)

    def _padded(self, name: str, shape: Shape, bucket: int | None) -> Shape:
        sizes = list(shape) if bucket is None else [bucket, *shape[1:]]
        for dim, size in self.pad_to.get(name, {}).items():
            if not -len(shape) <= dim < len(shape):
                raise ArgumentError(
                    f"wrap: pad_to names dimension {dim} of {name!r}, whose shape is {list(shape)}"
                )
            if bucket is not None and dim % len(shape) == 0:
                raise ArgumentError(
                    f"wrap: both buckets and pad_to pad the first dimension of {name!r}; "
                    "drop it from pad_to, or leave it out of batched=[...]"
                )
            if shape[dim] > size:
                raise ArgumentError(
                    f"wrap: {name!r} has size {shape[dim]} in dimension {dim}; expected at most "
                    f"{size}. Raise its pad_to"
                )
            sizes[dim] = size
        return tuple(sizes)


def _rows(batched: list[tuple[str, int]]) -> int | None:
    if not batched:
        return None
    first, rows = batched[0]
    for name, other in batched:
        if other != rows:
            raise ArgumentError(
                f"wrap: {first!r} has {rows} rows but {name!r} has {other}; expected the same. "
                "Name the arguments that have a row for each token in batched=[...], and those "
                "that last from call to call in static=[...]"
            )
    return rows
