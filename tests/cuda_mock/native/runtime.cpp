// The CUDA runtime. Captures follow the rules of NVIDIA's programming guide, and whatever a real
// device would refuse or get wrong is logged as a fault.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "activity.h"
#include "machine.h"

namespace {

constexpr int kDefaultStream = 7;  // its number in a real card's profile

struct Allocation {
  size_t bytes;
  int device;
  long number;  // which tells it from a later one at the same address
};

struct Graph {
  std::vector<std::string> work;
  std::vector<mock::Action> actions;
  std::map<const void*, long> used;  // each address, with the number of its allocation
  int device;
  unsigned long long id;
  bool is_spoilt = false;
};

struct Stream {
  int device;
  bool blocks;  // whether the default stream waits for it
  int number;   // in a profile
};

struct Event {
  std::chrono::steady_clock::time_point time;
  std::weak_ptr<Graph> capture;  // in which it was recorded
  uint64_t end_of_work = 0;
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::map<const char*, size_t> pinned;                    // the host's blocks, with their bytes
  std::map<const void*, std::shared_ptr<Graph>> captures;  // by each stream that takes part
  std::unordered_map<const void*, const char*> kernels;
  std::string log, taken;
  bool logs = true;
  const bool computes = std::getenv("CUDA_MOCK_COMPUTES");
  long numbers = 0, graphs = 0;
  int streams = kDefaultStream;
};

// It is never destroyed, and is made on first use: torch calls in before main and after it.
Machine& machine() {
  static auto* one = new Machine;
  return *one;
}

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(machine().mutex) {}
};

thread_local int last_error = 0;
thread_local cudaLaunchConfig_t next_launch;

cudaError_t result(int error) { return static_cast<cudaError_t>(error ? last_error = error : 0); }

void log(const std::string& line) {
  Lock lock;
  if (machine().logs) machine().log += line + "\n";
}

const Allocation* allocation_of(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  auto after = machine().allocations.upper_bound(byte);
  if (after == machine().allocations.begin()) return nullptr;
  const auto& [start, allocation] = *--after;
  return byte < start + allocation.bytes ? &allocation : nullptr;
}

bool is_pinned(const void* address) {
  Lock lock;
  const auto* byte = static_cast<const char*>(address);
  auto block = machine().pinned.upper_bound(byte);
  return block != machine().pinned.begin() && (--block, byte < block->first + block->second);
}

Graph* capture_of(const void* stream) {
  const auto found = machine().captures.find(stream);
  return found == machine().captures.end() ? nullptr : found->second.get();
}

Event& event_of(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }

bool is_default(const void* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

int device_of(const void* stream) {
  return is_default(stream) ? mock::current_device() : static_cast<const Stream*>(stream)->device;
}

std::string name_of(const void* stream) {
  return std::to_string(device_of(stream)) + ":" +
         std::to_string(reinterpret_cast<uintptr_t>(stream));
}

void trace(const std::string& work, const void* stream) {
  if (!mock::is_traced() || mock::is_capturing(stream)) return;
  const int number =
      is_default(stream) ? kDefaultStream : static_cast<const Stream*>(stream)->number;
  mock::Call::start(work, device_of(stream), number);
}

cudaError_t spoil(Graph& capture, const std::string& cause) {
  capture.is_spoilt = true;
  log("spoilt " + cause);
  return result(mock::kNotPermittedInCapture);
}

// Torch's allocator frees memory without telling us, so the tests get the addresses too.
// Returns whether the device still has them all.
bool log_memory_of(const Graph& graph, cudaStream_t stream) {
  Lock lock;
  if (graph.device != device_of(stream)) log("fault a replay on another device");
  std::string addresses = "used";
  bool has_all = true;
  for (const auto& [address, number] : graph.used) {
    const Allocation* now = allocation_of(address);
    has_all &= now && now->number == number;
    addresses += " " + std::to_string(reinterpret_cast<uintptr_t>(address));
  }
  if (!has_all) log("fault a replay on memory that was freed");
  return log(addresses), has_all;
}

cudaError_t launch(const void* kernel, cudaStream_t stream) {
  Lock lock;
  return result(mock::enqueue(stream, std::string("kernel ") + machine().kernels.at(kernel)));
}

}  // namespace

namespace mock {

int& current_device() {
  thread_local int device = 0;
  return device;
}

int attribute(int which) {
  static const std::map<int, int> known = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxRegistersPerBlock, 1 << 16},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 1 << 16},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, 65535},
  };
  return known.count(which) ? known.at(which) : 1;
}

bool is_on_a_device(const void* address) {
  Lock lock;
  return allocation_of(address) != nullptr;
}

bool is_capturing(const void* stream) {
  Lock lock;
  return capture_of(stream) != nullptr;
}

