#include "cpu/runtime.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace attnfast::cpu {
namespace {

// Waking a thread costs about as much as half of this.
constexpr int64_t kElementsPerThread = 32768;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestKept = 0;  // a reused buffer would hide overruns
#else
constexpr size_t kLargestKept = size_t{4} << 20;
#endif

ThreadPool pool{};

struct Free {
  void operator()(void* data) const { std::free(data); }
};

struct Buffer {
  std::unique_ptr<void, Free> data;
  size_t bytes = 0;
};

struct Buffers {
  std::vector<Buffer> all;
  size_t used = 0;
};

thread_local Buffers buffers;

struct Job {
  int64_t count;
  void (*task)(int64_t, const void*);
  const void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
};

void work(int64_t, int64_t, void* context) {
  Job& job = *static_cast<Job*>(context);
  try {
    for (int64_t index = job.next++; index < job.count; index = job.next++) {
      job.task(index, job.context);
    }
  } catch (const std::bad_alloc&) {
    job.out_of_memory = true;
  }
}

}  // namespace

void use_thread_pool(ThreadPool given) { pool = given; }

int64_t threads_for(int64_t elements) {
  uint32_t count = 1;
  if (elements < 2 * kElementsPerThread || pool.thread_count(&count) != 0) return 1;
  return lesser(count, elements / kElementsPerThread);
}

void run_tasks(int64_t count, int64_t threads, void (*task)(int64_t, const void*),
               const void* context) {
  Job job{count, task, context};
  if (threads <= 1 || count <= 1) {
    work(0, 1, &job);
  } else if (pool.parallel_for(0, lesser(threads, count), 1, work, &job) != 0) {
    throw std::runtime_error("torch's thread pool failed to run a kernel");
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

bool same_bytes(const char* first, const char* second, int64_t count) {
  // Most that differ do so at once, and need wake no thread.
  if (std::memcmp(first, second, lesser(count, 256)) != 0) return false;
  const int64_t threads = threads_for(count / 4), share = ceil_div(count, threads);
  std::atomic<bool> same{true};
  for_each_task(threads, threads, [&](int64_t part) {
    const int64_t begin = part * share;
    if (std::memcmp(first + begin, second + begin, lesser(share, count - begin)) != 0) same = false;
  });
  return same;
}

Scratch::Scratch() : first_(buffers.used) {}

Scratch::~Scratch() {
  Buffers& mine = buffers;
  while (mine.used > first_) {
    Buffer& buffer = mine.all[--mine.used];
    if (buffer.bytes > kLargestKept) buffer = Buffer{};
  }
}

void* Scratch::take_bytes(size_t bytes) {
  Buffers& mine = buffers;
  if (mine.used == mine.all.size()) mine.all.emplace_back();
  Buffer& buffer = mine.all[mine.used];
  if (buffer.bytes < bytes) {
    buffer = Buffer{};
    void* data = nullptr;
    if (posix_memalign(&data, 64, bytes) != 0) throw std::bad_alloc();
    buffer.data.reset(data);
    buffer.bytes = bytes;
  }
  ++mine.used;
  return buffer.data.get();
}

}  // namespace attnfast::cpu
