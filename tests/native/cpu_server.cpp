#include <thread>

#include "cpu/dispatch.h"
#include "cpu/runtime.h"
#include "serve.h"

using namespace attnfast;

namespace {

// Three threads cut work unevenly, unlike the two or four of most machines.
int32_t thread_count(uint32_t* count) {
  *count = 3;
  return 0;
}

int32_t parallel_for(int64_t begin, int64_t end, int64_t, cpu::ThreadPool::Body body,
                     void* context) {
  std::vector<std::thread> threads;
  for (int64_t at = begin; at < end; ++at) threads.emplace_back(body, at, at + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

int main() {
  cpu::use_thread_pool({parallel_for, thread_count});
  testing::serve(cpu::run);
}
