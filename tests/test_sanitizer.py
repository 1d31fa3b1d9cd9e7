import os
import shutil
import subprocess
import sys

import pytest
from support import every_kernel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def memcheck(*arguments):
    options = ["--tool=memcheck", "--kernel-name", "kns=graphpdl", "--report-api-errors=no"]
    command = ["compute-sanitizer", *options, sys.executable, every_kernel.__file__, "cuda"]
    # Without torch's pools each tensor is an allocation of its own, whose ends the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_no_kernel_goes_out_of_bounds_whatever_its_ids_and_counts():
    output = memcheck()
    assert "finished" in output, output[-4000:]
    assert "ERROR SUMMARY: 0 errors" in output, output[:4000]


def test_memcheck_sees_a_planted_overrun():
    assert "Invalid __global__ write" in memcheck("overrun")
