"""The dtype of the KV caches that say `dtype: auto`, and the scales of FP8 ones.

compressed-tensors, Model Optimizer and vLLM all store a value divided by its scale, as we do.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from graphpdl.errors import ArgumentError, PipelineError
from graphpdl.formats.fp8 import FP8
from graphpdl.pipeline.loading.checkpoint import Checkpoint
from graphpdl.pipeline.loading.quantization import MODELOPT_FILE
from graphpdl.pipeline.loading.stored_keys import as_stored, is_complete, scale_keys, scale_name
from graphpdl.pipeline.plan import Call, Plan
from graphpdl.pipeline.sequences import is_attention
from graphpdl.pipeline.spec.dtypes import name_of
from graphpdl.pipeline.spec.schema import AUTO, Declared
from graphpdl.runtime.read_only import data_of

Tensors = Mapping[str, Any]

_DTYPES = {"bf16": torch.bfloat16, "fp8": FP8}
_SCALE_OF = {"k_cache": "k_scale", "v_cache": "v_scale"}
_SCALE_KEY = re.compile(r"\.([kv]|kv|[kv]_proj\.output)_scale$")
_SCHEME: dict[str, list[Any]] = {
    "type": ["float"],
    "num_bits": [8],
    "strategy": ["tensor", "attn_head", None],
    "symmetric": [True, None],
    "dynamic": [False, None],
}
_OVERRIDE = 'To run it with a bf16 cache, pass kv_cache="bf16" or --kv-cache bf16'


def require_kv_cache(kv_cache: object) -> None:
    if not isinstance(kv_cache, str) or kv_cache not in (AUTO, *_DTYPES):
        raise ArgumentError(f"kv_cache is {kv_cache!r}; expected 'auto', 'bf16' or 'fp8'")


def check_kv_cache(plan: Plan, kv_cache: str) -> None:
    """Refuse what the pipeline or the model's config rules out. It needs no checkpoint."""
    caches = _caches(plan)
    if stray := [one for one in plan.state.values() if one.auto and one.name not in caches]:
        raise stray[0].place.error(
            f"state {stray[0].name!r} is no KV cache of `attention`, so its dtype cannot be auto"
        )
    if kv_cache == "fp8" and not caches:
        raise PipelineError(
            f"kv_cache is 'fp8', but no state of {plan.spec.name} is a KV cache of `attention`"
        )
    for cache in caches.values() if kv_cache != AUTO else ():
        if not cache.auto and cache.dtype != _DTYPES[kv_cache]:
            raise cache.place.error(
                f"kv_cache is {kv_cache!r}, but state {cache.name!r} is {name_of(cache.dtype)}; "
                "give it `dtype: auto` and `scale_from`, as in blocks/attention.yaml"
            )
    if (other := _other_use(plan)) and kv_cache == "fp8":
        raise other.step.place.error(
            f"kv_cache is 'fp8', but step {other.label!r} uses the KV cache too, and may take it "
            "for bf16; if it does not, give the caches `dtype: fp8` and attention its scales"
        )
    if kv_cache != "bf16" and not other and any(cache.auto for cache in caches.values()):
        _config_declares_fp8(plan.spec.quantization)


