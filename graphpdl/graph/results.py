"""A step's result, taken apart so that each call can be given its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

from graphpdl.errors import ArgumentError
from graphpdl.graph.buckets import Layout
from graphpdl.graph.call import ALWAYS_STATIC
from graphpdl.graph.tree import Branch, flatten, rebuild
from graphpdl.graph.watch import Watch, holds_tensors

_OUTPUT, _INPUT, _STATIC, _CONSTANT = range(4)


@dataclass(frozen=True)
class Template:
    outline: Branch | None
    sources: tuple[tuple[int, int], ...]
    """For each leaf, the list that it comes from and its index there."""
    constants: tuple[Any, ...]

    @property
    def returned_inputs(self) -> set[int]:
        return {index for source, index in self.sources if source == _INPUT}

    def fill(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], watch: Watch) -> Any:
        """The result, in which arguments and static objects are the caller's own."""
        lists = (outputs, inputs, watch.objects, self.constants)
        if self.outline is None:
            source, index = self.sources[0]
            return lists[source][index]
        return rebuild(self.outline, (lists[source][index] for source, index in self.sources))


def take_apart(
    result: Any, inputs: Sequence[Tensor], watch: Watch
) -> tuple[Template, list[Tensor]]:
    """The template of a result, and the tensors in it that are neither `inputs` nor static."""
    known = {id(tensor): (_INPUT, index) for index, tensor in enumerate(inputs)}
    known |= {id(value): (_STATIC, index) for index, value in enumerate(watch.objects)}

    def is_leaf(value: Any) -> bool:
        return id(value) in known or isinstance(value, (Tensor, Size, *ALWAYS_STATIC))

    leaves: list[Any] = []
    try:
        outline = flatten(result, leaves, is_leaf, holds_tensors)
    except RecursionError:
        raise ArgumentError(
            f"wrap: the step's result, a {type(result).__name__}, has an object that refers back "
            "to itself, so it cannot be copied. Return its tensors, or name it in watch=[...]"
        ) from None
    outputs: list[Tensor] = []
    constants: list[Any] = []
    for leaf in leaves:
        if id(leaf) not in known:
            source, found = (
                (_OUTPUT, outputs) if isinstance(leaf, Tensor) else (_CONSTANT, constants)
            )
            known[id(leaf)] = source, len(found)
            found.append(leaf)
    sources = tuple(known[id(leaf)] for leaf in leaves)
    return Template(outline, sources, tuple(constants)), [output.detach() for output in outputs]


def trimmed(outputs: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Without the padding rows of those outputs that have the bucket's number of rows."""
    if layout.rows == layout.bucket:
        return list(outputs)
    return [out[: layout.rows] if out.shape[:1] == (layout.bucket,) else out for out in outputs]


def arrive_late(outputs: Sequence[Tensor]) -> bool:
    """Whether the GPU may still be copying one to the CPU, whose own copies do not wait."""
    return any(output.is_cpu and output.is_pinned() for output in outputs)