int enqueue(const void* stream, const std::string& work, const Addresses& used, Action action) {
  const Call call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);  // unless it is part of another
  if (!machine().computes) {
    action = {};
  } else if (!action) {
    return log("fault " + work + " has no host code"), cudaErrorNoKernelImageForDevice;
  }
  trace(work, stream);
  {
    Lock lock;
    Graph* capture = capture_of(stream);
    if (!capture && !action && !machine().logs) return 0;
    if (device_of(stream) != current_device()) log("fault " + work + " in another device's stream");
    for (auto& [other, graph] : machine().captures) {
      if (is_default(stream) && static_cast<const Stream*>(other)->blocks) {
        return spoil(*graph, "by work in the default stream");
      }
    }
    for (const void* address : used) {
      if (const Allocation* allocation = allocation_of(address)) {
        if (allocation->device != current_device()) log("fault " + work + " on another device");
        if (capture) capture->used[address] = allocation->number;
      }
    }
    if (capture) {
      capture->work.push_back(work);
      if (action) capture->actions.push_back(std::move(action));
      return capture->is_spoilt ? kCaptureInvalidated : 0;
    }
    log(work + " " + name_of(stream));
  }
  return action ? action() : 0;  // without the lock, since it may wait for Python's
}

}  // namespace mock

extern "C" {

// ---- For the tests ----

const char* mock_take_log() {
  Lock lock;
  machine().taken = std::exchange(machine().log, {});
  return machine().taken.c_str();
}
void mock_set_logging(bool logs) { machine().logs = logs; }
long mock_count_graphs() { return machine().graphs; }

int mock_is_capturing(const void* stream) { return mock::is_capturing(stream); }
int mock_launch(const void* stream, const char* name, const void** used, int count,
                int (*action)(long), long argument, bool is_tritons) {
  std::optional<mock::Call> call;
  if (is_tritons) call.emplace(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx);
  return mock::enqueue(stream, std::string("kernel ") + name, {used, used + count},
                       [=] { return action(argument); });
}

// ---- Devices and errors ----

cudaError_t cudaGetDeviceCount(int* count) { return *count = mock::kDevices, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = mock::current_device(), cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return mock::current_device() = device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = mock::kVersion, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return static_cast<cudaError_t>(last_error); }
cudaError_t cudaGetLastError() { return static_cast<cudaError_t>(std::exchange(last_error, 0)); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorOfTheMock"; }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorAssert) return "device-side assert triggered";
  return error >= mock::kNotPermittedInCapture ? "not permitted in a capture" : "refused";
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = mock::attribute(which), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* chip, int) {
  using mock::attribute;
  *chip = {};
  std::strcpy(chip->name, "a mock of an H100");
  chip->totalGlobalMem = size_t{80} << 30;
  chip->l2CacheSize = 50 << 20;
  chip->major = attribute(cudaDevAttrComputeCapabilityMajor);
  chip->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  chip->warpSize = attribute(cudaDevAttrWarpSize);
  chip->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  chip->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  chip->regsPerBlock = chip->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  chip->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  chip->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  chip->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  chip->maxBlocksPerMultiProcessor = 32;
  for (int axis = 0; axis < 3; ++axis) {
    chip->maxGridSize[axis] = attribute(axis ? cudaDevAttrMaxGridDimY : cudaDevAttrMaxGridDimX);
    chip->maxThreadsDim[axis] = axis == 2 ? 64 : 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  int (*succeed)() = [] { return 0; };
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(succeed);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Memory ----

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (!bytes) return *address = nullptr, cudaSuccess;
  Lock lock;
  constexpr int kUntouched = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kUntouched, -1, 0);
  if (*address == MAP_FAILED) return result(cudaErrorMemoryAllocation);
  // Bytes of 0xff are NaN and -1, so a read of what nothing wrote shows. Huge blocks stay
  // untouched.
  if (machine().computes && bytes <= 32 << 20) std::memset(*address, 0xff, bytes);
  const Allocation made{bytes, mock::current_device(), ++machine().numbers};
  machine().allocations[static_cast<char*>(*address)] = made;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  Lock lock;
  if (auto freed = machine().allocations.extract(static_cast<char*>(address))) {
    munmap(address, freed.mapped().bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  Lock lock;
  *address = std::calloc(bytes, 1);
  return machine().pinned[static_cast<char*>(*address)] = bytes, cudaSuccess;
}
cudaError_t cudaFreeHost(void* address) {
  Lock lock;
  machine().pinned.erase(static_cast<char*>(address));
  return std::free(address), cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{80} << 30, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  if (mock::is_on_a_device(address)) found->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
  const bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  const auto copy = [=] { return std::memmove(to, from, bytes), 0; };
  // A mock that only logs leaves out a large copy within a device: it would count as host time.
  if (!machine().computes && !mock::is_capturing(stream) && (up || down || bytes <= 4096)) copy();
  const char* work = up ? "upload -" : down ? "download -" : "kernel copy";
  call.is_pageable = mock::is_traced() && (up || down) && !is_pinned(up ? from : to);
  const int error = mock::enqueue(stream, work, {to, from}, copy);
  // Despite the name, a download to pageable memory returns only when it is done.
  if (down && call.is_pageable) call.waits_until = mock::end_of_work();
  return result(error);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  const mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020);
  const auto fill = [=] { return std::memset(to, byte, bytes), 0; };
  return result(mock::enqueue(stream, "kernel memset", {to}, fill));
}

// ---- Kernels that nvcc compiled ----

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  Lock lock;
  machine().kernels[kernel] = name;
}
int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return next_launch = {grid, block, shared, stream, nullptr, 0}, 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = next_launch.gridDim, *block = next_launch.blockDim;
  *shared = next_launch.dynamicSmemBytes, *stream = next_launch.stream;
  return 0;
}

