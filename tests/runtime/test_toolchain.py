import os
import subprocess
import sys

import pytest

from graphpdl.runtime.jit import toolchain

WITHOUT_SITE_PACKAGES = """
import site
site.getsitepackages = lambda prefixes=None: []
import graphpdl as gp
source = "#include <cuda_bf16.h>\\n#include <graphpdl/pdl.cuh>\\n"
gp.Kernel(source + "__global__ void idle() { graphpdl::wait(); }", "idle", waits=True)
"""


@pytest.mark.slow
def test_wheels_are_found_anywhere_on_the_python_path(tmp_path):
    if not toolchain.in_wheel("bin/nvdisasm"):
        pytest.skip("the tools here are not from wheels")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_SITE_PACKAGES],
        env=os.environ | {"GRAPHPDL_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
