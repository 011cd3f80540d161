// CUPTI's activity API, as far as Kineto needs it.
#include <cupti_activity.h>
#include <cupti_version.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "activity.h"

namespace {

// A record's room. Each Kineto reads its own version of a struct, and later ones only add fields.
constexpr size_t kSlot = 320;

uint64_t nanoseconds() { return std::chrono::system_clock::now().time_since_epoch().count(); }

std::atomic<uint64_t> timeline, duration = 2000;
std::atomic<CUpti_TimestampCallbackFunc> now = nanoseconds;
std::atomic<double> ticks_per_nanosecond = 1;
std::atomic<uint32_t> correlations;
thread_local mock::Call* current;
thread_local std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> external_ids;

std::mutex mutex;  // for the rest
CUpti_BuffersCallbackRequestFunc request;
CUpti_BuffersCallbackCompleteFunc complete;
uint8_t* buffer;
size_t capacity, filled;

uint64_t bit_of(CUpti_ActivityKind kind) { return kind < 64 ? uint64_t{1} << kind : 0; }

void flush() {
  if (buffer) complete(nullptr, 0, std::exchange(buffer, nullptr), capacity, filled);
}

template <typename Record>
void emit(const Record& record) {
  static_assert(sizeof record <= kSlot);
  if (!request || !(mock::traced_kinds & bit_of(record.kind))) return;
  if (filled + kSlot > capacity) flush();
  if (size_t most_records; !buffer) filled = 0, request(&buffer, &capacity, &most_records);
  if (!buffer) return;
  std::memcpy(std::memset(buffer + filled, 0, kSlot), &record, sizeof record);
  filled += kSlot;
}

// Torch's clock counts the processor's cycles.
double measure_clock() {
  const auto read_both = [] {
    for (;;) {  // until nothing comes between them
      const uint64_t before = nanoseconds(), ticks = now.load()();
      if (nanoseconds() - before < 5000) return std::pair(ticks, before);
    }
  };
  const auto first = read_both();
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const auto last = read_both();
  return 1.0 * (last.first - first.first) / (last.second - first.second);
}

}  // namespace

namespace mock {

uint64_t end_of_work() { return timeline; }

void Call::begin() {
  if (current) return;
  current = this, correlation_ = ++correlations, start_ = now.load()();
  const std::lock_guard lock(mutex);
  // Torch 2.11 reads the buffers in any order, and loses the link of a call that spans two.
  if (filled + 1000 * kSlot > capacity) flush();
  for (const auto& [kind, ids] : external_ids) {
    if (ids.empty()) continue;
    emit(CUpti_ActivityExternalCorrelation{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind,
                                           ids.back(), correlation_, 0});
  }
}

void Call::end() {
  current = nullptr;
  while (now.load()() < waits_until) std::this_thread::yield();  // a real driver spins too
  CUpti_ActivityAPI call{};
  call.kind = is_drivers_ ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
  call.cbid = function_, call.correlationId = correlation_;
  call.start = start_, call.end = now.load()();
  call.processId = getpid(), call.threadId = pthread_self();
  const std::lock_guard lock(mutex);
  emit(call);
}

void Call::start(const std::string& work, int device, int stream) {
  if (!current || work.starts_with("replay ")) return;  // a graph's launches come one by one
  // A profile of the CPU alone asks for the calls too.
  if (!(traced_kinds & bit_of(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL))) return;
  const std::lock_guard lock(mutex);
  const auto run = [&](auto record, CUpti_ActivityKind kind) {
    record.kind = kind, record.correlationId = current->correlation_;
    record.deviceId = device, record.contextId = 1 + device, record.streamId = stream;
    record.start = std::max(now.load()(), end_of_work());
    record.end = timeline = record.start + static_cast<uint64_t>(duration * ticks_per_nanosecond);
    emit(record);
  };
  const bool up = work == "upload -", down = work == "download -";
  if (up || down || work == "kernel copy") {
    const auto host = current->is_pageable ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
                                           : CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
    CUpti_ActivityMemcpy5 copy{};
    copy.copyKind = up     ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : down ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                           : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    copy.srcKind = up ? host : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    copy.dstKind = down ? host : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    run(copy, CUPTI_ACTIVITY_KIND_MEMCPY);
  } else if (work == "kernel memset") {
    CUpti_ActivityMemset4 fill{};
    fill.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    run(fill, CUPTI_ACTIVITY_KIND_MEMSET);
  } else {
    static std::set<std::string> names;  // a record only points to its name
    CUpti_ActivityKernel9 kernel{};
    kernel.name = names.insert(work.substr(work.find(' ') + 1)).first->c_str();
    // Kineto divides by these.
    kernel.gridX = kernel.gridY = kernel.gridZ = kernel.blockX = kernel.blockY = kernel.blockZ = 1;
    run(kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  }
}

}  // namespace mock

extern "C" {

long mock_swap_duration(long nanoseconds) { return duration.exchange(nanoseconds); }

// The real library cannot even answer these, since it first looks for a real driver.
CUptiResult cuptiGetVersion(uint32_t* version) {
  return *version = CUPTI_API_VERSION, CUPTI_SUCCESS;
}
CUptiResult cuptiGetResultString(CUptiResult, const char** text) {
  return *text = "refused by the mock", CUPTI_SUCCESS;
}
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t function,
                                 const char** name) {
#define NAME(API, id)                                                                     \
  if (domain == CUPTI_CB_DOMAIN_##API##_API && function == CUPTI_##API##_TRACE_CBID_##id) \
  return *name = #id, CUPTI_SUCCESS
  NAME(DRIVER, cuLaunchKernelEx);
  NAME(RUNTIME, cudaDeviceSynchronize_v3020);
  NAME(RUNTIME, cudaEventSynchronize_v3020);
  NAME(RUNTIME, cudaGraphLaunch_v10000);
  NAME(RUNTIME, cudaLaunchKernel_v7000);
  NAME(RUNTIME, cudaLaunchKernelExC_v11060);
  NAME(RUNTIME, cudaMemcpyAsync_v3020);
  NAME(RUNTIME, cudaMemsetAsync_v3020);
  NAME(RUNTIME, cudaStreamSynchronize_v3020);
  return CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  return mock::traced_kinds |= bit_of(kind), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (!(mock::traced_kinds &= ~bit_of(kind)))
    timeline = 0;  // the next profile finds the device idle
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  if (now.exchange(clock) != clock) ticks_per_nanosecond = measure_clock();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
  const std::lock_guard lock(mutex);
  return request = requested, complete = completed, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  const std::lock_guard lock(mutex);
  return flush(), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* records, size_t bytes, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + kSlot : records;
  if (next >= records + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
  return external_ids[kind].push_back(id), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                  uint64_t* last) {
  std::vector<uint64_t>& ids = external_ids[kind];
  if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  if (last) *last = ids.back();
  return ids.pop_back(), CUPTI_SUCCESS;
}
}
