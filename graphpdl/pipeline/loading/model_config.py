"""A model's config.json, and what a pipeline's `config` and `supports` sections make of it."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphpdl.errors import PipelineError
from graphpdl.graph.blame import depth_of_caller
from graphpdl.pipeline.loading.config_class import (
    newest_config_file,
    settings_of,
    transformers_config,
)
from graphpdl.pipeline.loading.per_layer import PER_LAYER, settings_by_type
from graphpdl.pipeline.loading.quantization import (
    MODELOPT_FILE,
    allowed_settings,
    settings_key,
    with_modelopt,
)
from graphpdl.pipeline.loading.rope_scaling import ORIGINAL, RopeSettings
from graphpdl.pipeline.spec.document import Keys, Node, Place
from graphpdl.pipeline.words import as_json, not_supported

Config = Mapping[str, Any]

SOURCE_KEYS = Keys(("from",), ("else", "nullable"))

_SCALED_FROM_ORIGINAL = ("llama3", "yarn", "longrope")
_OF_A_LAYER_TYPE = re.compile(r"rope_parameters\.\w+\.\w+")
_OVERRIDE = re.compile(rf"{PER_LAYER}\.\w+\.\w+")
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")
_REINTERPRETED = (*_WINDOW_KEYS, "attention_chunk_size", "rope_parameters.rope_type")
"""A value written for one of these may have no effect, or be an old name of a supported one."""
_OF_EVERY_MODEL: dict[str, list[Any]] = {
    "is_causal": [True],
    "per_layer_config": [{}],
    "attention_chunk_size": [],
}
"""transformers obeys these in the code that all its families share."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise PipelineError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PipelineError(
            f"{path}: is not valid JSON in UTF-8 ({error}); mend it, or fetch it again"
        ) from None
    if not isinstance(found, dict):
        raise PipelineError(f"{path}: holds a {type(found).__name__}; expected a JSON object")
    return found


def read_config(folder: Path) -> dict[str, Any]:
    """A model's settings as they are written, from each file that holds some."""
    config = read_json(folder / "config.json")
    if versions := config.get("configuration_files"):
        try:
            name = newest_config_file(versions)
        except (ValueError, TypeError, AttributeError):
            problem = _unsupported("configuration_files", versions, [["config.5.0.0.json"]])
            raise PipelineError(f"{folder}: {problem} or the like") from None
        config = read_json(folder / name)
    if (file := folder / MODELOPT_FILE).exists():
        key = "quantization_config"
        config[key] = with_modelopt(config.get(key), read_json(file))
    return config


class _Capped(dict[str, Any]):
    longest: int


def capped(config: Config, max_context: int) -> Config:
    """For a caller that lets no sequence grow longer, whatever room its cache has."""
    same = _Capped(config)
    same.longest = max_context
    return same


