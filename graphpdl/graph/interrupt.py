"""Holds Ctrl-C back from work that must not be left half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class _Holder:
    handler: Callable[[int, FrameType | None], object]
    holds: bool = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.holds = not self.holds
        if not self.holds:
            self.handler(number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C at the end of the block. A second gets through at once, in case it hangs.

    `finally` is not enough: Python raises the interrupt between any two calls, clean-up included.
    """
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler) or isinstance(handler, _Holder):
        yield
        return
    holder = _Holder(handler)
    signal.signal(signal.SIGINT, holder)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if holder.holds:
            handler(signal.SIGINT, None)
