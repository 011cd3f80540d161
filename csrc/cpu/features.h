// How CPUs that share a build of the kernels differ. Only AVX-512's builds look at these.
#pragma once

namespace attnfast::cpu {

struct Features {
  bool vnni;            // products of four int8 to a lane
  bool bfloat16_pairs;  // products of two bfloat16 to a lane, as fast as one of floats
  bool amx;             // and this process may use its tiles
  bool slow_division;   // a vector's takes as long as 22 multiplications
};

}  // namespace attnfast::cpu