class Settings:
    """A config as it is written, and as transformers completes it."""

    def __init__(self, config: Config, sources: dict[str, Node], supports: dict[str, Node]) -> None:
        """`sources` and `supports` are the entries of a pipeline's `config` and `supports`."""
        _check_quantization(config)
        self._sources, self._supports = sources, supports
        self._longest = config.longest if isinstance(config, _Capped) else math.inf
        built = transformers_config(_typed(config, supports)) if sources or supports else None
        theirs = {} if built is None else settings_of(built)
        keys = [key for node in sources.values() for key in node.words()]
        by_type = any(map(_OF_A_LAYER_TYPE.fullmatch, keys)) and _rope_by_type(config, theirs)
        written, rope = (by_type, by_type) if by_type else _flat_rope(config, theirs)
        self._written = {**config, "rope_parameters": written}
        self._meant = {**config, **theirs, "rope_parameters": rope}
        if keys_by_type := list(filter(_OVERRIDE.fullmatch, keys)):
            by_layer = next((c[PER_LAYER] for c in (config, theirs) if PER_LAYER in c), None)
            overrides = settings_by_type(by_layer, self._meant, keys_by_type)
            self._written[PER_LAYER] = self._meant[PER_LAYER] = overrides
        self._answered = {*supports, *([PER_LAYER] if keys_by_type else [])}
        self._windowed_by_layer = (
            built is not None
            and "layer_types" in built.__dataclass_fields__
            and config.get("max_window_layers") in (None, theirs.get("max_window_layers"))
        )

    def value(self, name: str, own: Node) -> Node | None:
        """What an entry of `config` gives in place of the file's `own`. None for its `else`."""
        what, node = f"config: {name}", self._sources[name]
        fields = node.fields(what, *SOURCE_KEYS) if isinstance(node.value, dict) else {}
        keys = [item.text(what) for item in fields.get("from", node).items()]
        nullable = "nullable" in fields and fields["nullable"].scalar(f"{what}: nullable")
        if not isinstance(nullable, bool):
            raise fields["nullable"].mismatch(f"{what}: nullable", "true or false")
        has_default = nullable or "else" not in fields
        for view in [self._written, self._meant] if has_default else [self._written]:
            for key in keys:
                if (value := _look_up(view, key)) is not None:
                    if key == "layer_types":  # A class may change one, as Gemma 4's does its last.
                        value = self._meant[key] or value
                    return _as_node(key, value, isinstance(own.value, list), node.place)
        is_null = any(_has(self._meant, key) for key in keys)
        if "else" in fields:
            return own if nullable and not is_null else None
        if nullable and is_null:
            return Node("null", node.place)
        raise node.place.error(f"config.json has no {' or '.join(keys)}, which gives {name!r}")

    def rope(self, key: str, reach: int | None) -> RopeSettings:
        """One set of RoPE's settings. `reach` is as in `require_at`."""
        if key.partition(".")[0] != "rope_parameters":
            raise PipelineError(
                f"rope_from is {key!r}; expected rope_parameters, which stands for the older "
                "spellings too"
            )
        values = _look_up(self._meant, key)
        if not _is_flat(values):
            inner = values if isinstance(values, Mapping) else {}
            sets = [f"{key}.{k}" for k, v in inner.items() if isinstance(v, Mapping)]
            raise PipelineError(
                f"config.json has no one set of RoPE settings under {key}; "
                f"give rope_from {' or '.join(sets) or 'the key of one'}"
            )
        trained = _look_up(self._meant, "max_position_embeddings")
        return RopeSettings(key, values, trained, self._longest_at(reach))

    def require_rope(self, kinds: list[str]) -> None:
        """For a step that computes only these kinds, unless `supports` answers for it."""
        allowed: dict[str, list[Any]] = {"rope_type": kinds, "partial_rotary_factor": [1]}
        for name, values in allowed.items():
            key = f"rope_parameters.{name}"
            if key not in self._supports and (problem := self._problem(key, values, self._meant)):
                raise PipelineError(
                    f"{problem}, unless the step has rope_from or `supports` lists it"
                )

    def require(self) -> None:
        """The entries of `supports` that hold or fail at any length of sequence."""
        for key, node in self._supports.items():
            if key not in _WINDOW_KEYS:
                self._require(key, node, self._meant)

    def require_at(self, reach: int | None) -> None:
        """The others. `reach` is the most tokens in a sequence, if the pipeline is a model."""
        longest = self._longest_at(reach)
        effective, window = self._effective(longest), self._meant.get("sliding_window")
        cure = ""
        if isinstance(window, int) and window < longest < math.inf:
            bound = "max_context" if longest == self._longest else "table * block_size"
            cure = f", or a {bound} within the window of {window}, not {longest}"
        for key in filter(self._supports.__contains__, _WINDOW_KEYS):
            node = self._supports[key]
            helps = cure and not self._problem(key, _allowed(key, node), self._effective(0))
            self._require(key, node, effective, cure if helps else "")
        for key, allowed in _OF_EVERY_MODEL.items() if reach is not None else ():
            if key not in self._answered and (problem := self._problem(key, allowed, effective)):
                raise PipelineError(f"{problem}, unless the pipeline's `supports` lists it")

    def _longest_at(self, reach: int | None) -> float:
        return min(self._longest, math.inf if reach is None else reach)

    def _require(self, key: str, node: Node, effective: Config, cure: str = "") -> None:
        if problem := self._problem(key, _allowed(key, node), effective):
            raise node.place.error(problem + cure)

    def _problem(self, key: str, allowed: list[Any], effective: Config) -> str | None:
        """A key passes as it is written, as transformers reads it, or in effect."""

        def problem_with(found: object) -> str | None:
            values = found if isinstance(found, list | tuple) else [found]
            return next(filter(None, (_unsupported(key, one, allowed) for one in values)), None)

        written, meant = _look_up(self._written, key), _look_up(self._meant, key)
        if written is None:
            if not problem_with(meant) or not (meant or allowed):  # `null` admits a default "off".
                return None
        elif not problem_with(written):
            return None
        elif key not in _REINTERPRETED or isinstance(written, str) != isinstance(meant, str):
            return problem_with(written)
        problem = problem_with(_look_up(effective, key))
        return f"as transformers reads it, {problem}" if problem and written is None else problem

    def _effective(self, reach: float) -> Config:
        """Without a window that no layer has, or that no sequence outgrows."""
        config = dict(self._meant)
        window, kinds = config.get("sliding_window", math.inf), config.get("layer_types")
        kinds = kinds if isinstance(kinds, list) else []
        unreached = isinstance(window, int | float) and reach <= window < math.inf
        in_no_layer = self._windowed_by_layer and "sliding_attention" not in kinds
        if unreached or in_no_layer or window is None:
            config["use_sliding_window"] = False
        if unreached:
            config["sliding_window"] = None
            config["layer_types"] = [kind for kind in kinds if kind != "sliding_attention"]
        chunk = config.get("attention_chunk_size")
        if (kinds and "chunked_attention" not in kinds) or (type(chunk) is int and reach <= chunk):
            config["attention_chunk_size"] = None
        return config


