"""The settings of the text model that sits inside a multimodal one."""

import copy
from collections.abc import Mapping
from typing import Any

from graphpdl.pipeline.loading.config_class import transformers_config
from graphpdl.pipeline.spec.document import Node

_KEY = "text_config"
_OF_THE_WHOLE = ("quantization_config", "compression_config", "eos_token_id", "tie_word_embeddings")
"""Where the whole model sets one of these, that counts."""


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config itself, if it has no text model inside.

    Its settings stay under `text_config` too, so that `supports` can refuse one only there.
    """
    if not isinstance(inner := config.get(_KEY), Mapping):
        return config
    # A copy keeps what a subclass knows, such as the longest sequence.
    own: dict[str, Any] = copy.copy(config) if isinstance(config, dict) else {}
    own.clear()
    own |= {**inner, **{key: config[key] for key in (_KEY, *_OF_THE_WHOLE) if config.get(key)}}
    if own.get("model_type") is None:
        built = transformers_config({"model_type": config.get("model_type")})
        own["model_type"] = getattr(getattr(built, _KEY, None), "model_type", None)
    return own


def as_read_by(
    config: Mapping[str, Any], sources: dict[str, Node], supports: dict[str, Node]
) -> Mapping[str, Any]:
    """The text model's, unless a pipeline's `config` and `supports` are written for the whole."""
    inner = text_config(config)
    keys = [*supports, *(word for node in sources.values() for word in node.words())]
    parts = {key.partition(".")[0] for key in keys} - ({*inner, *_OF_THE_WHOLE} - {_KEY})
    names_a_part = any(part.endswith("_config") and part in config for part in parts)
    kinds = (
        [item.value for item in supports["model_type"].items()] if "model_type" in supports else []
    )
    of_whole, of_text = (each.get("model_type") in kinds for each in (config, inner))
    if of_whole != of_text:
        return config if of_whole else inner
    return config if names_a_part else inner
