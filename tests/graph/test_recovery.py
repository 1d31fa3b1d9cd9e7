"""After running out of memory, a failed capture or Ctrl-C, the process is as it was."""

import gc
import itertools
import os
import signal
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.interrupts import ctrl_c, default_handler, interrupted_everywhere, is_free
from support.pipelines import SMALL_LLAMA

import graphpdl as gp
from graphpdl.errors import CaptureError, DeviceError
from graphpdl.graph.pool import TURN
from graphpdl.runtime.device import is_capturing
from graphpdl.runtime.launches import current_label, current_record

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _as_in_a_terminal_and_with_the_flag_on():
    with default_handler(), gp.pdl(True):
        yield


def settings():
    """All that a call changes for a while."""
    torch.autocast_increment_nesting()
    return {
        "flag": gp.get_pdl(),
        "collects": gc.isenabled(),
        "handler": signal.getsignal(signal.SIGINT),
        "lock is free": is_free(TURN),
        "gradients": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast depth": torch.autocast_decrement_nesting(),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "capturing": is_capturing(),
        "stream": torch.cuda.is_available() and torch.cuda.current_stream(),
        "launches": (current_record(), current_label()),
    }


def memory():
    """What torch has taken, in tensors and in all. A CPU keeps no such count."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


class Bystander:
    """An old graph and its pool, which must come through every accident unharmed."""

    def __init__(self, device):
        self.x = torch.randn(4, 256, device=device, dtype=torch.bfloat16)
        self._gain = gp.Weight(self.x[0].abs())
        self.expected = self.function(self.x)
        self.step = gp.wrap(self.function)
        self.step.capture(self.x)

    def function(self, x):
        return gp.ops.rmsnorm(gp.ops.rmsnorm(x, self._gain), self._gain)

    def survives(self, accident):
        """The first round warms up, and the others must then keep no memory."""
        before, used = settings(), []
        for _ in range(3):
            accident()
            assert settings() == before
            self._assert_that_all_works()
            used.append(memory())
        assert all(last <= first for first, last in zip(used[0], used[-1], strict=True)), used

    def _assert_that_all_works(self):
        fresh = [gp.wrap(self.function, pool=pool) for pool in (None, self.step.pool)]
        for step, flag in itertools.product([self.step, *fresh], [True, False, True]):
            with gp.pdl(flag):
                assert step(self.x).equal(self.expected)
        assert not torch.rand_like(self.x).equal(torch.rand_like(self.x))


@pytest.fixture
def bystander(device):
    return Bystander(device)


@pytest.fixture
def gpu_bystander():
    return Bystander(torch.device("cuda", 0))


@contextmanager
def room_for(nbytes):
    """Limits this process alone. The driver's free memory stays as it is."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((memory()[1] + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def asks_for_a_petabyte(x):
    x.new_empty(1 << 49)


def passes_its_limit(x):
    x.new_empty(torch.cuda.memory_reserved() + 256 * MIB)


def synchronises(_x):
    torch.cuda.synchronize()


def presses_ctrl_c(_x):
    ctrl_c()


def presses_ctrl_c_twice(_x):
    ctrl_c()
    ctrl_c()
    pytest.fail("the second one was held back")


ACCIDENTS = [
    ("eager", asks_for_a_petabyte, torch.OutOfMemoryError),
    ("eager", passes_its_limit, torch.OutOfMemoryError),
    ("eager", presses_ctrl_c, KeyboardInterrupt),
    ("capture", asks_for_a_petabyte, torch.OutOfMemoryError),
    ("capture", passes_its_limit, torch.OutOfMemoryError),
    ("capture", synchronises, CaptureError),
    ("capture", presses_ctrl_c, KeyboardInterrupt),
    ("capture", presses_ctrl_c_twice, KeyboardInterrupt),
]


