"""A trace's file: Chrome's trace events for Perfetto, and beside them our own record. All pure.

Only the record is read back. Readers ignore fields that they do not know, so adding one needs no
new version, provided that it has a default. Any other change does, with a reader for the old one.
"""

import dataclasses
import itertools
import math
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from graphpdl.measure.trace.timeline import PHASES, Span, Timeline

VERSION = 1

T = TypeVar("T")

_POSITIVE = {"ceiling_bytes_per_second", "replay_us", "traced_replay_us"}
_LARGEST = 1 << 63


def document(record: dict[str, Any], timelines: Mapping[str, Timeline]) -> dict[str, Any]:
    events = [
        event
        for process, (mode, timeline) in enumerate(timelines.items(), start=1)
        for event in _events(process, mode, timeline)
    ]
    ours = {"version": VERSION, **record}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"graphpdl": ours}}


def parse(kind: type[T], loaded: Any) -> T:
    """The record in a document, as the dataclass `kind`. A `ValueError` says what is wrong."""
    try:
        record = loaded["otherData"]["graphpdl"]
        version = record["version"]
    except (KeyError, TypeError):
        raise ValueError("graphpdl did not write it; `graphpdl trace PIPELINE` makes one") from None
    if version != VERSION:
        cure = "upgrade" if type(version) is int and version > VERSION else "record it again"
        raise ValueError(
            f"its version is {version!r:.40}, and this release reads {VERSION}; {cure}"
        )
    return _checked(kind, record, "trace")


def within(part: Any, whole: Any) -> bool:
    """Whether JSON data has no field, item or value that `whole` lacks."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) <= len(whole) and all(map(within, part, whole))
    return part == whole


def _events(process: int, mode: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
    """Slices on one track must nest, so kernels that overlap go on different ones."""
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{mode} edges"}}
    busy_until: dict[int, int] = {}
    for span in sorted(timeline.spans, key=lambda span: span.start_ns):
        lane = next(i for i in itertools.count(1) if busy_until.get(i, -1) < span.start_ns)
        track = {"pid": process, "tid": 1000 * process + lane}
        if lane not in busy_until:
            yield {"ph": "M", **track, "name": "thread_name", "args": {"name": f"lane {lane}"}}
        busy_until[lane] = span.end_ns
        yield from ({**event, **track} for event in _slices(span))


def _slices(span: Span) -> Iterator[dict[str, Any]]:
    """A kernel from its first entry to its last exit, divided where its median CTA is."""
    facts = {"kernel": span.name, "weight_bytes": span.weight_bytes, "blocks": span.blocks}
    facts |= {"cache_bytes": span.cache_bytes} if span.cache_bytes else {}
    yield {**_slice(span.step or span.name, "kernel", span.start_ns, span.end_ns), "args": facts}
    if not span.blocks:
        return
    middle = len(span.entry_ns) // 2
    bounds = span.start_ns, span.prefetched_ns[middle], span.waited_ns[middle], span.end_ns
    for phase, (start, end) in zip(PHASES, itertools.pairwise(bounds), strict=True):
        if end > start:
            yield _slice(phase, "phase", start, end)
    if span.trigger_ns is not None:
        yield {"ph": "i", "name": "trigger", "s": "t", "ts": span.trigger_ns / 1e3}


def _slice(name: str, category: str, start_ns: int, end_ns: int) -> dict[str, Any]:
    times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
    return {"ph": "X", "name": name, "cat": category, **times}


def _checked(kind: Any, value: Any, where: str) -> Any:
    """JSON data as the type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _checked(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_checked(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _checked(arguments[1], v, f"{where}.{key}") for key, v in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _instance(kind, value, where)
    if kind is str and isinstance(value, str):
        return value
    is_number = kind in (int, float) and type(value) in (int, kind)
    least = math.ulp(1) if where.rpartition(".")[2] in _POSITIVE else 0
    if is_number and least <= value < _LARGEST:
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}; record the trace again")


def _instance(kind: Any, fields: dict[str, Any], where: str) -> Any:
    hints = typing.get_type_hints(kind)
    known = {
        field.name: _checked(hints[field.name], fields.get(field.name), f"{where}.{field.name}")
        for field in dataclasses.fields(kind)
        if field.name in fields or field.default is dataclasses.MISSING
    }
    found = kind(**known)
    if isinstance(found, Span):
        series = found.entry_ns, found.prefetched_ns, found.waited_ns, found.exit_ns
        if not found.entry_ns or len(set(map(len, series))) > 1:
            raise ValueError(f"{where} lacks some of its times; record the trace again")
    return found
