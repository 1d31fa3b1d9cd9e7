#include "driver.h"

#include <dlfcn.h>

#include <string>

namespace graphpdl {

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw DriverError("libcuda.so.1 was not found: install the NVIDIA driver");
  if (void* symbol = dlsym(library, name)) return symbol;
  throw DriverError(std::string("the NVIDIA driver lacks ") + name +
                    ": install one that supports CUDA 13 (580 or later)");
}

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char *name = "an unknown error", *meaning = "no description";
  const char* text = nullptr;
  if (GRAPHPDL_DRIVER(cuGetErrorName)(status, &text) == CUDA_SUCCESS) name = text;
  if (GRAPHPDL_DRIVER(cuGetErrorString)(status, &text) == CUDA_SUCCESS) meaning = text;
  throw DriverError(std::string(call) + " failed with " + name + ": " + meaning);
}

ContextScope::ContextScope(CUcontext context) { GRAPHPDL_CALL(cuCtxPushCurrent, context); }

ContextScope::~ContextScope() {
  CUcontext popped;
  GRAPHPDL_DRIVER(cuCtxPopCurrent)(&popped);
}

}  // namespace graphpdl
