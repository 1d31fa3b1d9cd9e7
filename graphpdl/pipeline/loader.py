"""`load`: every check comes first, and only then is anything allocated."""

import os
import traceback
import warnings
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path

import torch
import torch.distributed as dist

from graphpdl.errors import ArgumentError, DeviceError, PipelineError, require_callback
from graphpdl.formats import FORMATS
from graphpdl.formats.weight import Weight
from graphpdl.graph.blame import depth_of_caller
from graphpdl.pipeline.loading.given_state import StateSource, given_state, require_state
from graphpdl.pipeline.loading.kv_cache import require_kv_cache, with_kv_cache, without_scales
from graphpdl.pipeline.loading.model_config import Config, read_config
from graphpdl.pipeline.loading.stored_keys import unread_keys
from graphpdl.pipeline.loading.weights import (
    Progress,
    Recipe,
    WeightSource,
    choose_recipes,
    follow,
    open_weights,
    recipe_of,
)
from graphpdl.pipeline.memory import require_memory, tensor_bytes, weight_needs
from graphpdl.pipeline.parallel.split_check import check_split, with_sums_in_place
from graphpdl.pipeline.pipeline import Pipeline
from graphpdl.pipeline.plan import Plan, unroll
from graphpdl.pipeline.rehearse import check_steps
from graphpdl.pipeline.spec.compose import compose
from graphpdl.pipeline.spec.reader import read_spec
from graphpdl.pipeline.spec.schema import Declared
from graphpdl.pipeline.spec.sizes import Overrides
from graphpdl.pipeline.tuning import Tuning, apply_tunings, read_tunings, set_apart
from graphpdl.pipeline.words import choices
from graphpdl.runtime import shipped
from graphpdl.runtime.device import resolve
from graphpdl.runtime.ranks import ALONE, Ranks, ranks_of


def load(
    pipeline: str | os.PathLike[str],
    dims: Overrides | None = None,
    weights: WeightSource = None,
    state: StateSource = None,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    *,
    precision: str = "auto",
    config: Config | None = None,
    progress: Progress | None = None,
    group: dist.ProcessGroup | None = None,
    kv_cache: str = "auto",
) -> Pipeline:
    """Load a YAML file, or a shipped pipeline by its bare name.

    `dims` replaces the file's sizes. `weights` is a dict, or a safetensors file or folder; without
    it they come from `seed`. Tensors in `state` are used in place, and other states start as zeros.
    It is a dict by name, or `state(name, shape, dtype)`, which returns a tensor or None for each.
    `precision` decides `dtype: auto` for weights, and `kv_cache` for the KV cache: "bf16", "fp8",
    or "auto" for what the checkpoint declares; weights may also be "int4" or "mxfp4". "lossless"
    packs the bf16 matrices too, with no bit changed. `config` is a model's config.json, by default
    the one beside its weights. `progress(done, total)` is called after each weight. With a `group`,
    each of its ranks holds its share of the weights, and all must make the same calls.
    """
    device = resolve(device)
    ranks = ranks_of(group, device)
    with ranks.together("steps, dims, params, precision or seed") as same:
        if not isinstance(seed, Integral):
            raise ArgumentError(f"seed is {seed!r}; expected a whole number")
        require_precision(precision)
        require_kv_cache(kv_cache)
        require_state(state)
        require_callback("progress", progress, "done and total")
        file, plan, tunings = read_plan(pipeline, dims, weights, config, ranks)
        given = open_weights(weights, config)
        written, (plan, scales) = plan, with_kv_cache(plan, kv_cache, given, state)
        given = without_scales(written, given)
        recipes = choose_recipes(written, given, precision, seed, device)
        recipes |= {name: recipe_of(scale, device) for name, scale in scales.items()}
        unread, skipped = unread_keys(written, given)
        metas = {name: recipe.meta for name, recipe in recipes.items()}
        own_state = given_state(plan, state, device)
        new_state = [declared for name, declared in plan.state.items() if name not in own_state]
        _check_steps_and_memory(file, plan, recipes, new_state, device)
        plan = apply_tunings(file, plan, metas, tunings, device)
        sizes = sorted(plan.spec.dims.fixed.items()), plan.spec.dims.buckets
        same += [[call.label for call in plan.calls], sizes, plan.spec.params, precision, int(seed)]
        same += [[declared.dtype for declared in plan.state.values()]]

    with ranks.together():
        try:
            made, zeros = _allocate(recipes, new_state, device, progress)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # They hold what was loaded so far.
            raise DeviceError(
                f"{file}: {device} ran out of memory while loading; free some, or use smaller dims"
            ) from None
    for notice in plan.spec.notices:
        warnings.warn(notice, stacklevel=depth_of_caller())
    if skipped:
        parts = " and ".join(filter(None, [", ".join(skipped[:-1]), skipped[-1]]))
        notice = f"graphpdl: {plan.spec.name} skips the checkpoint's {parts} layers"
        warnings.warn(notice, stacklevel=depth_of_caller())
    return Pipeline(plan, made, own_state | zeros, device, seed, unread)


