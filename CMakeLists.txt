cmake_minimum_required(VERSION 3.24)
project(attnfast LANGUAGES CXX)

option(ATTNFAST_WERROR "Treat compiler warnings as errors" OFF)
# One module to a build folder, so that a broken CUDA toolkit cannot cost the CPU kernels.
set(ATTNFAST_MODULE _cpu CACHE STRING "The module to build: _cpu or _cuda")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(ATTNFAST_MODULE STREQUAL "_cuda")
  include(csrc/cuda/kernels.cmake)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/bindings.cpp)
  attnfast_add_cuda_kernels(_cuda)
else()
  include(csrc/cpu/kernels.cmake)
  attnfast_cpu_kernels(cpu_kernels)
  # NO_EXTRAS: link-time optimisation could move code between the instruction sets.
  pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/bindings.cpp csrc/cpu/search/bindings.cpp)
  target_link_libraries(_cpu PRIVATE cpu_kernels)
endif()
