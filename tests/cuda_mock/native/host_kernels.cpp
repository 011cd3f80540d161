// Launches the host build of the CUDA kernels (tests/cuda/shim/) in the mock's streams.
#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "machine.h"
#include "simt.h"

int& simt::current_device() { return mock::current_device(); }

int simt::enqueue(const void* stream, const Launch& launch) {
  Dl_info symbol{};
  dladdr(launch.kernel, &symbol);
  // Any word of the arguments may be an address. The mock knows which are.
  mock::Addresses words(launch.argument_bytes / sizeof(void*));
  std::memcpy(words.data(), launch.arguments, words.size() * sizeof(void*));
  const std::string name = symbol.dli_sname ? symbol.dli_sname : "attnfast";
  return mock::enqueue(stream, "kernel " + name, words, [run = launch.run] {
    static std::mutex fibers;  // the shim has one set
    const std::lock_guard lock(fibers);
    return run(), 0;
  });
}
