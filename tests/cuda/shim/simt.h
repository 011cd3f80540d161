// Runs CUDA blocks on the host: each thread is a fiber, which yields at barriers and shuffles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace simt {

constexpr int kLanes = 32;

struct Site {
  const char* file;
  int line;
};

// Blocks, and the threads of each, run in a new random order at every launch.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

struct Launch {
  const void *kernel, *arguments;
  size_t argument_bytes;
  std::function<void()> run;  // which has its own copy of the arguments
};

// The program that links the kernels defines these two. The first returns an error of CUDA's, or 0.
int enqueue(const void* stream, const Launch& launch);
int& current_device();

unsigned thread_index();
unsigned block_index();

// These two order memory. Threads that do not all meet at one site end the process.
void block_barrier(Site site);
void warp_barrier(Site site);

// Returns once the whole warp has given a value, and orders no memory. `given` then reads them.
void warp_exchange(uint32_t value, Site site);
uint32_t given(int lane);

// The block's allocation for `identity`: all bytes 0xff at first, which is NaN, -1 and no bool.
void* shared_memory(const void* identity, size_t bytes);

// Plants a fault: the barrier at "file:line" does nothing from now on. An empty site mends it.
void drop_barrier(const std::string& site);

}  // namespace simt
