cmake_minimum_required(VERSION 3.18)
project(graphpdl LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# cuda.h comes from the nvidia-cuda-runtime wheel, so building needs no CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import nvidia; print(';'.join(p + '/cu13/include' for p in nvidia.__path__), end='')"
  OUTPUT_VARIABLE wheel_includes)
find_path(CUDA_HEADERS cuda.h PATHS ${wheel_includes} NO_DEFAULT_PATH REQUIRED)

pybind11_add_module(_core NO_EXTRAS csrc/core/driver.cpp csrc/core/launch.cpp csrc/core/graph.cpp
                    csrc/core/module.cpp)
target_include_directories(_core SYSTEM PRIVATE "${CUDA_HEADERS}")
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _core DESTINATION graphpdl)
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY csrc/kernels configs DESTINATION graphpdl/_shipped)
endif()
