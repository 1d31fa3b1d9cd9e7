// Where tensors lie in memory, read through DLPack's C exchange table. It makes no Python object
// for a tensor, and so takes a fraction of the time of `data_ptr()`, `shape` and `stride()`.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace graphpdl {

// The parts of DLPack's ABI, major version 1, that are read here: DLTensor and DLPackExchangeAPI.
struct TensorView {
  char* data;
  int64_t device;
  int32_t dimensions;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  int64_t address() const { return reinterpret_cast<int64_t>(data) + byte_offset; }

  void append_layout(std::vector<int64_t>& words) const {
    words.insert(words.end(), {device, dtype, dimensions});
    words.insert(words.end(), shape, shape + dimensions);
    words.insert(words.end(), strides, strides + dimensions);
  }
};

struct ExchangeTable {
  uint32_t major, minor;
  const void* unused[4];
  int (*describe)(void* tensor, TensorView* view);  // Sets a Python error unless it returns 0.

  bool can_describe() const { return major == 1 && describe; }

  bool view(PyObject* tensor, TensorView& found) const {
    if (describe(tensor, &found) == 0) return true;
    PyErr_Clear();
    return false;
  }
};

inline pybind11::bytes as_bytes(const std::vector<int64_t>& words) {
  return pybind11::bytes(reinterpret_cast<const char*>(words.data()), 8 * words.size());
}

// Bytes that differ if any address, device, dtype, shape or stride does. None if DLPack cannot
// describe one of the tensors, whose class must be the one that gave `exchange`.
inline pybind11::object layouts(const pybind11::capsule& exchange, const pybind11::tuple& tensors) {
  const auto* table = exchange.get_pointer<const ExchangeTable>();
  if (!table->can_describe()) return pybind11::none();
  std::vector<int64_t> words;
  words.reserve(8 * tensors.size());
  for (pybind11::handle tensor : tensors) {
    TensorView view;
    if (!table->view(tensor.ptr(), view)) return pybind11::none();
    words.push_back(view.address());
    view.append_layout(words);
  }
  return as_bytes(words);
}

}  // namespace graphpdl
