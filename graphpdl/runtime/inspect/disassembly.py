"""The listing of a kernel that we compiled."""

import subprocess
import tempfile
from pathlib import Path, PurePosixPath

from graphpdl.errors import CompileError
from graphpdl.runtime.inspect.listing import Listing, listings
from graphpdl.runtime.jit.compiler import Binary, headers
from graphpdl.runtime.jit.toolchain import find_nvdisasm


def disassemble(binary: Binary) -> Listing:
    tool = find_nvdisasm()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.cubin)
        command = [tool, "--print-code", "--print-line-info-inline", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    listing = parse(done.stdout, binary.symbol)
    if done.returncode or not listing.instructions:
        raise CompileError(
            f"{tool} cannot read the code of {binary.symbol}: {done.stderr.strip()}; "
            "pip install --upgrade 'nvidia-cuda-nvdisasm>=13,<14'"
        )
    return listing


def parse(text: str, symbol: str) -> Listing:
    """The section of nvdisasm's output that holds the kernel `symbol`."""
    return dict(listings(text.splitlines(), _as_included)).get(symbol, Listing((), {}, ()))


def _as_included(path: str) -> str:
    """NVRTC puts the working directory before the names of sources that are only in memory."""
    included = "graphpdl/" + path.rpartition("graphpdl/")[2]
    return included if "graphpdl/" in path and included in headers() else PurePosixPath(path).name
