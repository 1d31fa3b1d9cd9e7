"""Runs every_kernel.py under compute-sanitizer, and boils its reports down."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter

from support import every_kernel

_SECONDS = 100
_PREFIX = "========="
_OPTIONS = [
    *("--kernel-name", "kns=graphpdl"),
    "--report-api-errors=no",
    "--print-limit=0",
    "--show-backtrace=device",
]
_GO_ON = "--destroy-on-device-error=kernel"  # So that one run shows later kernels' faults too.
_BARRIERS = "--num-cuda-barriers=128"  # Ours are raw PTX, and a cluster has up to about a hundred.
_TOOLS = {"memcheck": [_GO_ON], "racecheck": [_BARRIERS], "synccheck": [_GO_ON, _BARRIERS]}
# What differs between reports of one fault: the thread, addresses, counts and signatures.
_PARTICULARS = re.compile(r"\+?0x[0-9a-f]+| \[\d+ hazards?\]|graphpdl::|<[^<>]*>|\([^()]*\)|/\S*/")
_DETAILS = ("by thread", "Address", "and is", "Saved host", "Host Frame")


def sanitize(tool, name):
    """The tool's output and the program's."""
    command = ["compute-sanitizer", f"--tool={tool}", *_OPTIONS, *_TOOLS[tool]]
    # Without torch's pools each tensor is an allocation of its own, whose ends the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with subprocess.Popen(
        [*command, sys.executable, every_kernel.__file__, name],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"{process.communicate()[0]}\nstopped after {_SECONDS} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def digest(output):
    """Each distinct report once, with its count, and then the end of the program's own output."""
    reports, own = [], []
    for line in output.splitlines():
        if not line.startswith(_PREFIX):
            own.append(line[:200])
            continue
        text, found = line.removeprefix(_PREFIX), 1
        continues = text.startswith("  ")
        if text.strip().startswith(_DETAILS) or text.strip() in ("", "COMPUTE-SANITIZER"):
            continue
        while found and "SUMMARY" not in text:
            text, found = _PARTICULARS.subn("", text)
        if not (continues and reports):
            reports.append({})
        reports[-1][" ".join(text.split())] = None
    counts = Counter("\n     ".join(report) for report in reports)
    return "\n".join([*(f"{count:3}× {report}" for report, count in counts.items()), *own[-8:]])


def is_clean(output):
    """The program ran to its end, and the tool had nothing to say, not even a warning."""
    said = [line.strip("= ") for line in output.splitlines() if line.startswith(_PREFIX)]
    summaries = (
        "ERROR SUMMARY: 0 errors",
        "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    )
    rest = [text for text in said if text not in ("", "COMPUTE-SANITIZER")]
    return "finished" in output.splitlines() and len(rest) == 1 and rest[0] in summaries
