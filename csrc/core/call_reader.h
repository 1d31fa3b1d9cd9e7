// Splits an op's arguments into their addresses and a key, which holds all else about them.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "layouts.h"

namespace graphpdl {

class [[gnu::visibility("hidden")]] CallReader {  // As pybind11's own classes are.
 public:
  // Only exactly these classes are read, since a subclass may answer in its own way.
  CallReader(pybind11::capsule exchange, pybind11::tuple tensor_types, pybind11::type weight_type)
      : exchange_(exchange),
        table_(exchange.get_pointer<const ExchangeTable>()),
        tensor_types_(tensor_types),
        weight_type_(weight_type) {}

  // The key and the list of addresses, or None if an argument is of a kind that no key describes.
  pybind11::object read(const pybind11::tuple& args, const pybind11::dict& kwargs) const {
    if (!table_->can_describe()) return pybind11::none();
    Call call;
    call.key.reserve(128);
    call.key.push_back(args.size());
    for (pybind11::handle value : args)
      if (!add(call, value)) return pybind11::none();
    for (auto [name, value] : kwargs)
      if (!add(call, name) || !add(call, value)) return pybind11::none();
    pybind11::list addresses;
    for (int64_t address : call.addresses) addresses.append(address);
    return pybind11::make_tuple(as_bytes(call.key), addresses);
  }

 private:
  // Starts each argument's words, and says how many follow, so that no two calls share a key.
  enum Kind : int64_t { kNone, kBool, kInt, kFloat, kText, kTensor, kWeight };
  static constexpr int64_t kAlignment = 16;  // The most that a kernel asks of an address.

  struct Call {
    std::vector<int64_t> key, addresses;
  };

  bool add(Call& call, pybind11::handle value) const {
    PyObject* const object = value.ptr();
    const pybind11::handle type = pybind11::type::handle_of(value);
    for (pybind11::handle tensor_type : tensor_types_)
      if (type.is(tensor_type)) return add_tensor(call, object);
    if (type.is(weight_type_)) return add_weight(call, value);
    if (PyUnicode_CheckExact(object)) return add_text(call, object);
    if (value.is_none()) {
      call.key.push_back(kNone);
    } else if (PyBool_Check(object)) {
      call.key.insert(call.key.end(), {kBool, object == Py_True});
    } else if (PyLong_CheckExact(object)) {
      int overflow;
      call.key.insert(call.key.end(), {kInt, PyLong_AsLongLongAndOverflow(object, &overflow)});
      return !overflow;
    } else if (PyFloat_CheckExact(object)) {
      const double number = PyFloat_AS_DOUBLE(object);
      call.key.insert(call.key.end(), {kFloat, 0});
      std::memcpy(&call.key.back(), &number, sizeof number);
    } else {
      return false;
    }
    return true;
  }

  // Of its address the key has the alignment, and which earlier tensor has the same one.
  bool add_tensor(Call& call, PyObject* tensor) const {
    TensorView view;
    if (!table_->view(tensor, view) || !view.data) return false;
    const int64_t address = view.address();
    const auto& earlier = call.addresses;
    const int64_t twin = std::find(earlier.begin(), earlier.end(), address) - earlier.begin();
    call.addresses.push_back(address);
    call.key.insert(call.key.end(), {kTensor, address % kAlignment, twin});
    view.append_layout(call.key);
    return true;
  }

  bool add_weight(Call& call, pybind11::handle weight) const {
    const pybind11::tuple tensors = weight.attr(tensors_name_);
    const pybind11::object format = weight.attr(format_name_);
    call.key.insert(call.key.end(), {kWeight, static_cast<int64_t>(tensors.size())});
    for (pybind11::handle tensor : tensors)
      if (!add(call, tensor)) return false;
    return add(call, format);
  }

  static bool add_text(Call& call, PyObject* text) {
    if (!PyUnicode_IS_COMPACT_ASCII(text)) return false;
    const int64_t length = PyUnicode_GET_LENGTH(text);
    call.key.insert(call.key.end(), {kText, length});
    const size_t start = call.key.size();
    call.key.resize(start + (length + 7) / 8);
    std::memcpy(call.key.data() + start, PyUnicode_DATA(text), length);
    return true;
  }

  pybind11::capsule exchange_;
  const ExchangeTable* table_;
  pybind11::tuple tensor_types_;
  pybind11::type weight_type_;
  pybind11::object tensors_name_ = interned("_tensors"), format_name_ = interned("_format");

  static pybind11::object interned(const char* name) {
    return pybind11::reinterpret_steal<pybind11::object>(PyUnicode_InternFromString(name));
  }
};

}  // namespace graphpdl
