// The CUDA driver, as far as Triton's launcher and torch's checks of a context need it.
#include <elf.h>

#include <cstring>

#include "activity.h"
#include "machine.h"

namespace {

struct Function {
  std::string name;
  std::vector<int> wide_parameters;  // the places of those that could be addresses
};

struct Launch {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};

template <typename T>
T read(const char* at) {
  T value;
  return std::memcpy(&value, at, sizeof value), value;
}

// A cubin has a section for each kernel, with a record of each parameter's place and size.
std::vector<int> wide_parameters(const char* cubin, const std::string& kernel) {
  constexpr uint32_t kParameterRecord = 0x000c1704;
  const auto file = read<Elf64_Ehdr>(cubin);
  const auto section = [&](int at) {
    return read<Elf64_Shdr>(cubin + file.e_shoff + at * file.e_shentsize);
  };
  const char* names = cubin + section(file.e_shstrndx).sh_offset;
  std::vector<int> places;
  for (int at = 0; at < file.e_shnum; ++at) {
    const Elf64_Shdr own = section(at);
    if (names + own.sh_name != ".nv.info." + kernel) continue;
    for (size_t offset = 0; offset + 16 <= own.sh_size; offset += 4) {
      const char* record = cubin + own.sh_offset + offset;
      if (read<uint32_t>(record) == kParameterRecord && read<uint32_t>(record + 12) >> 18 == 8) {
        places.push_back(read<uint16_t>(record + 8));
      }
    }
  }
  return places;
}

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) { return *version = mock::kVersion, 0; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the mock", 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = mock::attribute(which), 0; }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, 0;
}
int cuCtxGetCurrent(void** context) { return *context = &mock::current_device(), 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return cuCtxGetCurrent(context); }
int cuCtxGetDevice(int* device) { return *device = mock::current_device(), 0; }
int cuStreamIsCapturing(void* stream, int* status) {
  return *status = mock::is_capturing(stream), 0;
}

// Triton asks for the function while it still holds the image.
int cuModuleLoadData(const void** module, const void* image) { return *module = image, 0; }
int cuModuleGetFunction(Function** function, const char* module, const char* name) {
  return *function = new Function{name, wide_parameters(module, name)}, 0;
}
int cuFuncGetAttribute(int* value, int which, Function*) {
  constexpr int kMostThreads = 0;
  return *value = which == kMostThreads ? 1024 : 0, 0;
}

int cuPointerGetAttribute(const void** on_device, int, const void* address) {
  return *on_device = address, !mock::is_on_a_device(address);
}

int cuLaunchKernelEx(const Launch* launch, const Function* function, char** parameters, void**) {
  const mock::Call call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx);
  mock::Addresses used;
  for (int at : function->wide_parameters) used.push_back(read<const void*>(parameters[at]));
  return mock::enqueue(launch->stream, "kernel " + function->name, used);
}
}

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)

// The runtime's. They stand here since its header declares their arguments.
SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// CUPTI's, likewise.
SUCCEEDS(cuptiActivityEnableCudaEventDeviceTimestamps)
SUCCEEDS(cuptiActivityEnableDriverApi)
SUCCEEDS(cuptiActivityEnableRuntimeApi)
SUCCEEDS(cuptiActivityGetNumDroppedRecords)
SUCCEEDS(cuptiActivitySetAttribute)
SUCCEEDS(cuptiEnableCallback)
SUCCEEDS(cuptiEnableDomain)
SUCCEEDS(cuptiFinalize)
SUCCEEDS(cuptiSubscribe)
SUCCEEDS(cuptiUnsubscribe)
