"""Phrases that several messages share."""

import difflib
import json
from collections.abc import Iterable

_MOST_LISTED = 12


def choices(wrong: object, valid: Iterable[str]) -> str:
    """The cure for an unknown name: the nearest valid one, or else a list of them."""
    names = {name.lower(): name for name in valid}
    if not names:
        return "there are none"
    if nearest := difflib.get_close_matches(str(wrong)[:200].lower(), names, n=1):
        return f"did you mean {names[nearest[0]]!r}?"
    listed = ", ".join(list(names.values())[:_MOST_LISTED])
    return f"expected one of {listed}{', ...' if len(names) > _MOST_LISTED else ''}"


def amount(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def as_json(value: object) -> str:
    return json.dumps(value, default=str)[:200]


def not_supported(key: str, value: object, expected: str) -> str:
    return f"config.json has {key} = {as_json(value)}, which is not supported; expected {expected}"
