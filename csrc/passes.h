// The two passes over the taps, which cpu.cpp and cuda.cu each implement. No torch is needed here.
#pragma once

#include <cstdint>

namespace klink {

enum class Dtype { float32, bfloat16, float16 };

// The pooling convolution's taps (clusters, nodes, kernel) and their mix (kernel), contiguous.
// M and its gradient are (clusters, padded): aligned rows let BLAS use its fast kernels.
struct Taps {
  const float* weight;
  const float* mix;
  int64_t clusters, nodes, kernel, padded;
};

// M = taps·mix, with zeros in the padding.
void blend(Taps taps, Dtype dtype, void* m, void* stream);

// The gradient of the taps, and shares (clusters, lanes, kernel) that add up to that of the mix.
// Each share has one writer, so runs repeat bit for bit.
void unblend(Taps taps, Dtype dtype, const void* grad_m, float* grad_taps, float* shares,
             void* stream);
int64_t lanes(int64_t kernel);

}  // namespace klink
