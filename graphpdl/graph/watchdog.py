"""Ends the process when a replay waits in vain for another rank.

torch times its eager collectives, but not those inside a graph. There a dead rank would leave the
GPU spinning for ever, and this process blocked in a call that nothing can interrupt.
"""

import functools
import os
import sys
import threading
import time

import torch
from cuda.bindings import driver
from torch.distributed.constants import default_pg_timeout

from graphpdl.runtime.ranks import Ranks

_LOOK_SECONDS = 1


class Watchdog:
    """Gives the last replay as long as the group gives an eager collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._seconds = ranks, _timeout_seconds(ranks)
        self._finished = torch.cuda.Event()
        self._deadline: float | None = None
        threading.Thread(target=self._watch, name="graphpdl watchdog", daemon=True).start()

    def expect(self, stream: torch.cuda.Stream) -> None:
        """Call it behind a replay."""
        self._deadline = time.monotonic() + self._seconds
        self._finished.record(stream)

    def _watch(self) -> None:
        torch.cuda.set_device(self._ranks.device)
        # Or else asking about an event would ruin another thread's capture.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.cuThreadExchangeStreamCaptureMode(relaxed)
        met = None
        while True:
            time.sleep(_LOOK_SECONDS)
            deadline = self._deadline
            if deadline is None or deadline == met or time.monotonic() < deadline:
                continue
            if self._finished.query():
                met = deadline
            elif deadline == self._deadline:
                self._give_up()

    def _give_up(self) -> None:
        print(
            f"graphpdl: {self._ranks} has waited {self._seconds:g} s, the group's timeout, for the "
            "others to join a replay, and is exiting. One has probably died, so look for the cause "
            "in its output.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)


@functools.cache
def watchdog_of(ranks: Ranks) -> Watchdog:
    return Watchdog(ranks)


def _timeout_seconds(ranks: Ranks) -> float:
    """torch has no public way to read it back."""
    try:
        timeout = ranks.group._get_backend(ranks.device).options._timeout  # type: ignore
    except AttributeError:
        timeout = default_pg_timeout
    return timeout.total_seconds()
