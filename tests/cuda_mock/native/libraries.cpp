// cuBLAS, and cuDNN's recurrent networks. Each call counts as one kernel, though a real one may
// start several.
#include <algorithm>

#include "machine.h"

namespace {

struct Handle {
  void *stream, *workspace;
};

// Any of cuDNN's descriptors.
struct Description {
  int type, rank, sizes[3];                      // of a tensor
  int gates, directions, inputs, units, layers;  // of a network
};

// For each layer and direction, a network's weights are two matrices and then two biases.
struct Layout {
  const Description& network;

  long inputs(int layer) const {
    return layer < network.directions ? network.inputs : network.directions * network.units;
  }
  long rows() const { return 1L * network.gates * network.units; }
  long start(int layer) const {
    return layer ? start(layer - 1) + rows() * (inputs(layer - 1) + network.units + 2) : 0;
  }
  long bytes(long elements) const {
    constexpr int kFloat = 0, kDouble = 1;
    return elements * (network.type == kFloat ? 4 : network.type == kDouble ? 8 : 2);
  }
};

}  // namespace

#define CREATES(name, Type) \
  extern "C" int name(Type** made) { return *made = new Type{}, 0; }
#define DESCRIPTOR(kind)                              \
  CREATES(cudnnCreate##kind##Descriptor, Description) \
  extern "C" int cudnnDestroy##kind##Descriptor(Description* made) { return delete made, 0; }
#define LAUNCHES(name)                                                          \
  extern "C" int name(const Handle* handle) {                                   \
    return mock::enqueue(handle->stream, "kernel " #name, {handle->workspace}); \
  }

CREATES(cublasCreate_v2, Handle)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)

CREATES(cudnnCreate, Handle)
DESCRIPTOR(Dropout)
DESCRIPTOR(Filter)
DESCRIPTOR(RNN)
DESCRIPTOR(RNNData)
DESCRIPTOR(Tensor)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)
LAUNCHES(cudnnRNNForward)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetRNNDataDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)

extern "C" {

int cublasSetStream_v2(Handle* handle, void* stream) { return handle->stream = stream, 0; }
int cublasSetWorkspace_v2(Handle* handle, void* at, size_t) { return handle->workspace = at, 0; }
int cublasGetMathMode(Handle*, int* mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(Handle*, int* mode) { return *mode = 0, 0; }

using Any = void*;
int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  return *found = 1, 0;
}
int cublasLtMatmul(Any, Any, Any, Any left, Any, Any right, Any, Any, Any, Any, Any product, Any,
                   Any, Any workspace, size_t, Any stream) {
  return mock::enqueue(stream, "kernel cublasLtMatmul", {left, right, product, workspace});
}

int cudnnSetStream(Handle* handle, void* stream) { return handle->stream = stream, 0; }

int cudnnSetRNNDescriptor_v8(Description* network, int, int cell, int, int both_ways, int, int type,
                             int, int, int inputs, int units, int, int layers) {
  constexpr int kGates[] = {1, 1, 4, 3};  // with ReLU, with tanh, an LSTM, a GRU
  return *network = {type, 0, {}, kGates[cell], 1 + both_ways, inputs, units, layers}, 0;
}

int cudnnGetRNNWeightSpaceSize(Handle*, const Description* network, size_t* bytes) {
  const Layout layout{*network};
  return *bytes = layout.bytes(layout.start(network->layers * network->directions)), 0;
}

int cudnnGetRNNWeightParams(Handle*, const Description* network, int layer, size_t, char* weights,
                            int gate, Description* of_matrix, void** matrix, Description* of_bias,
                            void** bias) {
  const Layout layout{*network};
  const int units = network->units, of_input = std::min(gate, network->gates);
  const int inputs = layout.inputs(layer), width = gate < network->gates ? inputs : units;
  const long before = 1L * units * (of_input * inputs + (gate - of_input) * units);
  const long biases = layout.rows() * (inputs + units);
  if (of_matrix) *of_matrix = {network->type, 3, {1, units, width}, 0, 0, 0, 0, 0};
  if (of_bias) *of_bias = {network->type, 3, {1, units, 1}, 0, 0, 0, 0, 0};
  if (matrix) *matrix = weights + layout.bytes(layout.start(layer) + before);
  if (bias) *bias = weights + layout.bytes(layout.start(layer) + biases + gate * units);
  return 0;
}

int cudnnGetTensorNdDescriptor(const Description* tensor, int, int* type, int* rank, int* sizes,
                               int* strides) {
  std::copy_n(tensor->sizes, tensor->rank, sizes);
  std::fill_n(strides, tensor->rank, 1);
  return *type = tensor->type, *rank = tensor->rank, 0;
}

int cudnnGetRNNTempSpaceSizes(Any, Any, int, Any, size_t* workspace, size_t* reserve) {
  if (reserve) *reserve = 512;
  return *workspace = 512, 0;
}
}
