# attnfast_cpu_kernels(<target>): a library of the CPU kernels, free of Python, with one build for
# each instruction set. The tests also link it into programs of their own.
include(CheckCXXSourceCompiles)

function(attnfast_cpu_kernels target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # Without contraction, a multiply-add is fused exactly where the source says so.
  set(options -Wall -Wextra -ffp-contract=off $<$<BOOL:${ATTNFAST_WERROR}>:-Werror>)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" ATTNFAST_ASSEMBLES_AMX)
  list(APPEND options $<$<BOOL:${ATTNFAST_ASSEMBLES_AMX}>:-DATTNFAST_ASSEMBLES_AMX>)
  add_library(${target} STATIC ${here}/dispatch.cpp ${here}/runtime.cpp
                               ${here}/decoding/call.cpp ${here}/decoding/advance.cpp
                               ${here}/decoding/constraints.cpp ${here}/decoding/gather.cpp
                               ${here}/program/strided.cpp ${here}/program/program.cpp
                               ${here}/program/comparison.cpp
                               ${here}/search/search.cpp ${here}/search/loop.cpp)
  find_package(Threads REQUIRED)
  target_link_libraries(${target} PUBLIC Threads::Threads)
  target_include_directories(${target} PUBLIC ${here}/..)
  target_compile_options(${target} PUBLIC ${options})

  set(avx2_options -mavx2 -mfma -mf16c)
  # GCC 12 warns about the undefined vector inside its own AVX-512 intrinsics.
  set(avx512_options ${avx2_options} -mavx512f -mavx512bw -Wno-uninitialized
                     $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(builds baseline)
  if(ATTNFAST_EMULATE_AVX512)
    set(builds avx512)
    set(avx512_options ${avx2_options} -Wno-psabi)
    target_compile_definitions(${target} PRIVATE ATTNFAST_EMULATE_AVX512)
    list(APPEND avx512_options -DATTNFAST_EMULATE_AVX512)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND builds avx2 avx512)
  endif()

  foreach(build ${builds})
    add_library(${target}_${build} OBJECT ${here}/kernels.cpp ${here}/decoding/kernels.cpp)
    target_include_directories(${target}_${build} PRIVATE ${here}/..)
    target_compile_definitions(${target}_${build} PRIVATE ATTNFAST_ISA=${build})
    target_compile_options(${target}_${build} PRIVATE ${options} ${${build}_options})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${build}>)
  endforeach()
endfunction()
