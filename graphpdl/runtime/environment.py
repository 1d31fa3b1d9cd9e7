"""The environment variables that choose which kernels a card gets."""

import os

from graphpdl.errors import ArgumentError

KERNELS = "GRAPHPDL_KERNELS"
CAPABILITY = "GRAPHPDL_CAPABILITY"

OLDER_SHARED_BYTES = {(8, 0): 163 << 10, (8, 6): 99 << 10, (8, 7): 163 << 10, (8, 9): 99 << 10}
"""The cards that a newer one can stand in for, and the most shared memory that a CTA has there."""


def chosen_kernels() -> str:
    return _one_of(KERNELS, ["auto", "portable", "reference"]) or "auto"


def chosen_capability() -> tuple[int, int] | None:
    spelt = {f"{major}.{minor}": (major, minor) for major, minor in OLDER_SHARED_BYTES}
    return spelt.get(_one_of(CAPABILITY, list(spelt)))


def _one_of(variable: str, values: list[str]) -> str:
    """Its value, which is empty if it is not set."""
    value = os.environ.get(variable, "")
    if value and value not in values:
        raise ArgumentError(
            f"{variable} is {value!r}; expected {', '.join(values[:-1])} or {values[-1]}, "
            "or unset it"
        )
    return value
