"""Where each weight comes from. A recipe is chosen and checked first, and followed later."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.formats import FORMATS
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import FP8, Fp8
from graphpdl.formats.int4 import Int4
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.packed import Format, Packed
from graphpdl.formats.weight import Weight, packed_of, weight_of
from graphpdl.pipeline.loading.checkpoint import Checkpoint
from graphpdl.pipeline.loading.deferred import Deferred, Part
from graphpdl.pipeline.loading.four_bit import four_bit_part, keys_for
from graphpdl.pipeline.loading.model_config import Config
from graphpdl.pipeline.loading.parts import (
    SCALE_SUFFIXES,
    compressed,
    cut,
    kept,
    rounded,
    scales_of,
    widened,
)
from graphpdl.pipeline.loading.quantization import Scheme, rounds_again, scheme_of
from graphpdl.pipeline.loading.rearranged import is_stored_transposed, rearranged
from graphpdl.pipeline.loading.seeded import Normal, distributions, seeded_weight
from graphpdl.pipeline.loading.stored_keys import (
    are_equal,
    as_stored,
    expert_keys,
    first_keys,
    has_keys,
    is_complete,
    is_given,
    stacked_experts,
)
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.rehearse import meta_like
from graphpdl.pipeline.spec.dtypes import dtype_for, name_of
from graphpdl.pipeline.spec.schema import AUTO, Declared
from graphpdl.pipeline.spec.stored import Arrangement
from graphpdl.pipeline.words import choices

T = TypeVar("T")
Given = Mapping[str, torch.Tensor | Weight]
WeightSource = Given | str | os.PathLike[str] | None
Progress = Callable[[int, int], None]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to get one weight. Weights that are shared have the same recipe."""

    meta: Weight
    make: Callable[[], Weight]
    nbytes: int
    """Memory that it will take and keep."""
    staging_bytes: int = 0
    """More memory that it takes while it is made."""


def choose_recipes(
    plan: Plan, source: WeightSource, precision: str, seed: int, device: torch.device
) -> dict[str, Recipe]:
    """A checkpoint must hold every weight, whereas the seed fills in what a dict of names lacks."""
    given = open_weights(source)
    plan = as_stored(plan, given)
    complete = is_complete(plan, given)
    if not complete:
        for name in given:
            if name not in plan.weights:
                raise PipelineError(
                    f"weights: the pipeline has no weight {name!r}; {choices(name, plan.weights)}"
                )
    normals, scheme = distributions(plan), scheme_of(plan.spec.quantization)
    compressible = _compressible(plan) if precision == Lossless.name else set()

    def recipe(weight: Declared) -> Recipe:
        if weight.values:
            return recipe_of(torch.tensor(weight.values, dtype=weight.dtype, device="cpu"), device)
        if weight.name in compressible:  # If it is `auto`, a checkpoint's narrower format stays.
            weight = replace(_stored_as(weight, Lossless), auto=weight.auto)
        elif weight.auto and precision == Lossless.name:
            weight = replace(_stored_as(weight, Plain), auto=True)
        elif weight.auto and precision != AUTO:
            weight = _stored_as(weight, FORMATS[precision])
        if has_keys(weight, given):
            return _from_parts(weight, list(_parts(weight, given, scheme)), device)
        if weight.name in given:
            return _from_name(weight, given, device)
        if complete:
            raise _missing(weight, first_keys(weight)[0] if weight.keys else weight.name, given)
        return _from_seed(weight, normals[weight.name], seed, device)

    recipes = {
        name: recipe(w) for name, w in plan.weights.items() if not _falls_back(plan, w, given)
    }

    def shared(weight: Declared) -> Recipe:
        """Where a head is cut and its embedding is whole, the head gets a copy of its share."""
        other = _fallback_of(plan, weight, recipes)
        alike = (weight.own_shape, weight.spans) == (other.own_shape, other.spans)
        return recipes[other.name] if alike else recipe(replace(other, shard=weight.shard))

    return {name: recipes.get(name) or shared(w) for name, w in plan.weights.items()}


