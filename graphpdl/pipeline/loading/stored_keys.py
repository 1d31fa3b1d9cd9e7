"""Which of a checkpoint's tensors each weight reads, and which of them none reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from graphpdl.pipeline.loading.checkpoint import Checkpoint
from graphpdl.pipeline.loading.four_bit import keys_for
from graphpdl.pipeline.loading.parts import SCALE_SUFFIXES
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.spec.schema import Body, Declared, Repeat

Tensors = Mapping[str, object]

_PREFIX = "model."
_TEXT_MODEL = "language_model."
_ANY_PREFIXES = r"(?:model\.|language_model\.|text_model\.)*"
_RECOMPUTED = re.compile(r"rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)$"
)
"""In a quantised checkpoint, for static FP8 activations. In another they may be learned gains."""


def as_stored(plan: Plan, given: Tensors) -> Plan:
    """The plan, with each weight's `from` as this checkpoint spells it."""
    weights = {name: _respelled(weight, plan, given) for name, weight in plan.weights.items()}
    for weight in list(weights.values()):  # A tied matrix may be stored under either name.
        if weight.fallback is not None and has_keys(weight, given):
            other = weights[weight.fallback.name]
            if not is_given(other, given) and other.fallback is None:
                weights[other.name] = replace(
                    other, keys=weight.keys, arrangements=weight.arrangements
                )
    return replace(plan, weights=weights)


def has_keys(weight: Declared, given: Tensors) -> bool:
    return any(_holders(key, given) for key in first_keys(weight))


def is_given(weight: Declared, given: Tensors) -> bool:
    return has_keys(weight, given) or weight.name in given


def expert_keys(weight: Declared, expert: int) -> list[str]:
    return [key.replace("$e", str(expert)) for key in weight.keys]


def first_keys(weight: Declared) -> list[str]:
    return expert_keys(weight, stacked_experts(weight)[0])


def stacked_experts(weight: Declared) -> Sequence[int]:
    """The values of $e that this rank reads."""
    if not weight.keys or "$e" not in weight.keys[0]:
        return [0]
    if weight.own_shape[0] != weight.shape[0]:
        return [expert for span in weight.spans for expert in span]
    return range(weight.shape[0])


def is_complete(plan: Plan, given: Tensors) -> bool:
    """Whether they are files or a model's `state_dict()`, and not a dict by name.

    The plan is `as_stored`.
    """
    weights = plan.weights.values()
    return isinstance(given, Checkpoint) or any(has_keys(weight, given) for weight in weights)


def scale_name(cache: str) -> str:
    """Of the weight that scales an FP8 KV cache: `keys_scale.3` for `keys.3`."""
    stem, dot, rounds = cache.partition(".")
    return f"{stem}_scale{dot}{rounds}"


def scale_keys(cache: Declared, given: Tensors) -> list[str]:
    """Those that are given of its `scale_from`, and then of its scale's own name."""
    keys = (*cache.keys, scale_name(cache.name))
    return [form for key in keys for form in _spellings(key) if form in given]


def _spellings(key: str) -> tuple[str, ...]:
    """Of a text model by itself, and then inside a multimodal one. `name?.` may be left out."""
    if "?." in key:
        return _spellings(re.sub(r"\w*\?\.", "", key)) + _spellings(key.replace("?.", "."))
    bare = key.removeprefix(_PREFIX)
    inside = _PREFIX + _TEXT_MODEL + bare, _TEXT_MODEL + key, _TEXT_MODEL + bare
    rarer = _PREFIX + _TEXT_MODEL + key, f"{_PREFIX}text_model.{bare}"
    return key, bare, _PREFIX + key, *inside, *rarer


def _respelled(weight: Declared, plan: Plan, given: Tensors) -> Declared:
    """`from` or else `or`, as written or, as transformers allows, under another prefix."""

    def spelled(key: str, first: str) -> str:
        if not _holders(first, given):
            for stored, form in zip(_spellings(first), _spellings(key), strict=True):
                if _holders(stored, given) and stored not in plan.weights:
                    return form
        return key

    other = replace(weight, keys=weight.other_keys, arrangements=weight.other_arrangements)
    forms = [weight, other]
    if weight.name in given and not any(has_keys(form, given) for form in forms):
        return weight
    forms.sort(key=lambda form: not has_keys(form, given))
    spellings = (replace(w, keys=tuple(map(spelled, w.keys, first_keys(w)))) for w in forms)
    return next((form for form in spellings if has_keys(form, given)), weight)


