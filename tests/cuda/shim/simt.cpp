// This file is compiled without sanitisers, so that TSan sees only the order that CUDA promises.
#include "simt.h"

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release

namespace simt {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 128 << 10, kMostSharedBytes = 48 << 10;

struct Fiber {
  void* registers[5];  // of __builtin_setjmp: swapcontext would make a system call at every switch
  void* tsan;
  const void* stack;
  size_t stack_bytes;
};

// Where the threads of a warp or a block wait for each other.
struct Meeting {
  unsigned arrived, round;
  Site site;
  // Two of each, because a thread may reach the next round before another has left this one.
  char clocks[2];
  uint32_t values[2][kLanes];
};

struct Thread : Fiber {
  const Meeting* waits_at;
  unsigned round;
  bool done;
};

struct Allocation {
  const void* identity;
  void* memory;
};

Fiber scheduler;
Thread threads[kMostThreads];
Meeting whole_block, warps[kMostThreads / kLanes];
Allocation allocations[16];
size_t allocation_count, shared_bytes;
unsigned thread_count, current_thread, current_block;
const std::function<void()>* current_kernel;
char block_started, block_ended;
char dropped_file[64];
int dropped_line;

[[noreturn]] void fail(const char* what, Site site) {
  std::fprintf(stderr, "SIMT error: %s (%s:%d)\n", what, site.file, site.line);
  std::_Exit(1);
}

void acquire(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}

void release(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

void announce_switch(const Fiber& to, void** fake_stack) {
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(fake_stack, to.stack, to.stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
}

__attribute__((noinline)) void jump(Fiber& to) { __builtin_longjmp(to.registers, 1); }

// `entry` is given for a fiber that has yet to start.
__attribute__((noinline)) void switch_to(Fiber& from, Fiber& to, ucontext_t* entry = nullptr) {
  void* fake_stack = nullptr;
  if (__builtin_setjmp(from.registers) == 0) {
    announce_switch(to, &fake_stack);
    if (entry) setcontext(entry);
    jump(to);
  }
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void thread_main() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  }
  Thread& self = threads[current_thread];
  for (;;) {
    switch_to(self, scheduler);
    acquire(&block_started);
    (*current_kernel)();
    release(&block_ended);
    self.done = true;
  }
}

void start_thread(unsigned index) {
  Thread& thread = threads[current_thread = index];
  ucontext_t entry;
  getcontext(&entry);
  thread.stack = entry.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  thread.stack_bytes = entry.uc_stack.ss_size = kStackBytes;
  makecontext(&entry, thread_main, 0);
  if (__tsan_create_fiber) {
    scheduler.tsan = __tsan_get_current_fiber();
    thread.tsan = __tsan_create_fiber(0);
  }
  switch_to(scheduler, thread, &entry);
}

void shuffle(unsigned* order, unsigned count) {
  static uint64_t state = 1;
  for (unsigned at = 0; at < count; ++at) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    order[at] = at;
    std::swap(order[at], order[(state >> 33) % (at + 1)]);
  }
}

// Runs a warp as far as it can go, so that it gets as far ahead of the others as CUDA allows.
bool run_warp(unsigned warp) {
  unsigned order[kLanes];
  shuffle(order, kLanes);
  bool moved = false;
  for (bool moving = true; std::exchange(moving, false);) {
    for (unsigned lane : order) {
      Thread& thread = threads[current_thread = warp * kLanes + lane];
      if (thread.done || (thread.waits_at && thread.waits_at->round == thread.round)) continue;
      switch_to(scheduler, thread);
      moved = moving = true;
    }
  }
  return moved;
}

void run_block() {
  const unsigned warp_count = thread_count / kLanes;
  for (unsigned at = 0; at < thread_count; ++at) threads[at].done = false;
  release(&block_started);
  for (bool moving = true; std::exchange(moving, false);) {
    unsigned order[kMostThreads / kLanes];
    shuffle(order, warp_count);
    for (unsigned at = 0; at < warp_count; ++at) moving |= run_warp(order[at]);
  }
  for (unsigned at = 0; at < thread_count; ++at) {
    if (!threads[at].done) fail("some threads never arrive", threads[at].waits_at->site);
  }
  acquire(&block_ended);
  while (allocation_count > 0) std::free(allocations[--allocation_count].memory);
  shared_bytes = 0;
}

void meet(Meeting& meeting, unsigned expected, Site site) {
  if (meeting.arrived > 0 && (meeting.site.line != site.line || meeting.site.file != site.file)) {
    fail("threads wait in different places", site);
  }
  Thread& self = threads[current_thread];
  meeting.site = site;
  self.round = meeting.round;
  if (++meeting.arrived == expected) {
    meeting.arrived = 0;
    ++meeting.round;
  }
  self.waits_at = &meeting;
  switch_to(self, scheduler);
  self.waits_at = nullptr;
}

void barrier(Meeting& meeting, unsigned expected, Site site) {
  if (site.line == dropped_line && std::strstr(site.file, dropped_file)) return;
  char* clock = &meeting.clocks[meeting.round % 2];
  release(clock);
  meet(meeting, expected, site);
  acquire(clock);
}

Meeting& own_warp() { return warps[current_thread / kLanes]; }

}  // namespace

void run_grid(unsigned blocks, unsigned count, const std::function<void()>& kernel) {
  for (unsigned at = 0; at < count; ++at) {
    if (!threads[at].stack) start_thread(at);
  }
  thread_count = count;
  current_kernel = &kernel;
  unsigned* order = new unsigned[blocks];
  shuffle(order, blocks);
  for (unsigned at = 0; at < blocks; ++at) {
    current_block = order[at];
    run_block();
  }
  delete[] order;
}

unsigned thread_index() { return current_thread; }
unsigned block_index() { return current_block; }

void block_barrier(Site site) { barrier(whole_block, thread_count, site); }
void warp_barrier(Site site) { barrier(own_warp(), kLanes, site); }

void warp_exchange(uint32_t value, Site site) {
  own_warp().values[own_warp().round % 2][current_thread % kLanes] = value;
  meet(own_warp(), kLanes, site);
}

uint32_t given(int lane) { return own_warp().values[threads[current_thread].round % 2][lane]; }

extern "C" __attribute__((weak)) void AnnotateIgnoreWritesBegin(const char*, int);
extern "C" __attribute__((weak)) void AnnotateIgnoreWritesEnd(const char*, int);

void* shared_memory(const void* identity, size_t bytes) {
  for (size_t at = 0; at < allocation_count; ++at) {
    if (allocations[at].identity == identity) return allocations[at].memory;
  }
  if ((shared_bytes += bytes) > kMostSharedBytes) fail("too much shared memory", {"a block", 0});
  // Whichever thread asks first is not the writer.
  if (AnnotateIgnoreWritesBegin) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  void* memory = std::memset(std::malloc(bytes), 0xff, bytes);
  if (AnnotateIgnoreWritesEnd) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  allocations[allocation_count++] = {identity, memory};
  return memory;
}

void drop_barrier(const std::string& site) {
  dropped_line = 0;
  std::sscanf(site.c_str(), "%63[^:]:%d", dropped_file, &dropped_line);
}

}  // namespace simt
