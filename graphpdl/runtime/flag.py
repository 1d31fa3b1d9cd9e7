"""The process-wide choice between plain and programmatic edges."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphpdl import _core
from graphpdl.errors import ArgumentError


def set_pdl(enabled: bool) -> None:
    """Turn programmatic edges on or off, in every thread and for graphs already captured."""
    _exchange(enabled)


def get_pdl() -> bool:
    """Whether programmatic edges are on. They start off, unless GRAPHPDL_PDL=1."""
    return _core.get_pdl()


@contextmanager
def pdl(enabled: bool) -> Iterator[None]:
    """Set the flag for the length of a block, then restore its old value."""
    previous = _exchange(enabled)
    try:
        yield
    finally:
        _exchange(previous)


def _exchange(enabled: bool) -> bool:
    if not isinstance(enabled, int) or enabled not in (0, 1):
        raise ArgumentError(f"the PDL flag must be True or False, not {enabled!r}")
    return _core.exchange_pdl(bool(enabled))
