# attnfast_add_cuda_kernels(<target>): compiles the CUDA kernels into the target.
set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake cannot say "all from one PTX"
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(FATAL_ERROR "error: nvcc 12.0 or newer is needed, got ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

function(attnfast_add_cuda_kernels target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  string(REGEX MATCHALL "[^ ,;]+" architectures "${ATTNFAST_CUDA_ARCHITECTURES}")
  if(NOT architectures)
    set(architectures 75 80 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND architectures 100 120)
    endif()
  endif()

  # The kernels use nothing newer than sm_80, so one PTX serves every chip from there on, future
  # ones included, and the slow front end runs once for them all.
  set(options -gencode=arch=compute_80,code=compute_80)
  # nvcc itself adds the parentheses that the host compiler would warn about.
  list(APPEND options -Xcompiler=-Wall,-Wextra,-Wno-parentheses)
  foreach(architecture ${architectures})
    if(architecture LESS 80)
      list(APPEND options -gencode=arch=compute_${architecture},code=sm_${architecture})
    else()
      list(APPEND options -gencode=arch=compute_80,code=sm_${architecture})
    endif()
  endforeach()
  set(host_options -Wall -Wextra)
  if(ATTNFAST_WERROR)
    list(APPEND options -Werror=all-warnings -Xcompiler=-Werror)
    list(APPEND host_options -Werror)
  endif()

  target_sources(${target} PRIVATE ${here}/forward.cu ${here}/backward.cu
                                   ${here}/low_rank_backward.cu ${here}/single_query.cu)
  target_include_directories(${target} PRIVATE ${here}/..)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>"
                                           "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")
  # Torch brings a CUDA runtime of its own, perhaps of another version: neither may see the other.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()