def with_kv_cache(
    plan: Plan, kv_cache: str, given: Tensors, state: object
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """The plan with its caches settled, and this rank's scales, for which it has new weights.

    Under "auto", a cache that the caller gives in `state` decides before the checkpoint does.
    """
    caches = [cache for cache in _caches(plan).values() if cache.auto]
    own = [state[c.name] for c in caches if isinstance(state, Mapping) and c.name in state]
    if kv_cache == AUTO and own:
        kv_cache = "fp8" if getattr(own[0], "dtype", None) == FP8 else "bf16"
    check_kv_cache(plan, kv_cache)
    if kv_cache == "bf16" or not caches or _other_use(plan):
        return plan, {}
    keys = {cache.name: next(iter(scale_keys(cache, given)), None) for cache in caches}
    # Another pipeline's weights say so only by holding the scales.
    by_name = any(key == scale_name(name) for name, key in keys.items())
    if kv_cache == AUTO and not by_name and not _config_declares_fp8(plan.spec.quantization):
        return plan, {}
    return _in_fp8(plan, keys, given)


def _in_fp8(
    plan: Plan, keys: Mapping[str, str | None], given: Tensors
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """`keys` has the key of each cache's scale, if it was found."""
    caches = [plan.state[name] for name in keys]
    has_scales = any(keys.values()) or _is_scaled(plan, given)
    weights, scales, names = dict(plan.weights), {}, {}
    taken = _names_in(plan)
    for cache in caches:
        if key := keys[cache.name]:
            name = names[cache.name] = scale_name(cache.name)
            if name in taken:
                raise cache.place.error(
                    f"the scale of state {cache.name!r} is the weight {name!r}, a name in use"
                )
            scales[name] = _scale(cache, key, given, plan)
            weights[name] = Declared(name, cache.place, tuple(scales[name].shape), torch.float32)
        elif has_scales and _lacks_scale(cache, plan):
            stored = " or ".join(map(repr, cache.keys)) or "a key that `scale_from` names"
            raise cache.place.error(
                f"the checkpoint's FP8 KV cache is scaled, but it has no scale for state "
                f"{cache.name!r}; expected {stored}, or by its own name "
                f"{scale_name(cache.name)!r}. {_OVERRIDE}"
            )
    settled = plan.state | {cache.name: replace(cache, dtype=FP8) for cache in caches}
    calls = [_with_scales(call, names) for call in plan.calls]
    return replace(plan, weights=weights, state=settled, calls=calls), scales


def without_scales(plan: Plan, given: Tensors) -> Tensors:
    """A dict by name may hold the caches' scales too, though the file declares no such weights."""
    names = {scale_name(name) for name, cache in _caches(plan).items() if cache.auto}
    if isinstance(given, Checkpoint) or not (names := names & {*given} - {*plan.weights}):
        return given
    return {key: value for key, value in given.items() if key not in names}


def _caches(plan: Plan) -> dict[str, Declared]:
    names = (call.tensors[key] for call in filter(is_attention, plan.calls) for key in _SCALE_OF)
    return {name: plan.state[name] for name in names if name in plan.state}


def _other_use(plan: Plan) -> Call | None:
    """A step besides attention that uses a cache whose dtype is auto."""
    names = {name for name, cache in _caches(plan).items() if cache.auto}
    others = (call for call in plan.calls if not is_attention(call))
    return next((call for call in others if names & {*call.tensors.values(), *call.states}), None)


def _config_declares_fp8(settings: Mapping[str, Any]) -> bool:
    """Raises if it declares a cache of another kind."""

    def require(where: str, value: object, allowed: list[Any]) -> None:
        if value not in allowed:
            expected = " or ".join(json.dumps(each) for each in allowed if each is not None)
            raise PipelineError(
                f"{where} = {json.dumps(value, default=str):.200}, which is not supported; "
                f"expected {expected}. {_OVERRIDE}"
            )

    where, scheme = "config.json has quantization_config", settings.get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        for key, allowed in _SCHEME.items():
            require(f"{where}.kv_cache_scheme.{key}", scheme.get(key), allowed)
    else:
        require(f"{where}.kv_cache_scheme", scheme, ["static", "FP8", None])
    algorithms = [(f"{where}.kv_cache_quant_algo", settings.get("kv_cache_quant_algo"))]
    if isinstance(own := settings.get("quantization"), Mapping):
        found = own.get("kv_cache_quant_algo")
        algorithms += [(f"{MODELOPT_FILE} has kv_cache_quant_algo", found)]
    algorithms = [pair for pair in algorithms if pair[1] not in (None, "none")]
    for place, algorithm in algorithms:
        require(place, algorithm, ["FP8"])
    return scheme is not None or bool(algorithms)


def _is_scaled(plan: Plan, given: Tensors) -> bool:
    """Model Optimizer may leave out scales of 1. compressed-tensors always writes them."""
    settings = plan.spec.quantization
    always = settings.get("quant_method") == "compressed-tensors" and _config_declares_fp8(settings)
    if always and is_complete(as_stored(plan, given), given):
        return True
    return any(isinstance(key, str) and _SCALE_KEY.search(key) for key in given)


def _names_in(plan: Plan) -> set[str]:
    results = (result for call in plan.calls for result in call.outs)
    return {*plan.spec.inputs, *plan.weights, *plan.state, *results}


def _scale(cache: Declared, key: str, given: Tensors, plan: Plan) -> torch.Tensor:
    """One value, or one for each of this rank's kv heads."""

    def refuse(problem: str) -> PipelineError:
        return cache.place.error(f"the scale of state {cache.name!r}: {problem}. {_OVERRIDE}")

    stored = data_of(given[key])
    if not isinstance(stored, torch.Tensor) or not stored.is_floating_point() or stored.is_meta:
        raise refuse(f"{key!r} is not a floating-point tensor with values")
    values = stored.detach().float().flatten()
    if not (values.isfinite() & (values > 0)).all():
        raise refuse(f"{key!r} is {values[:8].tolist()}; expected finite numbers above 0")
    for offset in (key.removesuffix("scale") + kind for kind in ("zero_point", "bias")):
        if isinstance(tensor := given.get(offset), torch.Tensor) and tensor.float().any():
            raise refuse(f"{offset!r} is not zero; expected a symmetric cache")
    heads, dims = cache.shape[-2:][0], plan.spec.dims
    if len(values) == 1:
        return values
    shares = [own for dim, own in dims.shares.items() if dims.fixed[dim] == len(values)]
    own = next((share for share in shares if len(share) == heads), range(len(values)))
    if len(own) != heads:
        raise refuse(f"{key!r} has {len(values)} values; expected one, or one for each kv head")
    return values[own.start : own.stop]


def _lacks_scale(cache: Declared, plan: Plan) -> bool:
    """Whether some step that uses it gives no scale of its own."""
    return any(
        call.tensors[key] == cache.name and not _has_own(call, scale)
        for call in filter(is_attention, plan.calls)
        for key, scale in _SCALE_OF.items()
    )


def _has_own(call: Call, scale: str) -> bool:
    return scale in call.tensors or scale in call.step.scalars


def _with_scales(call: Call, names: Mapping[str, str]) -> Call:
    """Its step stays the same, and so does the step's tuning."""
    scales = {
        scale: names[call.tensors[key]]
        for key, scale in _SCALE_OF.items()
        if is_attention(call) and call.tensors[key] in names and not _has_own(call, scale)
    }
    return replace(call, tensors=call.tensors | scales)
