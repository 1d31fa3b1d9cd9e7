"""Finding a published model: its folder, its pipeline and its stop tokens."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from graphpdl.errors import ArgumentError, PipelineError, first_line
from graphpdl.pipeline import document
from graphpdl.pipeline.model_config import Config, read_json
from graphpdl.runtime import shipped

SMALL_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


class _LateBar(tqdm):
    """Shows nothing for files that are in the cache already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "delay": 1})


def folder_of(model: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """The folder itself, or the hub's copy of those of its files that match `patterns`."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"model is a {type(model).__name__}; expected a folder or a hub name")
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if name and os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise ArgumentError(f"{name}: is a file; expected the folder that holds config.json")
    if not isinstance(model, str) or not name or name[0] in "./~" or name.count("/") > 1:
        raise ArgumentError(f"{name!r}: no such folder; expected one, or a hub name as owner/model")
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_LateBar))
    except PermissionError as error:
        raise ArgumentError(
            f"{name}: cannot be saved to {error.filename}; set HF_HOME to a writable folder"
        ) from error
    except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
        cause = first_line(error)
        raise ArgumentError(
            f"{name}: is no folder, and the hub did not give it ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`"
        ) from error


def pipeline_for(config: Config) -> Path:
    models = {
        file.stem: file
        for file in sorted(shipped.CONFIGS.glob("*.yaml"))
        if "config" in document.read(file, file.name).entries("the file")
    }
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in models:
        raise PipelineError(
            f"config.json has model_type = {kind!r}, which is not supported; expected one of "
            f"{', '.join(models)}, or a pipeline of your own for it: start from a copy of "
            f"{shipped.CONFIGS / 'llama.yaml'}"
        )
    return models[kind]


def stop_tokens(folder: Path, config: Config) -> list[int]:
    for settings in (optional_json(folder / "generation_config.json"), config):
        if (ids := settings.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
