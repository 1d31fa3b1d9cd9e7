"""Findings that a project has accepted.

An entry names no file, line or offset, which move with every build. It has a count of
instructions, so that one more access of the same kind is a finding again.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from graphpdl.errors import ArgumentError
from graphpdl.runtime.inspect.lint.report import KernelReport
from graphpdl.runtime.inspect.lint.verdict import Remark

Key = tuple[str, ...]
Baseline = dict[Key, int]

_FORMAT = "graphpdl-lint-1"
_FIELDS = ("kernel", "architecture", "cause", "opcode")


def read(path: Path) -> Baseline:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def parse(data: bytes) -> Baseline:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    is_ours = isinstance(document, dict) and document.get("format") == _FORMAT
    if not is_ours or not isinstance(entries := document.get("accepted"), list):
        raise ArgumentError("it is no baseline; expected a file that `graphpdl lint --save` wrote")
    baseline = {}
    for entry in entries:
        has_names = isinstance(entry, dict) and all(isinstance(entry.get(f), str) for f in _FIELDS)
        if not has_names or type(entry.get("count")) is not int:
            raise ArgumentError(
                f"an entry is {entry!r:.80}; expected {', '.join(_FIELDS)} and an integer count"
            )
        baseline[tuple(entry[name] for name in _FIELDS)] = entry["count"]
    return baseline


def of(kernels: Iterable[KernelReport]) -> bytes:
    """The file that accepts these kernels' findings, with those that were accepted already."""
    most: Counter[Key] = Counter()
    for kernel in kernels:
        most |= _counts(kernel)
    entries = [dict(zip(_FIELDS, key, strict=True), count=most[key]) for key in sorted(most)]
    return (json.dumps({"format": _FORMAT, "accepted": entries}, indent=2) + "\n").encode()


def apply(baseline: Baseline, kernel: KernelReport) -> KernelReport:
    accepted = {key for key, count in _counts(kernel).items() if count <= baseline.get(key, 0)}
    remarks = tuple(
        dataclasses.replace(remark, level="accepted")
        if _key(kernel, remark) in accepted
        else remark
        for remark in kernel.remarks
    )
    return dataclasses.replace(kernel, remarks=remarks)


def _counts(kernel: KernelReport) -> Counter[Key]:
    counts: Counter[Key] = Counter()
    for remark in kernel.remarks:
        if remark.level in ("finding", "accepted"):
            counts[_key(kernel, remark)] += len(remark.offsets) or 1
    return counts


def _key(kernel: KernelReport, remark: Remark) -> Key:
    return kernel.name, kernel.architecture, remark.cause, remark.opcode
