import ctypes
import struct

import pytest
import torch
from support import planted

import graphpdl as gp
from graphpdl.errors import ArgumentError, CompileError, DeviceError
from graphpdl.runtime import launches
from graphpdl.runtime.inspect import sass
from graphpdl.runtime.inspect.disassembly import disassemble

SCALARS = """
#include <cuda_bf16.h>
struct Pair { int a; float b; };
enum class Byte : unsigned char {};
extern "C" __global__ void scalars(double* y, const void* nothing, int i, Byte c, long long l,
                                   bool z, float f, double d, __nv_bfloat16 h, Pair p) {
  const double all[] = {double(!nothing), double(i), double(c), double(l), double(z),
                        f, d, float(h), double(p.a), p.b};
  for (int k = 0; k < 10; ++k) y[k] = all[k];
}"""

NEIGHBOURS = """
#include <cooperative_groups.h>
#include <graphpdl/pdl.cuh>
namespace cg = cooperative_groups;
template <bool kCluster>
__global__ void neighbour(int* y, int last) {
  extern __shared__ int shared[];
  graphpdl::wait();
  shared[last] = blockIdx.x;
  if constexpr (kCluster) {
    cg::cluster_group cluster = cg::this_cluster();
    cluster.sync();
    y[blockIdx.x] = cluster.map_shared_rank(shared, cluster.block_rank() ^ 1)[last];
    cluster.sync();
  } else {
    y[gridDim.x + blockIdx.x] = shared[last];
    cg::this_grid().sync();
    y[blockIdx.x] = y[gridDim.x + (blockIdx.x ^ 1)];
  }
}"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))


@pytest.fixture(scope="module")
def scalars():
    return gp.Kernel(SCALARS, "scalars")


def arguments(device="meta", **changes):
    y = torch.zeros(10, dtype=torch.float64, device=device)
    given = {"y": y, "nothing": None, "i": -3, "c": 255, "l": -(2**40), "z": True, "f": 2}
    return list((given | {"d": 0.1, "h": 1.5, "p": Pair(7, 0.25)} | changes).values())


def test_a_compile_error_shows_the_users_line():
    with pytest.raises(CompileError, match=r"kernel\.cu\(3\).*undefined\n\s+\*y = nope;"):
        gp.Kernel("#include <graphpdl/pdl.cuh>\n__global__ void k(int* y) {\n*y = nope;\n}", "k")


INTRINSICS = """__global__ void k(int* y) {
  ::cudaTriggerProgrammaticLaunchCompletion();
  y[1] = 1;
  cudaGridDependencySynchronize();
  y[0] += 7;
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", ["", "#include <cuda_device_runtime_api.h>\n"], ids=["no header", "CUDA's header"]
)
def test_cudas_intrinsics_are_the_wait_and_the_trigger(head):
    binary = gp.Kernel(head + INTRINSICS, "k", waits=True)._program.binary()
    assert {"ACQBULK", "PREEXIT"} <= {each.mnemonic for each in disassemble(binary).instructions}
    (early,) = sass.inspect(binary).early_accesses
    assert (early.kind, early.file, early.line) == ("write", "kernel.cu", 3 + head.count("\n"))


def test_an_error_beside_an_intrinsic_keeps_its_line():
    with pytest.raises(
        CompileError, match=r"kernel\.cu\(5\).*undefined\n\s+y.0. \+= nope"
    ) as raised:
        gp.Kernel(INTRINSICS.replace("7", "nope"), "k")
    assert "cudaGrid" not in str(raised.value)


def test_a_wrong_name_is_explained():
    with pytest.raises(CompileError, match="no single __global__ function called 'copy'"):
        gp.Kernel("template <class T> __global__ void copy(T*) {}", "copy")


def test_a_false_promise_to_wait_is_refused():
    with pytest.raises(CompileError, match="'no_wait' has waits=True but its compiled code never"):
        planted.kernel("no_wait")


def test_an_early_access_is_left_to_check():
    assert planted.kernel("early_write").waits


@pytest.mark.parametrize(
    "given", [(b"", "k"), ("\0", "k"), ("", ""), ("", "k\nk"), ("", "k", "yes")], ids=repr
)
def test_bad_source_name_or_promise_is_refused(given):
    with pytest.raises(ArgumentError):
        gp.Kernel(*given)


def test_a_launch_on_meta_tensors_is_recorded():
    weight = gp.Weight(torch.empty(128, device="meta"))
    with launches.recording() as record:
        planted.add("sound", torch.empty(128, device="meta"), weight, pdl=False)
        planted.add("sound", torch.empty(0, device="meta"), weight)
    assert [(x.program.name, x.pdl, x.weights) for x in record] == [("sound", False, (weight,))]