@pytest.mark.gpu
@pytest.mark.parametrize("shares_pool", [False, True])
@pytest.mark.parametrize(("moment", "fault", "error"), ACCIDENTS)
def test_a_call_that_fails_has_no_effect_and_can_be_made_again(
    gpu_bystander, moment, fault, error, shares_pool
):
    x, expected = gpu_bystander.x, gpu_bystander.expected

    def accident():
        faults, count = [], torch.zeros((), device=x.device)

        def function(x):
            y = gpu_bystander.function(x).repeat(2048, 1)  # 4 MiB, for a leak to show.
            if faults:
                faults.pop()(x)
            count.add_(1)
            return y[-len(x) :]

        step = gp.wrap(function, pool=gpu_bystander.step.pool if shares_pool else None)
        results = [step(x)] if moment == "capture" else []
        faults.append(fault)
        limit = room_for(128 * MIB) if fault is passes_its_limit else nullcontext()
        with limit, pytest.raises(error):
            step(x)
        results += [step(x) for _ in range(3)]
        assert all(result.equal(expected) for result in results)
        assert count == len(results)

    gpu_bystander.survives(accident)


@pytest.mark.gpu
def test_a_load_that_runs_out_of_memory_half_way_keeps_none(gpu_bystander):
    def accident():
        loaded, before = [], memory()
        with room_for(256 * MIB), pytest.raises(DeviceError, match="out of memory while loading"):
            gp.load("mlp_stack", {"layers": 16}, progress=lambda done, _: loaded.append(done))
        assert loaded
        assert memory()[0] <= before[0]
        pipe = gp.load("mlp_stack", {"layers": 1, "hidden": 256, "width": 512})
        first, *later = (pipe(x=gpu_bystander.x)["x"] for _ in range(3))
        assert all(first.equal(each) for each in later)

    gpu_bystander.survives(accident)


def test_ctrl_c_anywhere_in_a_steps_life_leaves_it_and_its_pool_usable(bystander):
    x, pool, before = bystander.x, gp.Pool(), settings()
    step = gp.wrap(bystander.function, pool=pool)

    def life():
        for flag in (True, True, False):  # The eager run, the capture, and a flip.
            gp.set_pdl(flag)
            step(x)
        step.close()

    places = 0
    for place in interrupted_everywhere(life):
        places += 1
        gp.set_pdl(True)
        assert settings() == before, place
        assert all(step(x).equal(bystander.expected) for _ in range(3)), place
        step.close()
    assert places > 50


def test_ctrl_c_anywhere_in_a_replay_leaves_no_stale_rows_in_the_padding(device):
    x, step = torch.ones(4, device=device), gp.wrap(lambda x: x.sum(), buckets=[4])
    for rows in (4, 4, 1):
        step(x[:rows])
    sums = {place: step(x[:1]).item() for place in interrupted_everywhere(lambda: step(x))}
    assert set(sums.values()) == {1}, sums


@contextmanager
def ctrl_c_soon():
    """From outside, at whatever moment it happens to come."""
    timer = threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()


@pytest.mark.gpu
def test_ctrl_c_ends_a_loop_of_replays(gpu_bystander):
    @ctrl_c_soon()
    def loop():
        for _ in range(100_000):
            gpu_bystander.step(gpu_bystander.x)

    def accident():
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                loop()

    gpu_bystander.survives(accident)


def test_ctrl_c_in_generate_leaves_the_decoder_right(bystander, device):
    decoder = gp.Decoder(gp.load("llama", SMALL_LLAMA | {"tokens": [2]}, device=device))
    prompts = [[1, 2, 3], [4, 5]]
    expected = [decoder.generate(prompts, 6) for _ in range(2)][-1]

    def accident():
        # At the first token, more steps are queued on the GPU.
        with pytest.raises(KeyboardInterrupt):
            decoder.generate([[9] * 20, [8]], 100, on_token=lambda *_: ctrl_c())
        assert is_free(decoder._turn)
        assert decoder.generate(prompts, 6) == expected

    bystander.survives(accident)


@pytest.mark.gpu
def test_ctrl_c_anywhere_in_generates_captures_leaves_the_decoder_right():
    decoder = gp.Decoder(gp.load("llama", SMALL_LLAMA | {"tokens": [2], "layers": 1}))
    prompts, before = [[1, 2, 3], [4, 5]], settings()
    expected = decoder.generate(prompts, 6)
    decoder.close()
    places = 0
    for place in interrupted_everywhere(lambda: decoder.generate(prompts, 6)):
        places += 1
        assert settings() == before, place
        assert decoder.generate(prompts, 6) == expected, place
        decoder.close()
    assert places > 50