def recipe_of(tensor: torch.Tensor, device: torch.device) -> Recipe:
    """For a small tensor that is ready as it is."""
    meta = Weight(tensor.to("meta"), copy=False)
    return Recipe(meta, lambda: Weight(tensor.to(device)), tensor.nbytes)


def follow(recipes: dict[str, Recipe], progress: Progress | None) -> dict[str, Weight]:
    made: dict[Recipe, Weight] = {}
    for done, recipe in enumerate(recipes.values(), start=1):
        if recipe not in made:
            made[recipe] = recipe.make()
        if progress is not None:
            progress(done, len(recipes))
    return {name: made[recipe] for name, recipe in recipes.items()}


def open_weights(source: WeightSource, config: Config | None = None) -> Given:
    if isinstance(source, str | os.PathLike):
        return Checkpoint(Path(os.path.expanduser(source)), config)
    if not isinstance(source, Mapping | None):
        raise ArgumentError(
            f"weights is a {type(source).__name__}; expected a dict, or a path to safetensors"
        )
    return {} if source is None else source


def _falls_back(plan: Plan, weight: Declared, given: Given) -> bool:
    if weight.fallback is None:
        return False
    other = plan.weights[weight.fallback.name]
    if len(weight.keys) == len(other.keys) == 1 and has_keys(weight, given):
        # Some checkpoints store a tied head a second time.
        return are_equal(given.get(weight.keys[0]), given.get(other.keys[0]))
    return not is_given(weight, given)


def _compressible(plan: Plan) -> set[str]:
    """The bf16 and `auto` matrices that every step which may read them takes as lossless."""
    uses = ((call.step.op, *use) for call in plan.calls for use in call.tensors.items())
    barred = {name for op, key, name in uses if key not in op.matrices}
    barred |= {w.fallback.name for w in plan.weights.values() if w.fallback and w.name in barred}
    matrices = (w for w in plan.weights.values() if len(w.shape) in (2, 3))
    bf16 = (Plain, torch.bfloat16)
    return {w.name for w in matrices if w.auto or (w.format, w.dtype) == bf16} - barred


def _stored_as(weight: Declared, format: Format) -> Declared:
    return replace(weight, format=format, dtype=dtype_for(format), auto=False)


def _cuts_first_axis(weight: Declared) -> bool:
    return weight.own_shape[:1] != weight.shape[:1]


def _own(weight: Declared, parts: list[Part]) -> list[Part]:
    """This rank's share of the parts, as views."""
    if weight.shard is None or not weight.spans:
        return parts
    return _named(weight, functools.partial(cut, parts, weight.shard.axis, weight.spans))


def _parts(weight: Declared, given: Given, scheme: Scheme) -> Iterator[Part]:
    """This rank's share of the tensors that `from` names, in the order in which they lie."""
    stacked = "$e" in weight.keys[0]
    shape = weight.shape[stacked:]
    for expert in stacked_experts(weight):
        keys = expert_keys(weight, expert)
        parts = [
            _stored_part(weight, key, arrangement, given, scheme)
            for key, arrangement in zip(keys, weight.arrangements, strict=True)
        ]
        if _joined_shape([part.shape for part in parts]) != shape:
            found = " and ".join(
                f"{key!r} has shape {list(part.shape)}"
                for key, part in zip(keys, parts, strict=True)
            )
            raise _misshapen(weight, found)
        if weight.auto or weight.format not in (Plain, Lossless):
            _require_one_order(weight, dict(zip(keys, parts, strict=True)))
        yield from parts if stacked and _cuts_first_axis(weight) else _own(weight, parts)


def _stored_part(
    weight: Declared, key: str, arrangement: Arrangement, given: Given, scheme: Scheme
) -> Part:
    transposed = is_stored_transposed(arrangement)
    stored = _four_bit(weight, key, given, scheme) or _part(weight, key, given, transposed)
    part = _named(weight, lambda: rearranged(stored, key, arrangement))
    if not weight.offset:
        return part
    return Plain(part.copied_to(torch.device("cpu")).dequantize() + weight.offset)