int __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(kernel, stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(kernel, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  const mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060);
  return launch(kernel, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->ptxVersion = found->binaryVersion = 90;
  found->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

// ---- Streams and events ----

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = 0, *highest = -3, cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  Lock lock;
  auto* made =
      new Stream{mock::current_device(), flags != cudaStreamNonBlocking, ++machine().streams};
  return *stream = reinterpret_cast<cudaStream_t>(made), cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
  Lock lock;
  if (Graph* capture = capture_of(stream)) return spoil(*capture, "by a wait for its stream");
  call.waits_until = mock::end_of_work();
  return log("wait stream " + name_of(stream)), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020);
  Lock lock;
  for (auto& [_, capture] : machine().captures) {
    if (capture->device == mock::current_device())
      return spoil(*capture, "by a wait for its device");
  }
  call.waits_until = mock::end_of_work();
  return log("wait device " + name_of(nullptr)), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = reinterpret_cast<cudaEvent_t>(new Event), cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &event_of(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  event_of(event) = {std::chrono::steady_clock::now(), {}, mock::end_of_work()};
  if (capture_of(stream)) event_of(event).capture = machine().captures[stream];
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaEventSynchronize_v3020);
  return call.waits_until = event_of(event).end_of_work, cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> time = event_of(end).time - event_of(start).time;
  return *milliseconds = time.count(), cudaSuccess;
}

// A stream that waits for an event of a capture becomes part of that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock;
  const std::shared_ptr<Graph> capture = event_of(event).capture.lock();
  Graph* own = capture_of(stream);
  if (own && own != capture.get()) return spoil(*own, "by a wait for work outside it");
  if (capture && is_default(stream)) return spoil(*capture, "by a wait in the default stream");
  if (capture) machine().captures[stream] = capture;
  return cudaSuccess;
}

// ---- Graphs ----

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock;
  if (is_default(stream) || capture_of(stream)) return result(cudaErrorIllegalState);
  const Graph empty{{}, {}, {}, device_of(stream), 0ULL + ++machine().numbers};
  machine().captures[stream] = std::make_shared<Graph>(empty);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  *graph = nullptr;
  if (!capture_of(stream)) return result(cudaErrorIllegalState);
  const std::shared_ptr<Graph> ended = machine().captures[stream];
  std::erase_if(machine().captures, [&](const auto& entry) { return entry.second == ended; });
  if (ended->is_spoilt) return result(mock::kCaptureInvalidated);
  for (const std::string& work : ended->work) log("captured " + work);
  log("capture " + std::to_string(ended->work.size()));
  return *graph = reinterpret_cast<cudaGraph_t>(new Graph(*ended)), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  Lock lock;
  const Graph* capture = capture_of(stream);
  *status = static_cast<cudaStreamCaptureStatus>(capture ? 1 + capture->is_spoilt : 0);
  if (capture && id) *id = capture->id;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  Lock lock;
  ++machine().graphs;
  *ready = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return result(cudaErrorNotSupported);
  return *count = reinterpret_cast<Graph*>(graph)->work.size(), cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  Lock lock;
  --machine().graphs;
  return delete reinterpret_cast<Graph*>(ready), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  const mock::Call call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
  const Graph& graph = *reinterpret_cast<Graph*>(ready);
  if (mock::is_traced()) {
    for (const std::string& work : graph.work) trace(work, stream);
  }
  if (!machine().logs && !machine().computes) return cudaSuccess;
  if (!log_memory_of(graph, stream) && machine().computes) return result(cudaErrorIllegalAddress);
  const auto replay = [&graph] {
    static std::mutex one_at_a_time;  // as in a stream, whichever threads launch them
    const std::lock_guard lock(one_at_a_time);
    for (const mock::Action& action : graph.actions) {
      if (const int error = action()) return error;
    }
    return 0;
  };
  return result(mock::enqueue(stream, "replay " + std::to_string(graph.work.size()), {}, replay));
}
}
