"""What `lint` returns."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphpdl.runtime.inspect.lint.verdict import Remark

VERDICTS = ("finding", "undecided", "note", "accepted", "clean", "no-wait")

_COUNTED = {
    "finding": "with findings",
    "undecided": "undecided",
    "note": "with notes",
    "accepted": "accepted",
    "clean": "clean",
    "no-wait": "with no wait",
}
_LONGEST_NAME = 200


@dataclass(frozen=True)
class KernelReport:
    file: str
    member: str | None
    """Its cubin or PTX within a library or a fat binary."""
    architecture: str
    """`sm_90`, or `compute_90` if it came as PTX."""
    symbol: str
    name: str
    waits: bool
    remarks: tuple[Remark, ...] = ()

    @property
    def verdict(self) -> str:
        """The worst level among its remarks, or else `clean` or `no-wait`."""
        levels = (remark.level for remark in self.remarks)
        return min(levels, key=VERDICTS.index, default="clean" if self.waits else "no-wait")

    def __str__(self) -> str:
        name = self.name if len(self.name) <= _LONGEST_NAME else f"{self.name:.{_LONGEST_NAME}}..."
        heading = f"{self.file}: {name} ({self.architecture})"
        return heading.replace("\n", r"\n")


@dataclass(frozen=True)
class FileError:
    file: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


@dataclass(frozen=True)
class Report:
    kernels: tuple[KernelReport, ...]
    errors: tuple[FileError, ...]

    @property
    def findings(self) -> list[tuple[KernelReport, Remark]]:
        return self._of("finding")

    @property
    def undecided(self) -> list[tuple[KernelReport, Remark]]:
        return self._of("undecided")

    @property
    def notes(self) -> list[tuple[KernelReport, Remark]]:
        return self._of("note")

    @property
    def ok(self) -> bool:
        """Whether every file was read and nothing was found. Some kernels may be undecided."""
        return not (self.findings or self.errors)

    @property
    def counts(self) -> dict[str, int]:
        """Of kernels, by their verdicts."""
        counted = Counter(kernel.verdict for kernel in self.kernels)
        return {verdict: counted[verdict] for verdict in VERDICTS}

    def to_dict(self, no_wait: bool = False) -> dict[str, Any]:
        kernels = [
            {"verdict": kernel.verdict, **dataclasses.asdict(kernel)}
            for kernel in self.kernels
            if kernel.waits or no_wait
        ]
        errors = [dataclasses.asdict(error) for error in self.errors]
        return {"ok": self.ok, "counts": self.counts, "kernels": kernels, "errors": errors}

    def lines(self, no_wait: bool = False) -> Iterator[str]:
        for kernel in self.kernels:
            if shown := [remark for remark in kernel.remarks if remark.level != "accepted"]:
                yield str(kernel)
                shown.sort(key=lambda remark: VERDICTS.index(remark.level))
                yield from (f"  {remark}" for remark in shown)
            elif no_wait and not kernel.waits:
                yield f"{kernel}: no wait"
        counts = [f"{count} {_COUNTED[name]}" for name, count in self.counts.items() if count]
        total = f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"
        yield f"{total}: {', '.join(counts)}" if counts else total

    def __str__(self) -> str:
        return "\n".join([*(f"error: {error}" for error in self.errors), *self.lines()])

    def _of(self, level: str) -> list[tuple[KernelReport, Remark]]:
        return [(k, remark) for k in self.kernels for remark in k.remarks if remark.level == level]
