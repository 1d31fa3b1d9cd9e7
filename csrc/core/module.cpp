// Python bindings. Driver handles cross the boundary as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "call_reader.h"
#include "driver.h"
#include "graph.h"
#include "launch.h"
#include "layouts.h"
#include "snapshot.h"

namespace py = pybind11;
using namespace graphpdl;
using namespace pybind11::literals;

namespace {

template <class Handle>
Handle as(uintptr_t value) {
  return reinterpret_cast<Handle>(value);
}

Launch make_launch(uintptr_t context, uintptr_t function, Extent grid, Extent block,
                   unsigned shared_bytes, std::optional<Extent> cluster, bool cooperative,
                   bool may_start_early, std::vector<std::string> arguments,
                   const std::vector<std::tuple<size_t, size_t, bool>>& slots) {
  Launch request{as<CUcontext>(context),
                 as<CUfunction>(function),
                 grid,
                 block,
                 shared_bytes,
                 cluster,
                 cooperative,
                 may_start_early,
                 std::move(arguments),
                 {}};
  for (const auto& [parameter, address, is_tensor_map] : slots)
    request.slots.push_back({parameter, address, is_tensor_map});
  return request;
}

uintptr_t launch_on(const Launch& request, uintptr_t stream) {
  return reinterpret_cast<uintptr_t>(launch(request, as<CUstream>(stream)));
}

void relaunch_on(const Launch& request, uintptr_t stream, const std::vector<uintptr_t>& addresses) {
  relaunch(request, as<CUstream>(stream), addresses);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_exception<DriverError>(module, "DriverError",
                                      py::module_::import("graphpdl.errors").attr("DeviceError"));

  module.def("exchange_pdl", &exchange_pdl);
  module.def("get_pdl", &get_pdl);
  module.def("sm_limit", [](uintptr_t stream) { return sm_limit(as<CUstream>(stream)); });

  py::class_<Launch>(module, "Launch")
      .def(py::init(&make_launch))
      .def("launch", &launch_on, py::call_guard<py::gil_scoped_release>())
      .def("relaunch", &relaunch_on, py::call_guard<py::gil_scoped_release>());
  py::class_<CallReader>(module, "CallReader")
      .def(py::init<py::capsule, py::tuple, py::type>())
      .def("read", &CallReader::read);

  py::class_<Node>(module, "Node")
      .def_readonly("handle", &Node::handle)
      .def_readonly("kind", &Node::kind)
      .def_readonly("symbol", &Node::symbol)
      .def_readonly("grid", &Node::grid)
      .def_readonly("block", &Node::block)
      .def_readonly("shared_bytes", &Node::shared_bytes)
      .def_property_readonly("parameters", [](const Node& node) {
        return std::vector<py::bytes>(node.parameters.begin(), node.parameters.end());
      });
  py::class_<Edge>(module, "Edge")
      .def(py::init<uintptr_t, uintptr_t, bool>(), "source"_a, "target"_a, "programmatic"_a)
      .def_readonly("source", &Edge::source)
      .def_readonly("target", &Edge::target)
      .def_readonly("programmatic", &Edge::programmatic);

  module.def("read_nodes", [](uintptr_t graph) { return read_nodes(as<CUgraph>(graph)); });
  module.def("read_edges", [](uintptr_t graph) { return read_edges(as<CUgraph>(graph)); });
  module.def("count_captured",
             [](uintptr_t stream) { return count_captured(as<CUstream>(stream)); });
  module.def("retype_edges", [](uintptr_t graph, const std::vector<Edge>& wanted) {
    retype_edges(as<CUgraph>(graph), wanted);
  });

  module.def("same_members", &same_members);
  module.def("same_sizes", &same_sizes);
  module.def("layouts", &layouts);
}
