// Compiled once for each instruction set. The headers use no templates of the standard library:
// the linker would keep one copy of each, perhaps one with instructions that this CPU lacks.
#include "cpu/backward.h"
#include "cpu/convolution.h"
#include "cpu/forward.h"

namespace attnfast::cpu::ATTNFAST_ISA {

template <Kernels::Kernel kKernel>
void with_packed_projection(const Problem& given) {
  if (!given.key_features) return kKernel(given);
  Problem p = given;
  Scratch scratch;
  pack_projection(p, load_projection(p, scratch), scratch);
  kKernel(p);
}

template <Kernels::Kernel kKernel>
void with_convolution(const Problem& given) {
  if (!given.history) return kKernel(given);
  Problem p = given;
  Scratch scratch;
  const Convolution convolution(p, scratch);
  kKernel(p);
  if (p.grad_history) convolution.backward();
}

extern const Kernels kKernels;
const Kernels kKernels{cache_keys, with_convolution<with_packed_projection<scores>>,
                       with_convolution<with_packed_projection<attend>>,
                       with_convolution<scores_backward>, with_convolution<attend_backward>};

}  // namespace attnfast::cpu::ATTNFAST_ISA