def test_a_launch_on_the_cpu_is_refused(scalars):
    with pytest.raises(DeviceError, match="only on a CUDA GPU, not on cpu"):
        scalars.launch(1, 1, *arguments("cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": 1}, "takes 10 arguments after grid and block, but got 11"),
        ({"y": 4096}, r"argument 1 \(double\*\) is 4096; expected a tensor"),
        ({"y": torch.empty(1, device="meta")}, "is torch.float32; expected torch.float64"),
        ({"nothing": torch.empty(1)}, "on meta and cpu"),
        ({"i": 1.0}, r"argument 3 \(int\) is 1.0; expected a whole number"),
        ({"i": 2**31}, "expected -2147483648 to 2147483647"),
        ({"c": -1}, "expected 0 to 255"),
        ({"l": torch.empty(1, device="meta")}, "is a Tensor; expected a whole number"),
        ({"z": 2}, "expected 0 to 1"),
        ({"f": 1e39}, "expected at most"),
        ({"d": "1"}, "is a str; expected a number"),
        ({"p": b"1234"}, "has 4 bytes; expected 8"),
        ({"p": 1}, "expected 8 bytes or a ctypes.Structure"),
    ],
)
def test_arguments_are_checked_against_the_parameters(scalars, changes, message):
    scalars.launch(1, 1, *arguments())
    with pytest.raises(ArgumentError, match=message):
        scalars.launch(1, 1, *arguments(**changes))


@pytest.mark.parametrize(
    ("grid", "block", "options", "message"),
    [
        (-1, 1, {}, "grid is -1"),
        (2.0, 1, {}, "grid is 2.0"),
        ((1, 65536), 1, {}, "grid is"),
        ((1, 1, 1, 1), 1, {}, "grid is"),
        (1, 0, {}, "block is 0"),
        (1, (64, 32), {}, "at most 1024 threads"),
        (3, 1, {"cluster": 2}, "divide the grid"),
        (1, 1, {"smem": 228 << 10}, "at most 232448 bytes"),
        (1, 1, {"pdl": "no"}, "True or False"),
    ],
)
def test_the_geometry_is_checked(scalars, grid, block, options, message):
    with pytest.raises(ArgumentError, match=message):
        scalars.launch(grid, block, *arguments(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [Pair(7, 0.25), struct.pack("if", 7, 0.25)], ids=["ctypes", "raw"])
def test_every_kind_of_argument_arrives(scalars, pair):
    given = arguments("cuda", p=pair)
    scalars.launch(1, 1, *given)
    assert given[0].tolist() == [1, -3, 255, -(2**40), 1, 2, 0.1, 1.5, 7, 0.25]


@pytest.mark.gpu
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    ("entry", "options"),
    [("neighbour<true>", {"cluster": 2}), ("neighbour<false>", {"cooperative": True})],
)
@pytest.mark.hopper
def test_blocks_cooperate_with_much_shared_memory(entry, options, flag):
    y = torch.zeros(16, dtype=torch.int32, device="cuda")
    with gp.pdl(flag):
        gp.Kernel(NEIGHBOURS, entry, waits=True).launch(8, 32, y, 49_999, smem=200_000, **options)
    assert y[:8].tolist() == [block ^ 1 for block in range(8)]


@pytest.mark.gpu
def test_a_cooperative_grid_that_cannot_fit_is_explained():
    y = torch.zeros(200_000, dtype=torch.int32, device="cuda")
    kernel = gp.Kernel(NEIGHBOURS, "neighbour<false>", waits=True)
    with pytest.raises(DeviceError, match="refused grid=100000"):
        kernel.launch(100_000, 32, y, 0, smem=4, cooperative=True)


@pytest.mark.gpu
@pytest.mark.programmatic
def test_a_waiting_kernel_gets_programmatic_edges_unless_it_opts_out():
    x, w = torch.randn(256, device="cuda"), gp.Weight(torch.randn(256, device="cuda"))
    step = gp.wrap(lambda x: planted.add("sound", planted.add("sound", x * 2, w), w, pdl=False))
    with gp.pdl(True):
        assert [edge.kind for edge in step.graph(x).edges] == ["programmatic", "plain"]
        assert torch.equal(step(x), x * 2 + w.data + w.data)


def test_torch_sees_a_write_through_every_pointer_that_is_not_to_const():
    parameters = "const float*, const volatile float*, const float (*)[2], float*, void* const"
    kernel = gp.Kernel(f"__global__ void touch({parameters}) {{}}", "touch")
    tensors = [torch.empty(2, device="meta") for _ in range(5)]
    kernel.launch(1, 1, *tensors)
    assert [tensor._version for tensor in tensors] == [0, 0, 0, 1, 1]


@pytest.mark.gpu
def test_a_graph_keeps_a_workspace_that_only_a_kernel_saw():
    x, w = torch.randn(128, device="cuda"), gp.Weight(torch.randn(128, device="cuda"))
    workspace = [torch.empty_like(x)]

    def function(x):
        planted.kernel("sound").launch(1, planted.THREADS, x, w, workspace[0])
        return planted.add("sound", workspace[0], w)

    step = gp.wrap(function)
    step.capture(x)
    address = workspace.pop().data_ptr()
    bystanders = [torch.zeros_like(x) for _ in range(4096)]
    assert torch.equal(step(x), x + w.data + w.data)
    assert address not in [tensor.data_ptr() for tensor in bystanders]
