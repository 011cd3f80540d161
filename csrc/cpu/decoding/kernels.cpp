// Compiled once for each instruction set, under the rule that cpu/kernels.cpp states.
#include "cpu/decoding/cells_backward.h"
#include "cpu/decoding/int8_lookup.h"
#include "cpu/decoding/sampling.h"
#include "cpu/decoding/wide_beam.h"
#include "cpu/program/convolution.h"
#include "cpu/program/elementwise.h"
#include "cpu/program/indexing.h"
#include "cpu/program/matmul.h"
#include "cpu/program/normalisation.h"
#include "cpu/program/reductions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

template <decoding::Kernels::Kernel kForGru, decoding::Kernels::Kernel kForLstm>
void by_gates(const Call& c) {
  (c.outputs == Gru::kGates * c.units ? kForGru : kForLstm)(c);
}

inline void top_tokens(const Call& c) {
  c.temperature > 0 ? sample_tokens(c)
  : c.totals        ? top_tokens_of_sentences(c)
                    : top_tokens_of_rows(c);
}

extern const decoding::Kernels kDecodingKernels;
const decoding::Kernels kDecodingKernels{linears,
                                         maxout,
                                         linear_backward,
                                         weight_gradient,
                                         by_gates<cell<Gru>, cell<Lstm>>,
                                         by_gates<cell_backward<Gru>, cell_backward<Lstm>>,
                                         by_gates<sequence<Gru>, sequence<Lstm>>,
                                         by_gates<sequence_backward<Gru>, sequence_backward<Lstm>>,
                                         top_tokens,
                                         int8_lookup};

extern const program::Kernels kTensorKernels;
const program::Kernels kTensorKernels{elementwise, along_rows, layer_norm, batch_norm,
                                      gather,      scatter,    matmul,     convolve};

}  // namespace attnfast::cpu::ATTNFAST_ISA
