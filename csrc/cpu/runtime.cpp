#include "cpu/runtime.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace attnfast::cpu {
namespace {

// Waking a thread costs about as much as half of this.
constexpr int64_t kElementsPerThread = 32768;
// A member of a team is awake already, but its results must travel from its cache.
constexpr int64_t kElementsPerMember = 32768;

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

// Each thread starts on its own run of the tasks, and then helps with the others'. So it meets the
// same rows in every call, and seldom writes beside another thread.
struct Job {
  static constexpr int64_t kMostRuns = 16;
  struct alignas(64) Run {
    std::atomic<int64_t> taken{0};
  };

  int64_t count, runs;
  void (*task)(int64_t, const void*);
  const void* context;
  std::atomic<bool> out_of_memory{false};
  Run run[kMostRuns]{};
};

void work(int64_t thread, int64_t, void* context) {
  Job& job = *static_cast<Job*>(context);
  try {
    for (int64_t turn = 0; turn < job.runs; ++turn) {
      const int64_t own = (thread + turn) % job.runs;
      const int64_t first = job.count * own / job.runs, end = job.count * (own + 1) / job.runs;
      const int64_t most = ceil_div(end - first, 16);  // short tasks are not worth a claim each
      for (int64_t at; (at = first + job.run[own].taken.fetch_add(most)) < end;) {
        for (int64_t index = at; index < lesser(at + most, end); ++index) {
          job.task(index, job.context);
        }
      }
    }
  } catch (const std::bad_alloc&) {
    job.out_of_memory = true;
  }
}

template <typename Condition>
void spin_until(const Condition& holds) {
  // Then it yields, in case the thread that it waits for has no core.
  constexpr int kSpins = 2000;
  for (int spins = 0; !holds(); spins += spins < kSpins) {
    if (spins == kSpins) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
}

// The leader waits only for tasks that were claimed, so a member may come late, or never.
class Team {
 public:
  explicit Team(int64_t size) : size(size) {}

  void run(int64_t count, void (*task)(int64_t, const void*), const void* context) {
    count_ = count, task_ = task, context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    // The leader always takes the first, and so meets the same weights at every step.
    unclaimed_.store(count - 1, std::memory_order_release);
    run_task(0);
    run_unclaimed();
    spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    if (out_of_memory_) throw std::bad_alloc();
  }

  void serve() {
    for (;;) {
      spin_until([&] { return unclaimed_.load(std::memory_order_relaxed) != 0; });
      if (unclaimed_.load(std::memory_order_relaxed) == kDismissed) return;
      run_unclaimed();
    }
  }

  void dismiss() { unclaimed_ = kDismissed; }

  const int64_t size;

 private:
  static constexpr int64_t kDismissed = -1;

  // The job is read only after a claim, which keeps it from ending.
  void run_unclaimed() {
    for (int64_t left = unclaimed_.load(std::memory_order_relaxed); left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      run_task(count_ - left);
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  void run_task(int64_t index) {
    try {
      task_(index, context_);
    } catch (const std::bad_alloc&) {
      out_of_memory_ = true;
    }
    unfinished_.fetch_sub(1, std::memory_order_release);
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  int64_t count_ = 0;
  void (*task_)(int64_t, const void*) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<bool> out_of_memory_{false};
};

// The team that this thread leads, unless it is inside one of that team's tasks.
thread_local Team* led = nullptr;

struct Leading {
  explicit Leading(Team* team) : before(led) { led = team; }
  ~Leading() { led = before; }
  Team* const before;
};

// Within a team, nothing asks a pool for more threads.
thread_local bool is_in_team = false;

void serve(Team& team) {
  is_in_team = true;
  team.serve();
  is_in_team = false;
}

std::exception_ptr lead_and_dismiss(Team& team, void (*lead)(const void*), const void* context) {
  std::exception_ptr error;
  is_in_team = true;
  try {
    const Leading leading(&team);
    lead(context);
  } catch (...) {
    error = std::current_exception();
  }
  is_in_team = false;
  team.dismiss();
  return error;
}

// Threads that sleep until a team needs them. It is never freed, since they outlive `main`.
class OwnPool {
 public:
  // A fork copies neither the threads nor a usable mutex.
  static OwnPool& of_this_process() {
    static std::atomic<OwnPool*> current{nullptr};
    OwnPool* pool = current.load();
    if (pool && pool->process_ == getpid()) return *pool;
    auto fresh = std::make_unique<OwnPool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  std::exception_ptr run(int64_t threads, void (*lead)(const void*), const void* context) {
    // With several callers the cores are busy, and a spinning member would only slow them.
    Team team(callers_++ == 0 ? threads : 1);
    if (team.size > 1) invite(team);
    const std::exception_ptr error = lead_and_dismiss(team, lead, context);
    if (team.size > 1) {
      std::unique_lock lock(mutex_);
      invitations_ = 0;
      lock.unlock();
      spin_until([&] { return members_.load() == 0; });
    }
    --callers_;
    return error;
  }

 private:
  void invite(Team& team) {
    const std::lock_guard lock(mutex_);
    try {
      for (; threads_ < team.size - 1; ++threads_) std::thread([this] { wait(); }).detach();
    } catch (const std::system_error&) {  // the leader does the work of those that are missing
    }
    team_ = &team, invitations_ = team.size - 1;
    invited_.notify_all();
  }

  [[noreturn]] void wait() {
    for (;;) {
      // A caller's next search often follows at once, and waking up takes a good part of one.
      const auto deadline = std::chrono::steady_clock::now() + kWakefulness;
      spin_until([&] {
        return invitations_ > 0 || callers_ > 1 || std::chrono::steady_clock::now() > deadline;
      });
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [&] { return invitations_ > 0; });
      --invitations_, ++members_;
      Team& team = *team_;
      lock.unlock();
      serve(team);
      --members_;
    }
  }

  static constexpr std::chrono::microseconds kWakefulness{1000};

  const pid_t process_ = getpid();
  std::atomic<int64_t> callers_{0}, members_{0};
  std::mutex mutex_;  // to change any of those below
  std::condition_variable invited_;
  Team* team_ = nullptr;
  int64_t threads_ = 0;
  std::atomic<int64_t> invitations_{0};
};

void run_in_pool(int64_t threads, ThreadPool::Body body, void* context) {
  if (pool.parallel_for(0, threads, 1, body, context) != 0) {
    throw std::runtime_error("torch's thread pool failed to run a kernel");
  }
}

}  // namespace

void use_thread_pool(ThreadPool given) { pool = given; }

int64_t threads_for(int64_t elements) {
  if (led) return greater(1, lesser(led->size, elements / kElementsPerMember));
  uint32_t count = 1;
  if (is_in_team || elements < 2 * kElementsPerThread || pool.thread_count(&count) != 0) return 1;
  return lesser(count, elements / kElementsPerThread);
}

void run_tasks(int64_t count, int64_t threads, void (*task)(int64_t, const void*),
               const void* context) {
  if (threads <= 1 || count <= 1 || (is_in_team && !led)) {
    for (int64_t index = 0; index < count; ++index) task(index, context);
  } else if (led) {
    const Leading paused(nullptr);
    paused.before->run(count, task, context);
  } else {
    threads = lesser(threads, count);
    Job job{count, lesser(threads, Job::kMostRuns), task, context};
    run_in_pool(threads, work, &job);
    if (job.out_of_memory) throw std::bad_alloc();
  }
}

void run_with_team(void (*lead)(const void*), const void* context) {
  uint32_t size = 1;
  if (is_in_team || pool.thread_count(&size) != 0 || size <= 1) return lead(context);
  struct Shared {
    Team team;
    void (*lead)(const void*);
    const void* context;
    std::exception_ptr error;
  } shared{Team(size), lead, context, nullptr};
  const auto join = [](int64_t first, int64_t, void* given) {
    Shared& s = *static_cast<Shared*>(given);
    if (first > 0) return serve(s.team);
    s.error = lead_and_dismiss(s.team, s.lead, s.context);
  };
  run_in_pool(size, join, &shared);
  if (shared.error) std::rethrow_exception(shared.error);
}

void run_with_own_team(int64_t threads, void (*lead)(const void*), const void* context) {
  const std::exception_ptr error = OwnPool::of_this_process().run(threads, lead, context);
  if (error) std::rethrow_exception(error);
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