def _require_one_order(weight: Declared, parts: Mapping[str, Part]) -> None:
    deferred = [(key, part) for key, part in parts.items() if isinstance(part, Deferred)]
    deferred = [(key, part) for key, part in deferred if part.format is Int4]
    for (key, part), (other_key, other) in itertools.pairwise(deferred):
        if not part.is_ordered_as(other):
            raise weight.place.error(
                f"weight {weight.name!r}: {key!r} and {other_key!r} differ in their act-order, so "
                "they cannot be joined; use precision='bf16', or make each a weight of its own"
            )


def _joined_shape(shapes: list[torch.Size]) -> tuple[int, ...] | None:
    if len(shapes) == 1:
        return tuple(shapes[0])
    if any(not shape or shape[1:] != shapes[0][1:] for shape in shapes):
        return None
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _from_name(weight: Declared, given: Given, device: torch.device) -> Recipe:
    """What is given may be the whole weight, or this rank's share of it."""
    value = given[weight.name]
    if isinstance(value, Weight):
        part = packed_of(value)
        weight = replace(weight, format=type(part), dtype=value.dtype, auto=False)
    else:
        part = _part(weight, weight.name, given)
    if value.shape not in (weight.shape, weight.own_shape):
        raise _misshapen(weight, f"the one given has shape {list(value.shape)}")
    if value.shape != weight.own_shape:
        return _from_parts(weight, _own(weight, [part]), device)
    if not isinstance(value, Weight):
        return _from_parts(weight, [part], device)
    if value.device != device:
        raise weight.place.error(
            f"the Weight given for {weight.name!r} is on {value.device} but the pipeline is on "
            f"{device}; make it there, or pass its tensor"
        )
    return Recipe(meta_like(value), lambda: value, nbytes=0)


def _from_seed(weight: Declared, normal: Normal, seed: int, device: torch.device) -> Recipe:
    """Every rank makes the whole weight for a moment, so that their shares fit together."""
    whole = _named(weight, lambda: _meta(weight.shape, weight.format.name, weight.dtype))
    make = functools.partial(seeded_weight, weight, normal, seed, device)
    if not weight.spans:
        return Recipe(whole, make, whole.nbytes)

    def share(made: Weight) -> Recipe:
        try:
            parts = _own(weight, [packed_of(made)])
        except PipelineError:  # It cuts across blocks, and is quantised anew.
            parts = _own(weight, [Plain(made.dequantize())])
        return _from_parts(replace(weight, auto=False), parts, device)

    planned = share(whole)
    staging = planned.staging_bytes + whole.nbytes
    return replace(planned, make=lambda: share(make()).make(), staging_bytes=staging)


def _four_bit(weight: Declared, key: str, given: Given, scheme: Scheme) -> Part | None:
    if not weight.dtype.is_floating_point or not (keys := keys_for(key, given)):
        return None
    return _named(weight, lambda: four_bit_part(keys, given, scheme))


def _part(weight: Declared, key: str, given: Given, transposed: bool = False) -> Packed:
    if key not in given:
        raise _missing(weight, key, given)
    value = given[key]
    if not isinstance(value, torch.Tensor):
        problem = f"a {type(value).__name__}; expected a torch.Tensor"
    elif value.is_meta or value.layout != torch.strided:
        problem = "a meta or sparse tensor; expected a dense one with values"
    elif value.is_complex() or value.is_floating_point() != weight.dtype.is_floating_point:
        problem = f"{name_of(value.dtype)}, which does not convert to {name_of(weight.dtype)}"
    elif transposed and value.dim() < 2:
        problem = f"of shape {list(value.shape)}, which has nothing to transpose"
    elif value.itemsize > 1 or not value.is_floating_point():
        return Plain(value.mT if transposed else value)
    elif value.dtype != FP8:
        problem = f"{name_of(value.dtype)}; expected float8_e4m3fn, or 16 bits or more"
    elif (scales := scales_of(key, given)) is None:
        beside = " or ".join(repr(key + suffix) for suffix in SCALE_SUFFIXES)
        problem = f"fp8, which means nothing without its scales; expected them in {beside}"
    else:
        if transposed and scales.dim() == value.dim():
            scales = scales.mT.contiguous()
        part = Fp8(value.mT if transposed else value, scales)
        try:
            part.grid()
            return part
        except ArgumentError as error:
            problem = f"fp8, but its {str(error).removeprefix('Weight: ')}"
    raise weight.place.error(f"weight {weight.name!r}: {key!r} is {problem}")


