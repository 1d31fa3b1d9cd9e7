"""The key `rope_from`, by which an `attention` step takes its RoPE scaling from config.json."""

import functools
import inspect
from collections.abc import Callable, Mapping

import torch

from graphpdl.errors import PipelineError
from graphpdl.ops.attention import attention
from graphpdl.pipeline.loading.rope_scaling import FORMULA_KEYS, RopeSettings, Scaling, scaling_of
from graphpdl.pipeline.registry import ROPE_FROM
from graphpdl.pipeline.spec.document import Node, Scalar
from graphpdl.pipeline.spec.schema import Declared, Ref

Operands = dict[str, Ref | Scalar]

_USUAL_THETA = inspect.signature(attention).parameters["rope_theta"].default
_LARGEST_HEAD = 1 << 12  # Past it the op refuses the step anyway.


class Ropes:
    """`settings` gives the set under a key. Without a config there is none, and nothing changes."""

    def __init__(self, settings: Callable[[str], RopeSettings] | None) -> None:
        self._settings = settings and functools.cache(settings)
        self.tables: dict[tuple[float, ...], Declared] = {}
        """A weight for each distinct table of frequencies."""
        self.notices: set[str] = set()

    def scaled(self, node: Node, operands: Operands, declared: Mapping[str, Declared]) -> Operands:
        """The step's operands, with the config's scaling in place of its own."""
        key = node.text(ROPE_FROM)
        has_angles = any(operands.get(name) for name in ("rope_frequencies", "rope_cos"))
        if self._settings is None or has_angles or not operands.get("rope", True):
            return operands
        cache, theta = operands["k_cache"], operands.get("rope_theta", _USUAL_THETA)
        shape = (
            declared[cache.name].shape if isinstance(cache, Ref) and cache.name in declared else ()
        )
        if not shape or shape[-1] > _LARGEST_HEAD:
            raise node.place.error(f"{ROPE_FROM} needs a k_cache that is declared with a head size")
        if not isinstance(theta, int | float) or not theta >= 1:
            raise node.place.error(f"attention: rope_theta is {theta!r}; expected 1 or more")
        try:
            scaling = scaling_of(self._settings(key), theta, shape[-1])
        except PipelineError as error:
            raise node.place.error(str(error)) from None
        self.notices |= {scaling.notice} if scaling.notice else set()
        kept = {name: value for name, value in operands.items() if name not in FORMULA_KEYS}
        return kept | self._operands_of(scaling, node, operands.get("scale"), shape[-1])

    def _operands_of(self, scaling: Scaling, node: Node, scale: object, size: int) -> Operands:
        operands: Operands = dict(scaling.formula)
        if table := scaling.frequencies:
            name = f"rope_frequencies.{len(self.tables)}"
            weight = Declared(name, node.place, (len(table),), torch.float32, values=table)
            operands["rope_frequencies"] = Ref(self.tables.setdefault(table, weight).name, "weight")
        scale = size**-0.5 if scale is None else scale
        if scaling.magnitude != 1 and isinstance(scale, int | float):
            operands["scale"] = scale * scaling.magnitude**2
        return operands
