"""Real Ctrl-Cs, at chosen moments."""

import gc
import inspect
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from graphpdl.graph import pool

_WATCHED = (str(Path(pool.__file__).parent), torch.cuda.graphs.__file__)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@contextmanager
def default_handler():
    """A process that a shell started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def interrupted_everywhere(action):
    """Run `action` again and again, with a Ctrl-C at one more place each time, and yield the place.

    The places are those in graphpdl/graph and torch's graphs at which Python looks for signals: as
    a function starts, and as a built-in returns. It ends with a run that meets no new place.
    """
    tried, thresholds = [], gc.get_threshold()

    def watch(frame, event, _argument):
        code = frame.f_code
        starts = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and code.co_filename.startswith(_WATCHED):
            held = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            place = f"{code.co_filename}:{frame.f_lineno}+{frame.f_lasti}, {held=}"
            if place not in tried:
                tried.append(place)
                sys.setprofile(None)
                ctrl_c()

    while True:
        count = len(tried)
        try:
            gc.set_threshold(0)  # Python drops an interrupt that comes in a finaliser.
            sys.setprofile(watch)
            action()
        except KeyboardInterrupt:
            pass
        else:
            assert len(tried) == count, f"the Ctrl-C at {tried[-1]} was lost"
            return
        finally:
            sys.setprofile(None)
            gc.set_threshold(*thresholds)
        yield tried[-1]


def is_free(lock):
    """Asked from another thread, since its owner may always take an RLock again."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()
