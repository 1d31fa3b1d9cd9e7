"""The disk cache of compiled kernels.

An entry is one file that starts with its own checksum and appears by an atomic rename. So there
are no locks for a killed process to leave behind, and whatever is wrong with an entry is a miss.
"""

import contextlib
import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

log = logging.getLogger("graphpdl")

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """GRAPHPDL_CACHE_DIR, or else graphpdl/ in the user's cache directory."""
    if chosen := os.environ.get("GRAPHPDL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "graphpdl")


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / f"{key}{_SUFFIX}").read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Store an entry, or say once that the directory will not take it."""
    folder = directory()
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(folder / f"{key}{_SUFFIX}")
    except OSError as error:
        _warn_once(folder, error.strerror)
        with contextlib.suppress(OSError):
            draft.unlink()


def entries() -> list[Path]:
    try:
        return [path for path in directory().iterdir() if path.suffix == _SUFFIX]
    except OSError:
        return []


def is_writable() -> bool:
    """Whether the directory can be written, or made. Asking makes nothing."""
    folder = directory().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@functools.cache
def _warn_once(folder: Path, cause: str) -> None:
    log.warning(
        f"graphpdl: cannot write to {folder} ({cause}), so every start compiles its kernels "
        "again; set GRAPHPDL_CACHE_DIR to a writable directory"
    )