def _from_parts(weight: Declared, parts: list[Part], device: torch.device) -> Recipe:
    formats = {part.format for part in parts}
    if weight.auto:
        own = parts[0].format if len(formats) == 1 else Plain
        weight = _stored_as(weight, Lossless if (own, weight.format) == (Plain, Lossless) else own)
    shape, format = weight.own_shape, weight.format
    meta = _named(weight, lambda: _meta(shape, format.name, weight.dtype))
    make: Callable[[], Packed]
    if format is Plain:
        make, staging = lambda: Plain(widened(parts, shape, weight.dtype, device)), 0
    elif format is Lossless:
        make = functools.partial(compressed, parts, shape, device)
        staging = 0 if formats == {Plain} else math.prod(shape[-2:]) * 4
    elif format in formats and formats <= {format, Plain, Fp8}:
        make, staging = functools.partial(kept, format, parts, shape, device), math.prod(shape) * 2
        meta = weight_of(_named(weight, lambda: kept(format, parts, shape, torch.device("meta"))))
    elif narrow := sorted(each.name for each in formats - {format} if issubclass(each, Nibbles)):
        raise weight.place.error(f"weight {weight.name!r} {rounds_again(narrow[0], format.name)}")
    else:
        dtypes = (part.values.dtype if isinstance(part, Plain) else torch.float32 for part in parts)
        widest = functools.reduce(torch.promote_types, dtypes)
        make = functools.partial(rounded, format, parts, shape, widest, device)
        staging = math.prod(shape[-2:]) * (widest.itemsize + 1)
    return Recipe(meta, lambda: weight_of(_named(weight, make)), meta.nbytes, staging)


def _named(weight: Declared, make: Callable[[], T]) -> T:
    try:
        return make()
    except ArgumentError as error:
        raise weight.place.error(f"weight {weight.name!r}: {error}") from None


def _fallback_of(plan: Plan, weight: Declared, recipes: dict[str, Recipe]) -> Declared:
    assert weight.fallback is not None
    other = plan.weights[weight.fallback.name]
    if other.name not in recipes:
        raise weight.place.error(
            f"weight {weight.name!r}: else names {other.name!r}, which is itself shared; "
            "name its source"
        )
    if other.shape != weight.shape:
        raise _misshapen(weight, f"its else, {other.name!r}, has shape {list(other.shape)}")
    return other


@functools.lru_cache(maxsize=256)
def _meta(shape: tuple[int, ...], format: str, dtype: torch.dtype) -> Weight:
    if FORMATS[format] is Plain:
        return Weight(torch.empty(shape, dtype=dtype, device="meta"), copy=False)
    return weight_of(FORMATS[format].pack(torch.empty(shape, device="meta")))


def _missing(weight: Declared, key: str, given: Given) -> PipelineError:
    where = given.path if isinstance(given, Checkpoint) else "the dict of weights"
    return weight.place.error(
        f"weight {weight.name!r}: {where} has no tensor {key!r}; "
        f"check the dims and `from` (of its keys, {choices(key, map(str, given))})"
    )


def _misshapen(weight: Declared, found: str) -> PipelineError:
    return weight.place.error(
        f"weight {weight.name!r} has shape {list(weight.shape)} but {found}; set the dims to match"
    )