def _check_steps_and_memory(
    file: str, plan: Plan, recipes: dict[str, Recipe], state: list[Declared], device: torch.device
) -> None:
    rows = max(plan.spec.dims.buckets, default=1)
    needs = weight_needs(recipes.values(), device) | {
        "state": tensor_bytes(state, rows),
        "inputs": tensor_bytes(plan.spec.inputs.values(), rows),
    }
    require_memory(file, needs, device)  # Early too, so that no op plans for an absurd shape.
    needs["results"] = check_steps(plan, {name: recipe.meta for name, recipe in recipes.items()})
    require_memory(file, needs, device)


def check_sizes(plan: Plan, precision: str) -> None:
    """Refuse what our ops would, before there are weights. A user's op is not called for it."""
    if all(call.step.op.built_in for call in plan.calls):
        precision = "bf16" if precision == "auto" else precision
        recipes = choose_recipes(plan, None, precision, 0, torch.device("cpu"))
        check_steps(plan, {name: recipe.meta for name, recipe in recipes.items()})


def _allocate(
    recipes: dict[str, Recipe],
    state: list[Declared],
    device: torch.device,
    progress: Progress | None,
) -> tuple[dict[str, Weight], dict[str, torch.Tensor]]:
    with torch.inference_mode(False):  # Or else later calls could not write the state.
        made = follow(recipes, progress)
        return made, {s.name: torch.zeros(s.shape, dtype=s.dtype, device=device) for s in state}


def require_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in ("auto", *FORMATS):
        *others, last = map(repr, ("auto", *FORMATS))
        raise ArgumentError(f"precision is {precision!r}; expected {', '.join(others)} or {last}")


def read_plan(
    pipeline: object,
    dims: Overrides | None,
    weights: WeightSource,
    config: Config | None,
    ranks: Ranks = ALONE,
) -> tuple[str, Plan, list[Tuning | None]]:
    """What messages call the file, its plan and its tunings. No weight is opened."""
    if not isinstance(config, Mapping | None):
        raise ArgumentError(f"config is a {type(config).__name__}; expected config.json as a dict")
    path, file = locate(pipeline)
    root, entries = set_apart(compose(path, file).root)
    if config is None and "config" in root.entries("the file"):
        config = _config_beside(weights)
    plan = unroll(read_spec(root, dims, config, ranks))
    check_split(plan)
    return file, with_sums_in_place(plan), read_tunings(entries)


def _config_beside(weights: WeightSource) -> Config | None:
    if not isinstance(weights, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(weights))
    folder = path.parent if path.is_file() else path
    return read_config(folder) if (folder / "config.json").exists() else None


def locate(pipeline: object) -> tuple[Path, str]:
    """The file, and what messages call it. The user's own file goes before a shipped one."""
    if not isinstance(pipeline, str | os.PathLike):
        raise ArgumentError(f"pipeline is a {type(pipeline).__name__}; expected a path or a name")
    text = os.fspath(pipeline)
    path = Path(os.path.expanduser(text))
    ours = shipped.PIPELINES.get(text.replace("-", "_"))
    if ours is not None and not os.path.isfile(path):
        return ours, ours.name
    if not os.path.exists(path):
        cure = choices(path.stem, sorted(shipped.PIPELINES))
        raise PipelineError(f"{text[:300]}: no such file or shipped pipeline; {cure}")
    return path, text