def unread_keys(plan: Plan, given: Tensors) -> tuple[list[str], list[str]]:
    """The tensors that no rank reads, but for those that are known to make no difference.

    Those in the plan's `skips` are left out too, and the names of their parts come second.
    """
    read = {
        key for weight in as_stored(plan, given).weights.values() for key in _read(weight, given)
    }
    scales = {_scales_key(key, given) for key in read} - {None}
    of_caches = {key for one in plan.state.values() if one.auto for key in scale_keys(one, given)}
    left_out = list(_left_out(plan.spec.body))

    def is_harmless(key: str) -> bool:
        if _RECOMPUTED.search(key) or key in of_caches:
            return True
        if (scales or plan.spec.quantization) and _OF_ACTIVATIONS.search(key):
            return True
        for pattern, rounds in left_out:
            if (found := pattern.fullmatch(key)) and int(found[1]) in rounds:
                return True
        if not isinstance(tensor := given[key], torch.Tensor):
            return True
        # AutoGPTQ gives every layer a bias.
        is_gptq_bias = key.endswith(".bias") and key.removesuffix("bias") + "qweight" in read
        if is_gptq_bias or key.endswith(".weight_zero_point"):
            return not tensor.float().any()
        return key.endswith("lm_head.weight") and any(are_equal(tensor, given[k]) for k in read)

    unread = (
        key for key in given if isinstance(key, str) and key not in read and key not in scales
    )
    keys = sorted(key for key in unread if not is_harmless(key))
    skipped = {part: _under(starts, keys, read) for part, starts in plan.spec.skips.items()}
    others = set(keys).difference(*skipped.values())
    return sorted(others), [part for part, its_keys in skipped.items() if its_keys]


def _under(starts: Sequence[str], keys: list[str], read: set[str]) -> list[str]:
    """The keys in these modules. $i is any number past those of the modules that are read."""
    found = []
    for start in starts:
        stem = re.escape(start.removeprefix(_PREFIX)).replace(r"\$i", r"(\d{1,9})", 1)
        match = re.compile(rf"{_ANY_PREFIXES}{stem}(?:\.|$)").match
        numbers = (int(one[1]) for one in map(match, read) if one and one.groups())
        last = max(numbers, default=-1)
        found += [k for k in keys if (m := match(k)) and (not m.groups() or int(m[1]) > last)]
    return found


def are_equal(a: object, b: object) -> bool:
    """Never for FP8 tensors, whose scales may differ."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return False
    alike = (a.dtype, a.device) == (b.dtype, b.device) and not a.is_meta
    return alike and a.itemsize > 1 and torch.equal(a, b)


def _read(weight: Declared, given: Tensors) -> list[str]:
    keys = [weight.name]
    if has_keys(weight, given):
        experts = stacked_experts(replace(weight, shard=None))
        keys = [key for expert in experts for key in expert_keys(weight, expert)]
    return [holder for key in keys for holder in _holders(key, given)]


def _holders(key: str, given: Tensors) -> list[str]:
    """The key itself, or those that stand for it in a 4-bit checkpoint, if they are given."""
    return [each for each in (key, *keys_for(key, given).values()) if each in given]


def _scales_key(key: str, given: Tensors) -> str | None:
    """Scales beside a tensor of 16 bits are not applied, so they are not read."""
    beside = next((key + suffix for suffix in SCALE_SUFFIXES if key + suffix in given), None)
    is_fp8 = beside and isinstance(tensor := given[key], torch.Tensor) and tensor.itemsize == 1
    return beside if is_fp8 else None


def _left_out(body: Body) -> Iterator[tuple[re.Pattern[str], range]]:
    """The keys of the rounds that the caller's dims cut off: all under the name that ends in $i."""
    for repeat in (entry for entry in body.steps if isinstance(entry, Repeat)):
        for inner in {id(each): each for each in repeat.bodies}.values():
            keys = (key for weight in inner.weights for key in weight.keys + weight.other_keys)
            starts = {key.partition("$i")[0].removeprefix(_PREFIX) for key in keys if "$i" in key}
            for start in starts if repeat.left_out else ():
                stem = re.escape(start).replace(r"\$e", r"\d+")
                pattern = rf"{_ANY_PREFIXES}{stem}(\d{{1,9}})(?!\d).*"
                yield re.compile(pattern), repeat.left_out
            yield from _left_out(inner)
