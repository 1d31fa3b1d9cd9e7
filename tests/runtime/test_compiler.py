import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphpdl.errors import CompileError
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit import cache, compiler, toolchain
from graphpdl.runtime.jit.compiler import compile_kernel, statistics
from graphpdl.runtime.jit.signature import Parameter

SOURCE = "__global__ void fill(int* y) { *y = 7; }"

IN_A_NEW_PROCESS = f"""
from graphpdl.runtime.jit.compiler import compile_kernel, statistics
assert compile_kernel({SOURCE!r}, "fill").cubin.startswith(b"\\x7fELF")
print(statistics().compiled)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHPDL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(*arguments):
    before = statistics().compiled
    compile_kernel(*arguments)
    return statistics().compiled > before


def start(script):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_the_cache_returns_what_was_compiled():
    before = statistics()
    assert compile_kernel(SOURCE, "fill") == compile_kernel(SOURCE, "fill")
    after = statistics()
    assert (after.compiled - before.compiled, after.cache_hits - before.cache_hits) == (1, 1)
    assert after.seconds > before.seconds


@pytest.mark.slow
def test_processes_share_the_cache_and_a_warm_start_compiles_nothing(folder):
    together = [start(IN_A_NEW_PROCESS) for _ in range(2)]
    counts = [process.communicate()[0].strip() for process in together]
    assert [process.returncode for process in together] == [0, 0]
    assert "1" in counts
    assert len(os.listdir(folder)) == 1
    assert not compiles(SOURCE, "fill")


def test_readers_never_see_half_an_entry():
    payloads = [bytes([value]) * 200_000 for value in range(4)]
    cache.write("key", payloads[0])

    def churn(payload):
        seen = []
        for _ in range(20):
            cache.write("key", payload)
            seen.append(cache.read("key") in payloads)
        return all(seen)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, payloads))


def test_a_kill_in_mid_write_leaves_the_old_entry_and_a_working_cache(folder):
    die_half_way = """