def _allowed(key: str, node: Node) -> list[Any]:
    return [item.scalar(f"supports: {key}") for item in node.items()]


def _has(config: Config, key: str) -> bool:
    """Even as null."""
    outer, _, last = key.rpartition(".")
    holder = _look_up(config, outer) if outer else config
    return isinstance(holder, Mapping) and last in holder


def _typed(config: Config, supports: dict[str, Node]) -> Config:
    """A config that names no type has the one that the pipeline is written for."""
    kinds = supports["model_type"].items() if "model_type" in supports else []
    if config.get("model_type") is None and len(kinds) == 1:
        return {**config, "model_type": kinds[0].value}
    return config


def _as_node(key: str, value: object, per_layer: bool, place: Place) -> Node:
    """A param that is a list takes a list, or one number for all layers."""

    def is_number(item: object) -> bool:
        return isinstance(item, int) or (isinstance(item, float) and math.isfinite(item))

    if is_number(value):
        return Node(json.dumps(value), place)
    if per_layer and isinstance(value, list):
        return Node(
            [
                Node(v, place, quoted=True)
                if isinstance(v, str)
                else _as_node(key, v, False, place)
                for v in value
            ],
            place,
        )
    expected = "a list with a value for each layer" if per_layer else "a number"
    raise place.error(f"config.json has {key} = {as_json(value)}; expected {expected}")


