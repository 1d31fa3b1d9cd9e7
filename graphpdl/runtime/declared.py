"""Kernels from elsewhere that a user has declared to wait."""

import re

from graphpdl.errors import ArgumentError

_NAME = re.compile(r"[A-Za-z_$][\w$]*(::[A-Za-z_]\w*)*")
_LENGTH = re.compile(r"L?(\d+)")

_declared: set[str] = set()


def declare_waits(name: str) -> None:
    """Promise that every thread of a kernel waits before it touches anything but a `Weight`.

    Graphs captured from now on give that kernel programmatic edges. `name` is a Triton kernel's
    function name, a C++ kernel's qualified name (for all its overloads and instances), or one
    mangled symbol. Nothing verifies the promise.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f"declare_waits: name is {name!r}; expected a kernel's name as a string, such as "
            "'add_kernel' or 'ops::add'"
        )
    _declared.add(name)


def declares_wait(symbol: str) -> bool:
    """Whether the kernel that the driver calls `symbol` was declared to wait."""
    return symbol in _declared or _qualified_name(symbol) in _declared


def _qualified_name(symbol: str) -> str:
    """`ops::add` for `_ZN3ops3addIfEEvPT_`, and nothing for a symbol that is not mangled."""
    if not symbol.startswith("_Z"):
        return ""
    nested = symbol.startswith("_ZN")
    parts: list[str] = []
    at = 3 if nested else 2
    while (nested or not parts) and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    return "::".join(parts)
