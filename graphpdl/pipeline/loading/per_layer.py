"""A config's `per_layer_config`, which gives some layers settings of their own."""

from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

from graphpdl.errors import PipelineError
from graphpdl.pipeline.words import as_json

PER_LAYER = "per_layer_config"


def settings_by_type(
    by_layer: object, config: Mapping[str, Any], read: Collection[str]
) -> dict[str, dict[str, Any]] | None:
    """The values of the keys `per_layer_config.TYPE.NAME` that a pipeline `read`s.

    No other setting may differ from the model's.
    """
    if by_layer is None:
        return None
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or not _is_by_number(by_layer):
        raise PipelineError(
            f"config.json has {PER_LAYER} = {as_json(by_layer)}; expected settings under layers' "
            "numbers, and a list in layer_types"
        )
    overrides = {int(layer): own for layer, own in by_layer.items()}
    paths = [key.split(".")[1:] for key in read]
    found = {
        kind: {name: config.get(name) for of, name in paths if of == kind} for kind, _ in paths
    }
    seen = set()
    for layer, kind in enumerate(map(str, kinds)):
        own, names = overrides.get(layer, {}), found.get(kind, {})
        if unread := [name for name in own if name not in names and own[name] != config.get(name)]:
            raise PipelineError(
                f"config.json's {PER_LAYER} gives layer {layer} its own {unread[0]}, which is not "
                f"supported in a {kind} layer"
            )
        settings = {name: own.get(name, config.get(name)) for name in names}
        if kind in seen and found[kind] != settings:
            raise PipelineError(
                f"config.json's {PER_LAYER} gives layer {layer} {as_json(settings)}, and an "
                f"earlier {kind} layer {as_json(found[kind])}; layers of one type must be alike"
            )
        found[kind] = settings
        seen.add(kind)
    return found


def _is_by_number(value: object) -> TypeGuard[Mapping[Any, Mapping[str, Any]]]:
    return isinstance(value, Mapping) and all(
        str(key).isdecimal() and len(str(key)) < 10 and isinstance(own, Mapping)
        for key, own in value.items()
    )
