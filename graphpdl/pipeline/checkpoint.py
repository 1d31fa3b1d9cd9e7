"""Tensors by key, from safetensors files. Opening reads only their headers."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from graphpdl.errors import PipelineError

_INDEX = "*.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_BAD_JSON = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Checkpoint(Mapping[str, torch.Tensor]):
    """A safetensors file, or a folder of one or more. Its tensors are mapped, not read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holders: dict[str, tuple[Path, Any]] = {}
        for file in _files_of(path):
            opened = _open(file)
            for key in opened.keys():  # noqa: SIM118 - it is no mapping.
                if key in self._holders:
                    raise PipelineError(
                        f"{key!r} is in both {self._holders[key][0]} and {file}; name one file"
                    )
                self._holders[key] = file, opened

    def __getitem__(self, key: str) -> torch.Tensor:
        file, opened = self._holders[key]
        try:
            return opened.get_tensor(key)
        except SafetensorError as error:
            raise PipelineError(f"{file}: cannot read {key!r}: {error}") from None

    def __contains__(self, key: object) -> bool:
        return key in self._holders

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def _open(file: Path) -> Any:
    if not file.is_file():
        raise PipelineError(f"{file}: no such file; expected a safetensors file")
    try:
        return safe_open(file, framework="pt")
    except (SafetensorError, OSError, RuntimeError) as error:
        raise PipelineError(
            f"{file}: cannot be read as safetensors ({error}); "
            f"{_damage(file)}, so fetch or convert it again"
        ) from None


def _damage(file: Path) -> str:
    """Names the tensor in which the file ends, if its header is whole."""
    with suppress(*_BAD_JSON), file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, _LARGEST_HEADER)))
        held = file.stat().st_size - stream.tell()
        header.pop("__metadata__", None)
        ends = [(entry["data_offsets"][1], key) for key, entry in header.items()]
        return f"it is cut short in tensor {min(end for end in ends if end[0] > held)[1]!r}"
    return "it is cut short or in another format"


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return _shards(path) if path.match(_INDEX) else [path]
    if indexes := sorted(path.glob(_INDEX)):
        return _shards(indexes[0])
    if (single := path / "model.safetensors").exists():
        return [single]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise PipelineError(f"{path}: this folder holds no .safetensors file; convert its weights")


def _shards(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({index.parent / name for name in names})
    except _BAD_JSON as error:
        raise PipelineError(
            f"{index}: cannot be read ({error}); expected JSON with a 'weight_map' of file names"
        ) from None
