"""The key `rope_from`, by which an `attention` step takes its RoPE scaling from config.json."""

import inspect
from collections.abc import Mapping

import torch

from graphpdl.errors import PipelineError
from graphpdl.ops.attention import attention
from graphpdl.ops.attention.checks import why_no_head_size
from graphpdl.pipeline.loading.model_config import Settings
from graphpdl.pipeline.loading.rope_scaling import FORMULA_KEYS, Scaling, scaling_of
from graphpdl.pipeline.registry import ROPE_FROM
from graphpdl.pipeline.spec.document import Node, Scalar
from graphpdl.pipeline.spec.schema import Declared, Ref

Operands = dict[str, Ref | Scalar]

_USUAL_THETA = inspect.signature(attention).parameters["rope_theta"].default


class Ropes:
    """Without a `model` nothing changes. `reach` is the most tokens that a table addresses."""

    def __init__(self, model: Settings | None, reach: int | None) -> None:
        self._model, self._reach = model, reach
        self.tables: dict[tuple[float, ...], Declared] = {}
        """A weight for each distinct table of frequencies."""
        self.notices: set[str] = set()

    def scaled(self, node: Node, operands: Operands, declared: Mapping[str, Declared]) -> Operands:
        """The step's operands, with the config's scaling in place of its own."""
        key = None if node.is_null() else node.text(ROPE_FROM)
        has_angles = any(operands.get(name) for name in ("rope_frequencies", "rope_cos"))
        if self._model is None or has_angles or not operands.get("rope", True):
            return operands
        try:
            if key is None:
                self._model.require_rope(["default"] + ["llama3"] * ("rope_factor" in operands))
                return operands
            size = _head_size(operands, declared)
            scaling = scaling_of(self._model.rope(key, self._reach), _theta(operands), size)
        except PipelineError as error:
            raise node.place.error(str(error)) from None
        self.notices |= {scaling.notice} if scaling.notice else set()
        kept = {name: value for name, value in operands.items() if name not in FORMULA_KEYS}
        return kept | self._operands_of(scaling, node, operands.get("scale"), size)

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


def _head_size(operands: Operands, declared: Mapping[str, Declared]) -> int:
    cache = operands["k_cache"]
    if not isinstance(cache, Ref) or cache.name not in declared or not declared[cache.name].shape:
        raise PipelineError(f"{ROPE_FROM} needs a k_cache that is declared with a head size")
    if problem := why_no_head_size(size := declared[cache.name].shape[-1]):
        raise PipelineError(f"attention: {problem}")
    return size


def _theta(operands: Operands) -> float:
    theta = operands.get("rope_theta", _USUAL_THETA)
    if not isinstance(theta, int | float) or not 1 <= theta < 1e300:
        raise PipelineError(f"attention: rope_theta is {theta!r}; expected a number from 1 up")
    return theta