import resource, signal
from graphpdl.runtime.jit import cache
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.write("key", bytes(2000))
"""
    cache.write("key", b"old")
    process = start(die_half_way)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert 1000 in [path.stat().st_size for path in folder.iterdir()]
    assert len(cache.entries()) == 1
    assert cache.read("key") == b"old"
    cache.write("key", b"new")
    assert cache.read("key") == b"new"


@pytest.mark.parametrize(
    "damage", [lambda e: b"", lambda e: e[:-9], lambda e: e[:-1] + bytes([e[-1] ^ 1])]
)
def test_a_corrupt_entry_is_replaced(damage):
    good = compile_kernel(SOURCE, "fill")
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(SOURCE, "fill")
    assert compile_kernel(SOURCE, "fill") == good


def overfill(folder, names):
    """Old files, oldest first, of which the last four fit. They are sparse, and take no room."""
    folder.mkdir(exist_ok=True)
    for seconds, name in enumerate(names, 1):
        with open(folder / name, "wb") as file:
            file.truncate(cache._MOST_BYTES * 2 // 9 if name in names[-5:] else 1)
        os.utime(folder / name, (seconds, seconds))


def entry_names(count):
    return [f"{number:064x}.kernel" for number in range(count)]


def test_a_full_cache_loses_its_oldest_files_and_none_of_the_users(folder):
    users, stale = ["notes.txt", "mine.kernel", "letter.draft"], entry_names(7)
    overfill(folder, [*users, f".{0:032x}.draft", *stale])
    cache.write("new", b"code")
    assert set(os.listdir(folder)) == {*users, *stale[-4:], "new.kernel"}


@pytest.mark.slow
def test_processes_that_trim_together_keep_what_is_in_use(folder, capfd):
    compile_kernel(SOURCE, "fill")
    (oldest,) = cache.entries()
    os.utime(oldest, (0, 0))
    stale = entry_names(2000)
    overfill(folder, stale)
    assert not compiles(SOURCE, "fill")

    together = [start(IN_A_NEW_PROCESS.replace("= 7", f"= {rank}")) for rank in range(3)]
    assert [process.communicate()[0].strip() for process in together] == ["1"] * 3
    assert "GRAPHPDL_CACHE_DIR" not in capfd.readouterr().err
    assert set(stale) & set(os.listdir(folder)) == set(stale[-4:])
    assert not any(compiles(SOURCE.replace("7", value), "fill") for value in "0127")


def test_an_unwritable_cache_costs_one_warning(folder, caplog):
    folder.write_text("a file in the way stops root too")
    assert not cache.is_writable()
    assert compiles(SOURCE, "fill")
    assert compiles(SOURCE, "fill")
    assert caplog.text.count("GRAPHPDL_CACHE_DIR") == 1


def test_the_directory_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("GRAPHPDL_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.directory() == tmp_path / ".cache" / "graphpdl"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "xdg" / "graphpdl"


def test_the_key_follows_everything_that_shapes_the_code(monkeypatch):
    compile_kernel(SOURCE, "fill")
    assert compiles(SOURCE.replace("7", "8"), "fill")
    assert compiles(SOURCE, "fill", "sm_80")
    monkeypatch.setattr(compiler, "_OPTIONS", (*compiler._OPTIONS, "-DEDITED"))
    assert compiles(SOURCE, "fill")
    monkeypatch.setattr(compiler, "_toolchain_identity", lambda: ["13.9"])
    assert compiles(SOURCE, "fill")


def test_only_an_edit_to_a_header_that_is_included_compiles_again(monkeypatch):
    source = '#include <graphpdl/common/barrier.cuh>\nextern "C" __global__ void empty() {}'
    compile_kernel(source, "empty")
    for name, is_included in {"rmsnorm": False, "common/numbers": True}.items():
        path = f"graphpdl/{name}.cuh"
        monkeypatch.setitem(compiler.headers(), path, compiler.headers()[path] + "// edited\n")
        assert compiles(source, "empty") == is_included


def test_an_edit_to_a_users_own_header_is_seen(tmp_path):
    header = tmp_path / "mine.h"
    source = f'#include "{header}"\n__global__ void fill(Value* y) {{}}'
    for name in ("int", "float"):
        header.write_text(f"using Value = {name};")
        assert compile_kernel(source, "fill").parameters == (Parameter(f"{name}*", 8),)


@pytest.mark.slow
def test_cudas_device_headers_can_be_included():
    source = """
    #include <cooperative_groups.h>
    #include <cuda/std/cstdint>
    #include <cuda_bf16.h>
    #include <cuda_fp8.h>
    extern "C" __global__ void widen(const __nv_fp8_e4m3* x, __nv_bfloat16* y, cuda::std::int16_t i) {
      cooperative_groups::this_grid().sync();
      y[i] = float(x[i]);
    }"""  # noqa: E501
    assert compile_kernel(source, "widen").parameters == (
        Parameter("__nv_fp8_e4m3 const*", 8),
        Parameter("__nv_bfloat16*", 8),
        Parameter("short", 2),
    )


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (10, 3), (11, 0), (12, 1)])
def test_a_waiting_kernel_compiles_for_other_cards(capability):
    source = "#include <graphpdl/pdl.cuh>\n__global__ void idle() { graphpdl::wait(); }"
    other = compile_kernel(source, "idle", compiler.architecture_of(Gpu("card", capability, 1, 1)))
    assert other.cubin != compile_kernel(source, "idle").cubin


def test_a_missing_nvrtc_names_the_wheel(monkeypatch):
    def not_found(name):
        raise toolchain.pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(toolchain.pathfinder, "load_nvidia_dynamic_lib", not_found)
    monkeypatch.setattr(toolchain, "in_wheel", lambda name: None)
    with pytest.raises(CompileError, match="pip install 'nvidia-cuda-nvrtc"):
        toolchain.find_nvrtc.__wrapped__()
