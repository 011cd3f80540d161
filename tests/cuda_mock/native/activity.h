// What the mock tells a profiler. All device work takes turns on one invented timeline.
#pragma once

#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace mock {

inline std::atomic<uint64_t> traced_kinds;  // a bit for each kind of CUPTI's records
inline bool is_traced() { return traced_kinds != 0; }
// When the work so far will be done, on the profiler's clock.
uint64_t end_of_work();

// A call of CUDA's, for as long as this lives. One within another counts as part of that.
class Call {
 public:
  explicit Call(CUpti_runtime_api_trace_cbid function) : Call(function, false) {}
  explicit Call(CUpti_driver_api_trace_cbid function) : Call(function, true) {}
  Call(const Call&) = delete;
  ~Call() {
    if (correlation_) end();
  }

  // Puts work, as the log names it, on the timeline for the thread's current call.
  static void start(const std::string& work, int device, int stream);

  uint64_t waits_until = 0;  // it does so as it ends, when no lock is held
  bool is_pageable = false;  // the host's side of a copy

 private:
  Call(uint32_t function, bool is_drivers) : function_(function), is_drivers_(is_drivers) {
    if (is_traced()) begin();
  }
  void begin();
  void end();

  uint32_t function_, correlation_ = 0;
  bool is_drivers_;
  uint64_t start_ = 0;
};

}  // namespace mock
