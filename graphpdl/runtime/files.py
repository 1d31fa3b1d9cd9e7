"""Writing a file whole or not at all, and checking a user's path before the work."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from graphpdl.errors import ArgumentError

PICTURES = (".png", ".svg", ".pdf")


def require_suffix(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path}: expected a name that ends in {' or '.join(suffixes)}")


def require_writable(path: Path | None, suffixes: Sequence[str]) -> None:
    """Call it before the work, so that a slip costs nothing and overwrites no pipeline."""
    if path is None:
        return
    require_suffix(path, suffixes)
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ArgumentError(f"{path}: cannot be written; expected a file in a folder that exists")


def write_whole(path: Path, content: bytes) -> None:
    """`replace_whole`, for a path that a user gave."""
    try:
        replace_whole(path, content)
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be written: {error.strerror}") from None


def replace_whole(path: Path, content: bytes) -> None:
    """Replace the file whole, or leave it as it was."""
    draft = path.parent / f".{uuid.uuid4().hex}.draft"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
