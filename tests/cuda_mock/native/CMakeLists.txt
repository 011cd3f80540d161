cmake_minimum_required(VERSION 3.24)
project(attnfast_cuda_mock LANGUAGES CXX CUDA) # the second only finds the runtime's headers

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc)
set(shim ${CMAKE_CURRENT_SOURCE_DIR}/../../cuda/shim)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-O1 -Wall -Wextra -Werror)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
# CUPTI comes with torch, and not with every nvcc.
find_path(cupti cupti_activity.h REQUIRED
          HINTS ${Python_SITELIB}/nvidia/cu13/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# It has the driver's name, under which Triton and torch look for that.
add_library(cuda SHARED runtime.cpp driver.cpp libraries.cpp cupti.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
target_include_directories(cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
                                       PRIVATE ${cupti})

# attnfast._cuda holds its own runtime, which nothing can replace. This one launches on the mock.
find_package(pybind11 CONFIG REQUIRED)
file(GLOB kernels ${csrc}/cuda/*.cu)
# Their symbols are visible, so that the log can name them.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fvisibility=default)
pybind11_add_module(_cuda NO_EXTRAS ${csrc}/cuda/bindings.cpp ${kernels} ${shim}/simt.cpp
                    host_kernels.cpp)
target_include_directories(_cuda PRIVATE ${shim} ${csrc})
target_compile_options(_cuda PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing -fcf-protection=none
                                     -fno-semantic-interposition)
target_link_options(_cuda PRIVATE LINKER:-Bsymbolic)
target_link_libraries(_cuda PRIVATE cuda)