def _flat_rope(config: Config, theirs: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """One set of RoPE settings for all layers: as written, and as transformers completes it."""
    rope = written = _rope(config)
    if _is_flat(their_rope := theirs.get("rope_parameters")):
        standard = _rope({"rope_parameters": their_rope})
        if config.get("rope_scaling") and config.get("rope_parameters"):
            _overrule_base(written, standard["rope_theta"])
        rope = written | {key: value for key, value in standard.items() if value is not None}
    return written, rope | {"rope_type": rope["rope_type"] or "default"}


def _rope_by_type(config: Config, theirs: Config) -> dict[str, Any] | None:
    """A set for each layer type, if the model has them. Old spellings need its class.

    Each setting also stands beside the sets with all its values, so `supports` checks them all.
    """
    sets = (theirs or ({} if config.get("rope_scaling") else config)).get("rope_parameters")
    if isinstance(sets, Mapping):  # Some releases save these two beside the sets, and ignore them.
        sets = {k: v for k, v in sets.items() if k not in ("rope_theta", "rope_type")}
    if not isinstance(sets, Mapping) or not sets or not all(map(_is_flat, sets.values())):
        return None
    own = {kind: _rope({"rope_parameters": each}) for kind, each in sets.items()}
    keys = {key for each in own.values() for key in each}
    return {key: tuple(each.get(key) for each in own.values()) for key in keys} | own


def _rope(config: Config) -> dict[str, Any]:
    """RoPE's settings in one object, without those that have no effect."""
    rope = _look_up(config, "rope_scaling") or _look_up(config, "rope_parameters") or {}
    if not _is_flat(rope):
        raise PipelineError(f"config.json has RoPE settings {as_json(rope)}; expected one flat set")
    kind = _look_up(rope, "rope_type") or _look_up(rope, "type") or ("default" if rope else None)
    shared = {
        key: _look_up(rope, key)
        or _look_up(config, f"rope_parameters.{key}")
        or _look_up(config, key)
        for key in ("rope_theta", "partial_rotary_factor")
    }
    if kind in _SCALED_FROM_ORIGINAL:
        shared[ORIGINAL] = _look_up(config, ORIGINAL) or _look_up(rope, ORIGINAL)
    return {**({} if kind == "default" else rope), **shared, "rope_type": kind}


def _is_flat(rope: object) -> bool:
    return isinstance(rope, Mapping) and not any(isinstance(v, Mapping) for v in rope.values())


def _overrule_base(rope: dict[str, Any], base: object) -> None:
    """Beside `rope_scaling`, transformers ignores all of `rope_parameters`."""
    if base and rope["rope_theta"] not in (None, base):
        warnings.warn(
            f"graphpdl: config.json has both rope_scaling and rope_parameters, so rope_theta is "
            f"{base}, as in transformers, and not {rope['rope_theta']}; "
            "keep them all in rope_parameters",
            stacklevel=depth_of_caller(),
        )
        rope["rope_theta"] = base


def _check_quantization(config: Config) -> None:
    key = settings_key(config)
    for path, allowed in allowed_settings(_look_up(config, key)).items():
        full = (key, *path)
        if problem := _unsupported(".".join(map(str, full)), _look_up(config, full), allowed):
            if path[0] == "quantization":
                problem = problem.replace("config.json", f"config.json, with {MODELOPT_FILE},", 1)
            raise PipelineError(f"{problem}. Use the model's bf16 or FP8 checkpoint")


def _unsupported(key: str, value: object, allowed: list[Any]) -> str | None:
    if value is None or value in allowed:
        return None
    return not_supported(key, value, " or ".join(map(as_json, allowed or [None])))


def _look_up(config: Config, key: str | tuple[str, ...]) -> Any:
    """None where a dotted key is absent. In other letters it would pass for absent, unnoticed."""
    value: Any = config
    for part in key.split(".") if isinstance(key, str) else key:
        if not isinstance(value, Mapping):
            return None
        if part not in value and (near := [k for k in value if str(k).lower() == part.lower()]):
            raise PipelineError(f"config.json has the key {near[0]!r}; write it as {part!r}")
        value = value.get(part)
    return value
