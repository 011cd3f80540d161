cmake_minimum_required(VERSION 3.24)
project(attnfast_cuda_server LANGUAGES CXX)

set(SANITISERS address,undefined CACHE STRING "What -fsanitize gets")
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1 -g1 -Wall -Wextra -Werror -Wno-unknown-pragmas -fno-strict-aliasing)
# Of two headers with one name the first is taken: a planted fault, then the shim's platform.cuh.
include_directories(${PLANTED} shim ${csrc} ../native)

add_library(simt OBJECT shim/simt.cpp)
target_compile_options(simt PRIVATE -fcf-protection=none) # a shadow stack forbids fibers

set(kernels ${csrc}/cuda/forward.cu ${csrc}/cuda/backward.cu ${csrc}/cuda/low_rank_backward.cu
            ${csrc}/cuda/single_query.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_executable(cuda_server server.cpp ${kernels})
target_compile_options(cuda_server PRIVATE -fsanitize=${SANITISERS} -fno-sanitize-recover=all)
target_link_options(cuda_server PRIVATE -fsanitize=${SANITISERS})
target_link_libraries(cuda_server PRIVATE simt)
