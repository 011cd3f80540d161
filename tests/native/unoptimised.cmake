# A CMAKE_TOOLCHAIN_FILE for tests of the way to a build. The install has checked the optimised code.
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG" CACHE STRING "")
