"""Finding a published model: its files, its pipeline and its stop tokens."""

from __future__ import annotations

import functools
import glob
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from graphpdl.errors import ArgumentError, PipelineError, first_line
from graphpdl.graph.blame import depth_of_caller
from graphpdl.models import tokenizer as tokens
from graphpdl.pipeline.loading.checkpoint import shard_names, weight_files
from graphpdl.pipeline.loading.model_config import Config, read_config, read_json
from graphpdl.pipeline.loading.text_model import text_config
from graphpdl.pipeline.spec import document
from graphpdl.runtime import shipped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _LateBar(tqdm):
    """Shows nothing for files that are in the cache already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "delay": 1})


class ModelFiles:
    """A folder, or one commit of a hub model, whose files are fetched as they are needed."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(revision, str | None) or revision == "":
            raise ArgumentError(f"revision is {revision!r}; expected a branch, a tag or a commit")
        self.commit: str | None = None
        folder = _local_folder(model)
        self._name = os.fspath(model)
        if folder is None:
            folder = self._download(["config.json", "hf_quant_config.json"], revision)
            self.commit = folder.name
        elif revision is not None:
            raise ArgumentError(
                f"{self._name}: is a folder, which has no revision {revision!r}; leave that out, "
                "or give the model's name on the hub"
            )
        self.folder = folder
        self._opened: dict[frozenset[str], PreTrainedTokenizerBase] = {}

    def config(self) -> Config:
        versions = read_json(self.folder / "config.json").get("configuration_files")
        if isinstance(versions, list):
            self._fetch(*map(str, versions), optional=True)
        return read_config(self.folder)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self._fetch(*tokens.SETTINGS, *tokens.TEMPLATES)
        self._fetch_vocabulary()
        tokenizer = self._open_tokenizer()
        tokenizer.chat_template = tokens.chat_template(self.folder, tokenizer.chat_template)
        return tokenizer

    def __fspath__(self) -> str:
        """Its name, so that `Decoder.from_pretrained` takes files that are open already."""
        return self._name

    def stop_tokens(self, config: Config) -> list[int]:
        """The model's, and its tokenizer's where that is to be had: ids need no tokenizer."""
        file = self.folder / "generation_config.json"
        self._fetch(file.name, optional=True)
        generation = tokens.optional_json(file)
        if generation.get("eos_token_id") is None:
            ids = _eos_ids(text_config(config), self.folder / "config.json")
        else:
            ids = _eos_ids(generation, file)
        return ids + [eos for eos in self._tokenizers_eos() if eos not in ids]

    def weights(self, config: Config) -> Path:
        """The folder, once it holds them."""
        if self.commit is None:
            return self.folder
        try:
            listed = HfApi().list_repo_files(self._name, revision=self.commit)
        except Exception as error:  # Offline, the cache is all there is.
            if not any(self.folder.rglob("*.safetensors")):
                raise self._unavailable(error, self.commit) from error
            listed = [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")]
        names = weight_files(listed, config, self._name)
        self._fetch(*names)
        if names[0].endswith(".index.json"):
            self._fetch(*shard_names(self.folder / names[0]))
        return self.folder

    def _tokenizers_eos(self) -> list[int]:
        self._fetch(*tokens.SETTINGS, optional=True)
        try:
            if not tokens.names_eos(self.folder):
                return []
            self._fetch_vocabulary(optional=True)
            if not tokens.has_vocabulary(self.folder):
                return []
            eos = self._open_tokenizer().eos_token_id
        except PipelineError as error:
            message = f"graphpdl: the tokenizer's EOS is not among the stop tokens, since {error}"
            warnings.warn(message, stacklevel=depth_of_caller())
            return []
        return [] if eos is None else [eos]

    def _open_tokenizer(self) -> PreTrainedTokenizerBase:
        """Once, unless a file that the hub did not give the first time has come since."""
        names = (*tokens.SETTINGS, *tokens.PARTS)
        present = frozenset(name for name in names if (self.folder / name).exists())
        if present not in self._opened:
            self._opened = {present: tokens.open_tokenizer(self.folder, self._name)}
        return self._opened[present]

    def _fetch_vocabulary(self, optional: bool = False) -> None:
        self._fetch(tokens.VOCABULARY, optional=optional)
        if not (self.folder / tokens.VOCABULARY).exists():
            self._fetch(*tokens.OLDER_VOCABULARIES, *tokens.OLDER_PARTS, optional=optional)

    def _fetch(self, *names: str, optional: bool = False) -> None:
        """Those that the commit has. An `optional` one may be absent from an offline cache."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.commit is None or not missing:
            return
        try:
            self._download(missing, self.commit)
        except ArgumentError as error:
            if not (optional and isinstance(error.__cause__, LocalEntryNotFoundError)):
                raise

    def _download(self, names: Iterable[str], revision: str | None) -> Path:
        # With config.json some file always matches, or else the hub's client would warn.
        patterns = ["config.json", *map(glob.escape, names)]
        try:
            folder = snapshot_download(
                self._name, revision=revision, allow_patterns=patterns, tqdm_class=_LateBar
            )
        except PermissionError as error:
            raise ArgumentError(
                f"{self._name}: cannot be saved to {error.filename}; set HF_HOME to a writable "
                "folder"
            ) from error
        except Exception as error:  # Its HTTP client, and so its errors, differ between versions.
            raise self._unavailable(error, revision) from error
        return Path(folder)

    def _unavailable(self, error: Exception, revision: str | None) -> ArgumentError:
        what = "it" if revision is None else f"its revision {revision!r}"
        return ArgumentError(
            f"{self._name}: is no folder, and the hub did not give {what} ({first_line(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`"
        )


def _eos_ids(settings: Config, file: Path) -> list[int]:
    found = settings.get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise PipelineError(
            f"{file}: eos_token_id is {found!r:.80}; expected a token id from 0 up, or a list of "
            "them"
        )
    return ids


def _local_folder(model: object) -> Path | None:
    """None for a name on the hub."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"model is a {type(model).__name__}; expected a folder or a hub name")
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if name and os.path.isdir(path):
        return Path(path).absolute()
    if os.path.exists(path):
        raise ArgumentError(f"{name}: is a file; expected the folder that holds config.json")
    if not isinstance(model, str) or not name or name[0] in "./~" or name.count("/") > 1:
        raise ArgumentError(f"{name!r}: no such folder; expected one, or a hub name as owner/model")
    return None


def pipeline_for(config: Config) -> Path:
    """The shipped file that is named for its text model's type, or lists that in `supports`."""
    models, whole = shipped.MODELS, config.get("model_type")
    kind = text_config(config).get("model_type") or whole
    if isinstance(kind, str):
        listing = (path for path in models.values() if kind in _model_types(path))
        if found := models.get(kind) or next(listing, None):
            return found
    key = "model_type" if kind == whole else "text_config.model_type"
    raise PipelineError(
        f"config.json has {key} = {kind!r}, which is not supported; expected one of "
        f"{', '.join(models)}, or a pipeline of your own for it: start from a copy of "
        f"{models['llama']}"
    )


def _model_types(path: Path) -> list[object]:
    supports = document.section(document.read(path, path.name).entries("the file"), "supports")
    return [item.value for item in supports.get("model_type", document.NOTHING).items()]
