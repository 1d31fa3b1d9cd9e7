"""benchmarks/endurance.py passes at a small scale, and fails for each fault that it looks for."""

import importlib
import itertools
import mmap
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import graphpdl as gp

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
MIB = 1 << 20
# Other tests share the GPU. The tolerance allows for the references' temporaries on a CPU.
SMALL = ["--buckets=3", "--inputs=2", "--flip-ms=2", "--shared-gpu", "--tolerance-mib=32"]
FEW = [*SMALL, "--replays=48", "--busy-seconds=0"]

HANGING = """
import threading, endurance
endurance.Judge.compare = lambda *_: threading.Event().wait()
endurance.main()
"""


@pytest.fixture
def endurance(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("endurance")


@pytest.fixture
def after_each_call(monkeypatch):
    """Hands each call's number and logits to a function."""

    def plant(fault):
        call, numbers = gp.Pipeline.__call__, itertools.count()

        def faulty(pipe, **inputs):
            outputs = call(pipe, **inputs)
            fault(next(numbers), outputs["logits"])
            return outputs

        monkeypatch.setattr(gp.Pipeline, "__call__", faulty)

    return plant


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Spinning workers would starve the rest.
    options = {"cwd": BENCHMARKS, "env": environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], timeout=240, **options)


@pytest.mark.slow
@pytest.mark.programmatic
def test_a_short_run_passes(device):
    scale = ["--replays=120"]
    if device.type == "cuda":
        scale = ["--replays=20000", "--buckets", "1", "16"]
    run = python("endurance.py", *SMALL, *scale, "--busy-seconds=4", f"--device={device.type}")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("rows with a wrong bit: 0") == 2


@pytest.mark.slow
@pytest.mark.programmatic
def test_one_wrong_bit_fails_it(endurance, after_each_call, device):
    def spoil(number, logits):
        if number == 40:
            logits.view(torch.int16)[-1, -1] ^= 1

    after_each_call(spoil)
    with pytest.raises(SystemExit, match="wrong bits in 1 of the rows"):
        endurance.main([*FEW, f"--device={device.type}"])


@pytest.mark.slow
@pytest.mark.programmatic
def test_a_leak_fails_it(endurance, after_each_call, device):
    leaked = []

    def leak(_number, _logits):
        if device.type == "cuda":
            leaked.append(torch.empty(4 * MIB, dtype=torch.uint8, device=device))
        else:  # Not from malloc, which may have resident memory to spare.
            leaked.append(mmap.mmap(-1, 4 * MIB, flags=mmap.MAP_PRIVATE))
            leaked[-1].write(bytes(4 * MIB))

    after_each_call(leak)
    gauge = "GPU, torch's tensors" if device.type == "cuda" else "host, resident"
    with pytest.raises(SystemExit, match=rf"memory \({gauge}\) grew by"):
        endurance.main([*FEW, f"--device={device.type}"])
    leaked.clear()


@pytest.mark.slow
def test_a_hang_fails_it():
    run = python("-c", HANGING, *FEW, "--device=cpu", "--patience=0.5")
    assert run.returncode == 1
    assert "Timeout" in run.stderr
    assert "in endure" in run.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"calls": Counter({False: 90, True: 10})}, "only 10 of 100 calls had programmatic"),
        ({"calls": Counter({False: 10, True: 90})}, "only 10 of 100 calls had plain"),
        ({"rival_batches": [5, 9, 9, 9]}, "in only 1 of 3 intervals"),
        ({"memory": [{"GPU, driver": 0}]}, "too short"),
        ({"memory": [{"GPU, driver": n * MIB} for n in (1, 10, 1)]}, "grew by 9.0 MiB"),
    ],
)
def test_a_run_that_proves_too_little_or_swells_fails(endurance, change, words):
    sound = {
        "calls": Counter({False: 50, True: 50}),
        "memory": [{"GPU, driver": 0}, {"GPU, driver": 8 * MIB}],
        "rival_batches": [1, 2],
    }
    assert not list(endurance.failures(endurance.Run(**sound), 8, shared_gpu=False))
    (failure,) = endurance.failures(endurance.Run(**sound | change), 8, shared_gpu=False)
    assert words in failure
