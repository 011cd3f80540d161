// Compiled once for each instruction set. The headers use no templates of the standard library:
// the linker would keep one copy of each, perhaps one with instructions that this CPU lacks.
#include "cpu/backward.h"
#include "cpu/forward.h"

namespace attnfast::cpu::ATTNFAST_ISA {

extern const Kernels kKernels;
const Kernels kKernels{cache_keys, scores, attend, scores_backward, attend_backward};

}  // namespace attnfast::cpu::ATTNFAST_ISA
