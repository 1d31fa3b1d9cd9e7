"""What other threads do while endurance.py replays."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

import graphpdl as gp

_QUEUED_BATCHES = 32  # Some milliseconds of work, which outlast a wait for the interpreter.


@contextmanager
def repeating(action: Callable[[], None]) -> Iterator[None]:
    """Repeat an action in its own thread for the length of the block, and pass its error on."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(action).result()  # A thread's first product makes cuBLAS allocate.
        running = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


class Flipper:
    """Flips the PDL flag at random moments."""

    def __init__(self, mean_seconds: float, seed: int) -> None:
        self.flips = 0
        self._longest, self._chance = 2 * mean_seconds, random.Random(seed)

    def flip(self) -> None:
        time.sleep(self._chance.uniform(0, self._longest))
        gp.set_pdl(not gp.get_pdl())
        self.flips += 1


class Rival:
    """Keeps a stream of its own full, and counts what the device has finished of it.

    Large products take whole SMs. Small ones leave gaps, and a sine's small blocks share SMs.
    """

    def __init__(self, device: torch.device) -> None:
        self.batches = 0
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._queued: deque[torch.cuda.Event] = deque()
        sizes = (4096, 2048, 512) if device.type == "cuda" else (64,)
        self.batch_flops = sum(2 * size**3 for size in sizes)
        with torch.cuda.stream(self._stream):
            self._pairs = [torch.randn(2, n, n, dtype=torch.bfloat16, device=device) for n in sizes]

    def add_batch(self) -> None:
        with torch.cuda.stream(self._stream):
            for operand, result in self._pairs:
                torch.mm(operand, operand, out=result.sin_())
        if self._stream is not None:
            self._queued.append(self._stream.record_event())
            if len(self._queued) < _QUEUED_BATCHES:
                return
            self._queued.popleft().synchronize()
        self.batches += 1
