"""A model's config.json, and what a pipeline's `config` and `supports` sections make of it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphpdl.errors import PipelineError
from graphpdl.pipeline.document import Keys, Node
from graphpdl.runtime.fp8 import BLOCK

Config = Mapping[str, Any]

SOURCE_KEYS = Keys(("from",), ("else",))

_QUANTIZATION: dict[str, list[Any]] = {
    "quant_method": ["fp8", "compressed-tensors"],
    "fmt": ["e4m3"],
    "weight_block_size": [[BLOCK, BLOCK]],
    "format": ["float-quantized", "naive-quantized", "dense"],
    "kv_cache_scheme": [],
    "sparsity_config.format": ["dense"],
    "transform_config": [{}],
}
_QUANTIZED_WEIGHTS: dict[str, list[Any]] = {
    "type": ["float"],
    "num_bits": [8],
    "symmetric": [True],
    "strategy": ["tensor", "channel", "block"],
    "block_structure": [[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"],
}
_WINDOWED_BY_LAYER = ("qwen2", "qwen3")
"""The models that obey max_window_layers. Qwen3-MoE's configs have that key to no effect."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise PipelineError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PipelineError(
            f"{path}:{line}: this line is not UTF-8 text; save the file as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path}: is not valid JSON ({error}); {_cure(error)}") from None
    if not isinstance(found, dict):
        raise PipelineError(f"{path}: holds a {type(found).__name__}; expected a JSON object")
    return found


def _cure(error: Exception) -> str:
    """For the marks that editing by hand leaves. Anything else is likelier a broken download."""
    if isinstance(error, json.JSONDecodeError):
        before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        if not error.doc.strip():
            return "the file is empty, so fetch it again"
        if rest.startswith("```"):
            return "remove both Markdown fence lines"
        if rest.startswith(("//", "/*", "#")):
            return "remove the comment"
        if (before.endswith(",") and rest.startswith(("}", "]"))) or "trailing comma" in error.msg:
            return "remove the comma after the last item"
        if rest.startswith(("True", "False", "None", "TRUE", "FALSE", "NULL")):
            return "write true, false or null in small letters"
    return "mend it, or fetch it again"


def configured(
    entries: dict[str, Node], supports: dict[str, Node], config: Config
) -> dict[str, Node]:
    """What the config gives each name in `entries`, as if the pipeline file said so."""
    config = _modernised(config)
    _check_quantization(config)
    for key, node in supports.items():
        allowed = [item.scalar(f"supports: {key}") for item in node.items()]
        found = _look_up(config, key)
        for value in found if isinstance(found, list) else [found]:
            if problem := _unsupported(key, value, allowed):
                raise node.place.error(problem)
    return {name: _value(name, node, config) for name, node in entries.items()}


def _value(name: str, node: Node, config: Config) -> Node:
    what = f"config: {name}"
    fields = node.fields(what, *SOURCE_KEYS) if isinstance(node.value, dict) else {}
    keys = [item.text(what) for item in fields.get("from", node).items()]
    for key in keys:
        value = _look_up(config, key)
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return Node(json.dumps(value), node.place)
        if value is not None:
            raise node.place.error(f"config.json has {key} = {_shown(value)}; expected a number")
    if "else" not in fields:
        raise node.place.error(f"config.json has no {' or '.join(keys)}, which gives {name!r}")
    return fields["else"]


def _modernised(config: Config) -> Config:
    """In the keys of transformers 5, and without settings that have no effect."""
    rope = _look_up(config, "rope_scaling") or _look_up(config, "rope_parameters") or {}
    if not isinstance(rope, Mapping) or any(isinstance(v, Mapping) for v in rope.values()):
        raise PipelineError(f"config.json has RoPE settings {_shown(rope)}; expected one flat set")
    kind = _look_up(rope, "rope_type") or _look_up(rope, "type") or "default"
    shared = {
        key: _look_up(rope, key)
        or _look_up(config, f"rope_parameters.{key}")
        or _look_up(config, key)
        for key in ("rope_theta", "partial_rotary_factor")
    }
    scaling = {} if kind == "default" else rope
    modern = {**config, "rope_parameters": {**scaling, **shared, "rope_type": kind}}
    first, layers = config.get("max_window_layers"), config.get("num_hidden_layers")
    past_the_last = isinstance(first, int) and isinstance(layers, int) and first >= layers
    by_layer = config.get("model_type") in _WINDOWED_BY_LAYER
    if (by_layer and past_the_last) or config.get("sliding_window", True) is None:
        modern["use_sliding_window"] = False
    return modern


def _check_quantization(config: Config) -> None:
    """Which weights are FP8, and with what scales, is read from the tensors themselves."""
    rules = {f"quantization_config.{key}": allowed for key, allowed in _QUANTIZATION.items()}
    groups = _look_up(config, prefix := "quantization_config.config_groups")
    for group in groups if isinstance(groups, Mapping) else ():
        rules |= {f"{prefix}.{group}.weights.{key}": v for key, v in _QUANTIZED_WEIGHTS.items()}
    for key, allowed in rules.items():
        if problem := _unsupported(key, _look_up(config, key), allowed):
            raise PipelineError(f"{problem}. Use the model's bf16 or FP8 checkpoint")


def _unsupported(key: str, value: object, allowed: list[Any]) -> str | None:
    if value is None or value in allowed:
        return None
    expected = " or ".join(map(_shown, allowed or [None]))
    return f"config.json has {key} = {_shown(value)}, which is not supported; expected {expected}"


def _look_up(config: Config, key: str) -> Any:
    """None where a dotted key is absent. In other letters it would pass for absent, unnoticed."""
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, Mapping):
            return None
        if part not in value and (near := [k for k in value if str(k).lower() == part.lower()]):
            raise PipelineError(f"config.json has the key {near[0]!r}; write it as {part!r}")
        value = value.get(part)
    return value


def _shown(value: object) -> str:
    return json.dumps(value, default=str)[:200]
