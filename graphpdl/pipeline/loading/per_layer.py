"""A config's `per_layer_config`, which gives some layers settings of their own."""

from collections.abc import Collection, Mapping
from typing import Any

from graphpdl.errors import PipelineError
from graphpdl.pipeline.words import as_json

PER_LAYER = "per_layer_config"


def settings_by_type(
    by_layer: object, config: Mapping[str, Any], read: Collection[str]
) -> dict[str, dict[str, Any]] | None:
    """For each layer type, the settings that a pipeline `read`s. No other may be overridden."""
    if by_layer is None:
        return None
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or not _is_by_number(by_layer):
        raise PipelineError(
            f"config.json has {PER_LAYER} = {as_json(by_layer)}; expected settings under layers' "
            "numbers, and a list in layer_types"
        )
    assert isinstance(by_layer, Mapping)
    overrides = {int(layer): own for layer, own in by_layer.items()}
    found: dict[str, dict[str, Any]] = {}
    for layer, kind in enumerate(map(str, kinds)):
        own = overrides.get(layer, {})
        if unread := [key for key in own if key not in read and own[key] != config.get(key)]:
            raise PipelineError(
                f"config.json's {PER_LAYER} gives layer {layer} its own {unread[0]}, which is not "
                f"supported; expected only {', '.join(sorted(read))}"
            )
        settings = {key: own.get(key, config.get(key)) for key in sorted(read)}
        if found.setdefault(kind, settings) != settings:
            raise PipelineError(
                f"config.json's {PER_LAYER} gives layer {layer} {as_json(settings)}, and an "
                f"earlier {kind} layer {as_json(found[kind])}; layers of one type must be alike"
            )
    return found


def _is_by_number(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        str(key).isdecimal() and len(str(key)) < 10 and isinstance(own, Mapping)
        for key, own in value.items()
    )
