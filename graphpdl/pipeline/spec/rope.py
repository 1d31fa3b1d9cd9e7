"""The key `rope_from`, by which a step that attends takes its RoPE scaling from config.json."""

import inspect
import math
from collections.abc import Mapping

import torch

from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.ops.attention import attention
from graphpdl.ops.attention.checks import rope_columns, why_no_head_size
from graphpdl.ops.checks import Checks
from graphpdl.pipeline.loading.model_config import Settings
from graphpdl.pipeline.loading.rope_scaling import FORMULA_KEYS, RopeSettings, Scaling, scaling_of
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
        if isinstance(columns := operands.get("rope_columns"), float) and math.isfinite(columns):
            operands = operands | {"rope_columns": int(columns)}  # As transformers rounds it.
        has_angles = any(operands.get(name) for name in ("rope_frequencies", "rope_cos"))
        if self._model is None or has_angles or not operands.get("rope", True):
            return operands
        try:
            if key is None:
                self._model.require_rope(["default"] + ["llama3"] * ("rope_factor" in operands))
                return operands
            settings = self._model.rope(key, self._reach)
            scale_step = _of_latent if "kv_cache" in operands else _of_heads
            scaling, changed = scale_step(settings, operands, declared)
        except PipelineError as error:
            raise node.place.error(str(error)) from None
        self.notices |= {scaling.notice} if scaling.notice else set()
        kept = {name: value for name, value in operands.items() if name not in FORMULA_KEYS}
        if table := scaling.frequencies:
            name = f"rope_frequencies.{len(self.tables)}"
            weight = Declared(name, node.place, (len(table),), torch.float32, values=table)
            changed["rope_frequencies"] = Ref(self.tables.setdefault(table, weight).name, "weight")
        return kept | changed


def _of_heads(
    settings: RopeSettings, operands: Operands, declared: Mapping[str, Declared]
) -> tuple[Scaling, Operands]:
    """For `attention`. Where a whole head turns, the magnitude can go into the scale."""
    if problem := why_no_head_size(size := _width("k_cache", operands, declared)):
        raise PipelineError(f"attention: {problem}")
    columns = _columns(operands, size)
    scaling = scaling_of(settings, _theta(operands), size, columns)
    changed: Operands = dict(scaling.formula)
    scale = size**-0.5 if operands.get("scale") is None else operands["scale"]
    if scaling.magnitude != 1 and columns not in (None, size):
        changed["rope_magnitude"] = scaling.magnitude
    elif scaling.magnitude != 1 and isinstance(scale, int | float):
        changed["scale"] = scale * scaling.magnitude**2
    return scaling, changed


def _of_latent(
    settings: RopeSettings, operands: Operands, declared: Mapping[str, Declared]
) -> tuple[Scaling, Operands]:
    """For `latent_attention`, whose cache holds the latent and then the columns that turn."""
    size = _width("kv_cache", operands, declared) - _width("kv_up", operands, declared)
    if size <= 0 or size % 2:
        raise PipelineError(f"kv_cache is {size} wider than kv_up; expected RoPE's pairs there")
    scaling = scaling_of(settings, _theta(operands), size)
    if scaling.formula:
        raise settings.refusal("rope_type", "another type for latent attention")
    changed: Operands = {} if scaling.magnitude == 1 else {"rope_magnitude": scaling.magnitude}
    if scaling.latent_growth != 1:
        if not isinstance(scale := operands.get("scale"), int | float):
            raise PipelineError(f"{settings.key}.mscale_all_dim multiplies `scale`; give one")
        changed["scale"] = scale * scaling.latent_growth
    return scaling, changed


def _width(name: str, operands: Operands, declared: Mapping[str, Declared]) -> int:
    tensor = operands[name]
    found = declared.get(tensor.name) if isinstance(tensor, Ref) else None
    if found is None or not found.shape:
        raise PipelineError(f"{ROPE_FROM} needs a {name} that is declared with a head size")
    return found.shape[-1]


def _columns(operands: Operands, size: int) -> int | None:
    if (columns := operands.get("rope_columns")) is None:
        return None
    try:
        return rope_columns(Checks("attention"), columns, size)
    except ArgumentError as error:
        raise PipelineError(str(error)) from None


def _theta(operands: Operands) -> float:
    theta = operands.get("rope_theta", _USUAL_THETA)
    if not isinstance(theta, int | float) or not 1 <= theta < 1e300:
        raise PipelineError(f"rope_theta is {theta!r}; expected a number from 1 up")
    return theta
