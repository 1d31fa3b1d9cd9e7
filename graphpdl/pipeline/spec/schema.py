"""The pipeline format's keys, and what a file becomes once its names all resolve."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.packed import Format
from graphpdl.pipeline.parallel.split import Shard
from graphpdl.pipeline.registry import Op
from graphpdl.pipeline.spec.document import Keys, Node, Place, Scalar, scalar_of
from graphpdl.pipeline.spec.sizes import Dims
from graphpdl.pipeline.spec.stored import Arrangement
from graphpdl.runtime.ranks import Ranks

Role = Literal["input", "weight", "state", "result"]

VERSION = 1
AUTO = "auto"
REQUIRED = "required"
ARANGE: Literal["arange"] = "arange"
FILE_KEYS = Keys(
    ("version", "steps", "outputs"),
    (
        "name",
        "extends",
        "dims",
        "params",
        "config",
        "supports",
        "skips",
        "split",
        "inputs",
        "weights",
        "state",
    ),
)
BODY_KEYS = ("weights", "state", "steps")
BLOCK_KEYS = Keys(("version", "steps"), ("takes", "weights", "state"))
REPEAT_KEYS = Keys(("repeat", "steps"), ("start", "weights", "state"))
STEP_KINDS = ("op", "match", "use", "repeat")
"""A step is of the first kind whose key it has."""
DECLARATION_KEYS = {
    "input": Keys(("shape", "dtype"), ("pad", "example")),
    "weight": Keys(("shape", "dtype"), ("from", "or", "else", "when", "shard", "offset")),
    "state": Keys(("shape", "dtype"), ("scale_from",)),
}


def step_kind(entries: Mapping[str, Node]) -> str | None:
    return next((kind for kind in STEP_KINDS if kind in entries), None)


def require_version(root: Node) -> None:
    """Before anything else, since another version's keys would be named as mistakes."""
    version = root.entries("the file").get("version")
    if version is not None and scalar_of(version.text("version")) != VERSION:
        raise version.mismatch("version", f"{VERSION}, the only one that this graphpdl reads")


@dataclass(frozen=True)
class Ref:
    """A use of a name. `depth` counts the repeats around its declaration, whose rounds it gets."""

    name: str
    role: Role
    depth: int = 0


@dataclass(frozen=True)
class Declared:
    """An input, a weight or a state."""

    name: str
    place: Place
    shape: tuple[int, ...]
    """For a batched input, the shape of one row."""
    dtype: torch.dtype
    batched: bool = False
    pad: float | None = None
    example: int | Literal["arange"] | None = None
    """What fills an input that a tool has to make up."""
    auto: bool = False
    """Whether loading settles its `dtype`. Until then a weight is FP8, and a KV cache bf16."""
    format: Format = Plain
    keys: tuple[str, ...] = ()
    """A weight's `from`, or a KV cache's `scale_from`."""
    other_keys: tuple[str, ...] = ()
    """A weight's `or`: how other checkpoints store it."""
    arrangements: tuple[Arrangement, ...] = ()
    other_arrangements: tuple[Arrangement, ...] = ()
    """One for each of `keys` and of `other_keys`."""
    offset: float = 0
    """What is added to the values under its keys."""
    fallback: Ref | None = None
    """A weight's `else`."""
    shard: Shard | None = None
    values: tuple[float, ...] = ()
    """Of a weight that is computed from the model's config."""

    @property
    def spans(self) -> tuple[range, ...]:
        """Of this rank's part of a weight; empty where it holds it all."""
        return () if self.shard is None else self.shard.spans

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of this rank's part of a weight."""
        return self.shape if self.shard is None else self.shard.shape_of(self.shape)

    def shape_at(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape) if self.batched else self.shape


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    place: Place
    op: Op
    tensors: dict[str, Ref]
    scalars: dict[str, Scalar]
    out: tuple[Ref, ...]
    once: frozenset[str] = frozenset()
    """Tensors that only rank 0 passes. On the others `scalars` has None to go in their place."""


@dataclass(frozen=True)
class Body:
    """What the file holds, or one round of a repeat."""

    place: Place
    weights: list[Declared] = field(default_factory=list)
    state: list[Declared] = field(default_factory=list)
    steps: list[Step | Repeat] = field(default_factory=list)


@dataclass(frozen=True)
class Repeat:
    place: Place
    rounds: range
    """The values of $i."""
    bodies: list[Body]
    """One for all rounds, or one for each. Rounds that are alike share theirs."""
    left_out: range
    """The later rounds that it would have without the caller's dims."""


@dataclass(frozen=True)
class Spec:
    name: str
    dims: Dims
    params: Mapping[str, object]
    inputs: dict[str, Declared]
    body: Body
    outputs: tuple[str, ...]
    ranks: Ranks
    quantization: Mapping[str, Any]
    """The `quantization_config` of the model's config."""
    notices: tuple[str, ...] = ()
    """What loading is to warn of."""
    skips: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each part of a checkpoint that is not run, how its keys start."""
