"""NVIDIA's programs that unpack and read device code. They run none of it."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from cuda import pathfinder

from graphpdl.errors import ArgumentError, CompileError
from graphpdl.runtime.jit.toolchain import find_nvdisasm, in_wheel

_WHEELS = {"cuobjdump": "nvidia-cuda-cuobjdump", "ptxas": "nvidia-cuda-nvcc"}
_STATIC = re.compile(r"__nv_static_(\d{1,5})_")
_LEAST_SECONDS = 300
_BYTES_PER_SECOND = 10_000
"""Far slower than any of them works, so that only one that hangs is stopped."""


@functools.cache
def find(name: str) -> str:
    if name == "nvdisasm":
        return find_nvdisasm()
    if own := in_wheel(f"bin/{name}"):
        return os.path.abspath(own)
    # pathfinder does not know ptxas, which lies beside nvcc.
    others = [find_nvdisasm(), pathfinder.find_nvidia_binary_utility("nvcc")]
    folders = [*os.get_exec_path(), *(os.path.dirname(each) for each in others if each)]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return os.path.abspath(found)
    raise CompileError(f"{name} was not found: pip install '{_WHEELS[name]}>=13,<14'")


def run(
    name: str, options: Sequence[str], file: Path, folder: Path, output: IO | None = None
) -> None:
    """In `folder`, where it puts its files."""
    seconds = _LEAST_SECONDS + file.stat().st_size // _BYTES_PER_SECOND
    try:
        done = subprocess.run(
            [find(name), *options, str(file.absolute())],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise ArgumentError(f"{name} did not finish reading it in {seconds} s") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").replace(str(file.absolute()), file.name)
        lines = [line for line in said.splitlines() if line.strip() and "warning" not in line]
        reason = " ".join(lines[0].split()) if lines else f"it ended with status {done.returncode}"
        raise ArgumentError(f"{name} cannot read it: {reason:.300}")


@functools.cache
def known_capabilities() -> frozenset[int]:
    """Those that nvdisasm reads, as 90 for 9.0."""
    shown = subprocess.run([find("nvdisasm"), "--help"], capture_output=True, text=True).stdout
    return frozenset(map(int, re.findall(r"'SM(\d+)", shown)))


def demangled(symbols: Sequence[str]) -> dict[str, str]:
    """Their names in the source, as far as those can be had."""
    plain = {symbol: _without_module(symbol) for symbol in symbols}
    names = _demangled([*plain.values()])
    return {symbol: names.get(name, name) for symbol, name in plain.items()}


def _without_module(symbol: str) -> str:
    """`-rdc` puts an identifier before a static kernel's name, which may differ in each build."""
    prefix = _STATIC.match(symbol)
    return (symbol[prefix.end() + int(prefix[1]) + 1 :] if prefix else "") or symbol


def _demangled(symbols: Sequence[str]) -> dict[str, str]:
    """Those that are C++ names. libstdc++ gives up on the longest, so c++filt comes first."""
    mangled = sorted({symbol for symbol in symbols if re.fullmatch(r"_Z[\w.$]+", symbol, re.ASCII)})
    if mangled and (tool := shutil.which("c++filt")):
        command, text = [tool, "--no-recurse-limit"], "\n".join(mangled)
        try:
            seconds = 10 + len(text) // 100_000
            done = subprocess.run(
                command, input=text, capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return {}
        if len(names := done.stdout.splitlines()) == len(mangled):
            return dict(zip(mangled, names, strict=True))
    return {symbol: _by_libstdcxx(symbol) for symbol in mangled}


def _by_libstdcxx(symbol: str) -> str:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return symbol
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(symbol.encode(), None, None, None)):
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name
