"""A trace as its user holds it: the summary, the file and the picture. No GPU is needed."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from graphpdl.errors import ArgumentError
from graphpdl.measure.trace import chrome
from graphpdl.measure.trace.timeline import Loss, Timeline, losses, one_line, title
from graphpdl.runtime.files import PICTURES, expanded, require_suffix, write_whole

_MOST_ROWS = 24


@dataclass(frozen=True)
class Trace:
    """What `trace` recorded; docs/tracing.md explains each field."""

    name: str
    dims: dict[str, int]
    gpu: str
    ceiling_bytes_per_second: float
    clock_resolution_ns: int
    missing_nodes: int
    plain: Timeline
    programmatic: Timeline
    notes: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """Read a file that this release or an earlier one saved."""
        cure = "expected a file that `graphpdl trace` or `Trace.save` wrote"
        try:
            return chrome.parse(cls, json.loads(_as_path(path).read_bytes()))
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror}; {cure}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(f"cannot read {path} as JSON ({error}); {cure}") from None
        except ValueError as error:
            raise ArgumentError(f"cannot read {path} as a trace: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that Perfetto and `Trace.load` open."""
        write_whole(_as_path(path), _content(self))

    def draw(self, path: str | os.PathLike[str], kernels: slice | None = None) -> None:
        """Draw a .png, .svg or .pdf, of the first 17 kernels unless `kernels` picks others."""
        from graphpdl.measure.trace.picture import picture  # matplotlib is slow to import.

        path = _as_path(path)
        require_suffix(path, PICTURES)
        heading = one_line(f"{self.name} on {self.gpu}")
        write_whole(path, picture(heading, self._timelines(), kernels, path.suffix))

    def losses(self) -> list[Loss]:
        """The steps, from the most time lost against bytes / ceiling to the least."""
        return losses(self.plain, self.programmatic, self.ceiling_bytes_per_second)

    def to_dict(self) -> dict[str, Any]:
        """The summary as JSON data: everything but the spans, and the losses."""
        modes = {
            mode: {"replay_us": t.replay_us, "traced_replay_us": t.traced_replay_us, "cost": t.cost}
            for mode, t in self._timelines().items()
        }
        lists = {"notes": list(self.notes), "losses": [asdict(loss) for loss in self.losses()]}
        return {**vars(self), **modes, **lists}

    def __str__(self) -> str:
        modes = self._timelines().items()
        facts = {
            "replay": ", ".join(f"{t.replay_us:.1f} µs {mode}" for mode, t in modes),
            "tracing costs": ", ".join(f"{t.cost:+.1%} {mode}" for mode, t in modes),
            "clock": f"ticks every {self.clock_resolution_ns} ns",
            "read ceiling": f"{self.ceiling_bytes_per_second / 1e9:.0f} GB/s on {self.gpu}",
        }
        if foreign := sum(not span.blocks for span in self.programmatic.spans):
            facts["profiled"] = f"{foreign} from other libraries, whose bytes are unknown"
        if self.missing_nodes:
            facts["missing"] = (
                f"{self.missing_nodes} of the graph's nodes, which neither the stamps nor torch's "
                "profiler saw; their time is charged to the next"
            )
        heading = " ".join([self.name, *(f"{name}={size}" for name, size in self.dims.items())])
        lines = [f"{name:<15}{fact}" for name, fact in facts.items()]
        lines += [f"{'note':<15}{note}" for note in self.notes]
        return "\n".join(map(one_line, [heading, "", *_table(self.losses()), "", *lines]))

    def _timelines(self) -> dict[str, Timeline]:
        return {"plain": self.plain, "programmatic": self.programmatic}


def holds_only(path: Path, trace: Trace) -> bool:
    """Whether saving the trace over the file that it came from would lose nothing."""
    return chrome.within(json.loads(path.read_bytes()), json.loads(_content(trace)))


def _content(trace: Trace) -> bytes:
    document = chrome.document(asdict(trace), trace._timelines())
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def _table(ranked: list[Loss]) -> list[str]:
    rows = [(title(loss.step, loss.name), [loss]) for loss in ranked[:_MOST_ROWS]]
    if rest := ranked[_MOST_ROWS:]:
        rows.append((f"{len(rest)} more", rest))
    table = [
        ["step", "count", "MB", "ideal µs", "plain µs", "PDL µs", "lost µs"],
        *([name, *_cells(group)] for name, group in [*rows, ("all", ranked)]),
    ]
    width = max(len(name) for name, *_ in table)
    return [name.ljust(width) + "".join(f"{cell:>10}" for cell in cells) for name, *cells in table]


def _cells(group: list[Loss]) -> list[str]:
    def total(field: str) -> float:
        return sum(getattr(loss, field) for loss in group)

    times = (total(field) for field in ("ideal_us", "plain_us", "programmatic_us", "lost_us"))
    megabytes = (total("weight_bytes") + total("cache_bytes")) / 1e6
    return [f"{total('count')}", f"{megabytes:.1f}", *(f"{t:.2f}" for t in times)]


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise ArgumentError(f"path is {path!r}; expected a file's name")
    return expanded(path)
