cmake_minimum_required(VERSION 3.24)
project(attnfast_cuda_mock LANGUAGES CXX)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc)
set(CMAKE_CXX_STANDARD 17)
include(${csrc}/cuda/kernels.cmake)

# It has the driver's name, under which Triton and torch look for that.
add_library(cuda SHARED runtime.cpp driver.cpp libraries.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
target_compile_options(cuda PRIVATE -O2 -Wall -Wextra -Werror)
target_include_directories(cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# attnfast._cuda holds its own runtime, which nothing can replace. This one is linked to the mock,
# and has only the host's code.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(ATTNFAST_CUDA_ARCHITECTURES 90)
pybind11_add_module(_cuda NO_EXTRAS ${csrc}/cuda/bindings.cpp)
attnfast_add_cuda_kernels(_cuda)
target_compile_options(_cuda PRIVATE -O1 $<$<COMPILE_LANGUAGE:CUDA>:-fdevice-syntax-only>)
target_link_libraries(_cuda PRIVATE cuda)
