// Threads and scratch memory. Compiled once, for the baseline instruction set.
#pragma once

#include "common/problem.h"

namespace attnfast::cpu {

// The signatures of torch_parallel_for and torch_get_num_threads. Both return 0 on success.
struct ThreadPool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body body, void* context);
  int32_t (*thread_count)(uint32_t* count);
};

void use_thread_pool(ThreadPool pool);

// How many threads this many elements of work repay.
int64_t threads_for(int64_t elements);

// Threads take tasks as they become free, so no result may depend on which thread ran a task.
void run_tasks(int64_t count, int64_t threads, void (*task)(int64_t, const void*),
               const void* context);

template <typename Task>
void for_each_task(int64_t count, int64_t threads, const Task& task) {
  const auto call = [](int64_t index, const void* context) {
    (*static_cast<const Task*>(context))(index);
  };
  run_tasks(count, threads, call, &task);
}

// Runs lead(context) on this thread while the pool's others wait for its `run_tasks`. They spin, so
// handing them a task costs a fraction of what waking them would.
void run_with_team(void (*lead)(const void*), const void* context);

template <typename Lead>
void with_team(const Lead& lead) {
  run_with_team([](const void* context) { (*static_cast<const Lead*>(context))(); }, &lead);
}

// As `run_with_team`, on up to this many threads that are our own and not torch's. They serve one
// caller at a time, so another runs alone, and a forked process starts its own.
void run_with_own_team(int64_t threads, void (*lead)(const void*), const void* context);

template <typename Lead>
void with_own_team(int64_t threads, const Lead& lead) {
  const auto call = [](const void* context) { (*static_cast<const Lead*>(context))(); };
  run_with_own_team(threads, call, &lead);
}

// Uninitialised, 64-byte aligned buffers that last as long as this object. Each thread keeps its
// small ones for the next call.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <typename T>
  ATTNFAST_INLINE T* take(int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

 private:
  void* take_bytes(size_t bytes);
  size_t first_;
};

}  // namespace attnfast::cpu
