// The CUDA runtime. Captures follow the rules of NVIDIA's programming guide, and whatever a real
// device would refuse or get wrong is logged as a fault.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "machine.h"

namespace {

struct Allocation {
  size_t bytes;
  int device;
  long number;  // which tells it from a later one at the same address
};

struct Graph {
  std::vector<std::string> work;
  std::map<const void*, long> used;  // each address, with the number of its allocation
  int device;
  unsigned long long id;
  bool is_spoilt = false;
};

struct Stream {
  int device;
  bool blocks;  // whether the default stream waits for it
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::map<const void*, Graph> captures;  // by stream
  std::unordered_map<const void*, const char*> kernels;
  std::string log, taken;
  bool logs = true;
  long numbers = 0, graphs = 0;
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

Graph* capture_of(const void* stream) {
  const auto found = machine().captures.find(stream);
  return found == machine().captures.end() ? nullptr : &found->second;
}

bool is_default(const void* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

int device_of(const void* stream) {
  return is_default(stream) ? mock::current_device() : static_cast<const Stream*>(stream)->device;
}

std::string name_of(const void* stream) {
  return std::to_string(device_of(stream)) + ":" +
         std::to_string(reinterpret_cast<uintptr_t>(stream));
}

cudaError_t spoil(Graph& capture, const std::string& cause) {
  capture.is_spoilt = true;
  log("spoilt " + cause);
  return result(mock::kNotPermittedInCapture);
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

int enqueue(const void* stream, const std::string& work, const Addresses& used) {
  Lock lock;
  Graph* capture = capture_of(stream);
  if (!capture && !machine().logs) return 0;
  if (device_of(stream) != current_device()) log("fault " + work + " in another device's stream");
  for (auto& [other, graph] : machine().captures) {
    if (is_default(stream) && static_cast<const Stream*>(other)->blocks) {
      return spoil(graph, "by work in the default stream");
    }
  }
  for (const void* address : used) {
    if (const Allocation* allocation = allocation_of(address)) {
      if (allocation->device != current_device()) log("fault " + work + " on another device");
      if (capture) capture->used[address] = allocation->number;
    }
  }
  if (!capture) return log(work + " " + name_of(stream)), 0;
  capture->work.push_back(work);
  return capture->is_spoilt ? kCaptureInvalidated : 0;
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
  return *address = std::calloc(bytes, 1), cudaSuccess;
}
cudaError_t cudaFreeHost(void* address) { return std::free(address), cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{80} << 30, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  if (mock::is_on_a_device(address)) found->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

// A large copy within a device is left out, or it would count as the host's time.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  if (!mock::is_capturing(stream) && (up || down || bytes <= 4096)) std::memmove(to, from, bytes);
  const char* work = up ? "upload -" : down ? "download -" : "kernel copy";
  return result(mock::enqueue(stream, work, {to, from}));
}

cudaError_t cudaMemsetAsync(void* to, int, size_t, cudaStream_t stream) {
  return result(mock::enqueue(stream, "kernel memset", {to}));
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
  auto* made = new Stream{mock::current_device(), flags != cudaStreamNonBlocking};
  return *stream = reinterpret_cast<cudaStream_t>(made), cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  if (Graph* capture = capture_of(stream)) return spoil(*capture, "by a wait for its stream");
  return log("wait stream " + name_of(stream)), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  for (auto& [_, capture] : machine().captures) {
    if (capture.device == mock::current_device()) return spoil(capture, "by a wait for its device");
  }
  return log("wait device " + name_of(nullptr)), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = reinterpret_cast<cudaEvent_t>(&machine()), cudaSuccess;
}

// ---- Graphs ----

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock;
  if (is_default(stream) || capture_of(stream)) return result(cudaErrorIllegalState);
  machine().captures[stream] = {{}, {}, device_of(stream), 0ULL + ++machine().numbers};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  *graph = nullptr;
  auto ended = machine().captures.extract(stream);
  if (!ended) return result(cudaErrorIllegalState);
  if (ended.mapped().is_spoilt) return result(mock::kCaptureInvalidated);
  for (const std::string& work : ended.mapped().work) log("captured " + work);
  log("capture " + std::to_string(ended.mapped().work.size()));
  return *graph = reinterpret_cast<cudaGraph_t>(new Graph(ended.mapped())), cudaSuccess;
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
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  Lock lock;
  --machine().graphs;
  return delete reinterpret_cast<Graph*>(ready), cudaSuccess;
}

// Torch's allocator frees memory without telling us, so the tests get the addresses too.
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  if (!machine().logs) return cudaSuccess;
  Lock lock;
  const Graph& graph = *reinterpret_cast<Graph*>(ready);
  if (graph.device != device_of(stream)) log("fault a replay on another device");
  std::string addresses = "used";
  for (const auto& [address, number] : graph.used) {
    const Allocation* now = allocation_of(address);
    if (!now || now->number != number) log("fault a replay on memory that was freed");
    addresses += " " + std::to_string(reinterpret_cast<uintptr_t>(address));
  }
  log(addresses);
  return result(mock::enqueue(stream, "replay " + std::to_string(graph.work.size())));
}
}
