"""A config as transformers' class for its `model_type` sees it, with defaults and old spellings.

transformers takes seconds to import, so it is imported only for a config that names a type.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NOT_OF_THE_ARCHITECTURE = ("torch_dtype", "quantization_config", "self")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")


def transformers_config(config: Mapping[str, Any]) -> PreTrainedConfig | None:
    """None where no class applies. `auto_map` is not followed, so no checkpoint's code runs.

    The classes refuse much that does not concern us, such as a size written 64.0, or fewer layers
    than `layer_types`. What does concern us is checked where a pipeline reads it.
    """
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return None
    from huggingface_hub.errors import StrictDataclassClassValidationError
    from transformers import CONFIG_MAPPING

    try:
        cls = CONFIG_MAPPING[kind]
        built = cls.__new__(cls)
        fields = _accepted(cls(), config)
        # Validation comes last, and leaves the object whole. That of RoPE raises KeyError.
        with suppress(StrictDataclassClassValidationError, KeyError):
            cls.__init__(built, **fields)
        if getattr(built, "rope_parameters", None):
            built.standardize_rope_params()  # As the model does, now that every key is set.
    except Exception:  # An unknown type, or whatever one of hundreds of classes raises.
        return None
    return built


def settings_of(built: PreTrainedConfig) -> dict[str, Any]:
    """Its values, under each of their names."""
    values = built.to_dict()
    aliases = {alias: values[key] for alias, key in built.attribute_map.items() if key in values}
    return values | aliases


def newest_config_file(names: list[str]) -> str:
    """Of a config's `configuration_files`, the one for the installed transformers."""
    from transformers.configuration_utils import get_configuration_file

    return get_configuration_file(names)


def _accepted(probe: PreTrainedConfig, config: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the values, each in a type that its field takes. The others are left out."""
    from huggingface_hub.errors import StrictDataclassFieldValidationError
    from transformers import PreTrainedConfig

    # The base class has labels, output options and the like.
    ignored = {*dir(PreTrainedConfig), *_NOT_OF_THE_ARCHITECTURE} - {
        *vars(type(probe)),
        *_ROPE_KEYS,
    }
    accepted = {}
    for key, value in config.items():
        # A text model's class would take a `text_config` for a model inside it.
        if key in ignored or ((value is None or key == "text_config") and not hasattr(probe, key)):
            continue
        if key in _ROPE_KEYS and isinstance(value, Mapping):
            value = {name: setting for name, setting in value.items() if setting is not None}
        for form in _forms(value):
            with suppress(StrictDataclassFieldValidationError, AttributeError):
                if probe.attribute_map.get(key, key) in probe.__dataclass_fields__:
                    setattr(probe, key, form)
                accepted[key] = form
                break
    return accepted


def _forms(value: Any) -> list[Any]:
    if isinstance(value, int | float) and abs(value) < 2**53:
        return [form for form in (value, int(value), float(value), bool(value)) if form == value]
    return [_copied(value)]


def _copied(value: Any) -> Any:
    """The classes write into the objects that they are given."""
    if isinstance(value, list):
        return list(value)
    return {k: _copied(v) for k, v in value.items()} if isinstance(value, Mapping) else value
