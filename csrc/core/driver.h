// The CUDA driver, opened at first use so that the module imports on a machine without one.
#pragma once

#include <cuda.h>

#include <stdexcept>

namespace graphpdl {

struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void* driver_symbol(const char* name);
void check(CUresult status, const char* call);

// cuda.h renames functions to their current version (cuGraphGetEdges_v2) with macros. The extra
// level of expansion makes the symbol that is looked up match the prototype that is used.
#define GRAPHPDL_QUOTE(name) #name
#define GRAPHPDL_DRIVER(name)                                                               \
  [] {                                                                                      \
    static const auto function =                                                            \
        reinterpret_cast<decltype(&name)>(::graphpdl::driver_symbol(GRAPHPDL_QUOTE(name))); \
    return function;                                                                        \
  }()
#define GRAPHPDL_CALL(name, ...) ::graphpdl::check(GRAPHPDL_DRIVER(name)(__VA_ARGS__), #name)

// Makes a context current for a scope. A thread that torch has not used yet has none.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
};

}  // namespace graphpdl
