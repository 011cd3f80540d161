// Empty tables, in place of the kernels of an instruction set that a test build never runs.
#include "cpu/dispatch.h"

namespace attnfast::cpu::ATTNFAST_ISA {

extern const Kernels kKernels{};
extern const decoding::Kernels kDecodingKernels{};
extern const program::Kernels kTensorKernels{};

}  // namespace attnfast::cpu::ATTNFAST_ISA
