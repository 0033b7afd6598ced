// The CUDA kernels, a block for each cluster. Both are bound by the bytes of the taps, which `blend`
// reads once and `unblend` reads and writes once. Threads share nothing, so a test can run them one
// after another on the host.
#pragma once

#include "passes.h"

namespace klink {

constexpr int kThreads = 512;

// As many nodes as one block covers at a time, with a thread for each of their taps.
inline int64_t block_lanes(int64_t kernel) { return kernel < kThreads ? kThreads / kernel : 1; }

template <typename T>
__global__ void blend_kernel(Taps taps, T* __restrict__ m) {
  const int64_t cluster = blockIdx.x;
  const float* __restrict__ row = taps.weight + cluster * taps.nodes * taps.kernel;
  for (int64_t node = threadIdx.x; node < taps.padded; node += kThreads) {
    float total = 0;
    if (node < taps.nodes) {
      for (int64_t tap = 0; tap < taps.kernel; ++tap) {
        total += row[node * taps.kernel + tap] * taps.mix[tap];
      }
    }
    m[cluster * taps.padded + node] = static_cast<T>(total);
  }
}

// A thread keeps to one tap, so its sum stays in a register while a warp's accesses are contiguous.
template <typename T>
__global__ void unblend_kernel(Taps taps, int lanes, const T* __restrict__ grad_m,
                               float* __restrict__ grad_taps, float* __restrict__ shares) {
  const int64_t cluster = blockIdx.x;
  const int kernel = static_cast<int>(taps.kernel);
  for (int share = threadIdx.x; share < lanes * kernel; share += kThreads) {
    const int tap = share % kernel;
    const float mix = taps.mix[tap];
    float total = 0;
#pragma unroll 4
    for (int64_t node = share / kernel; node < taps.nodes; node += lanes) {
      const float grad = static_cast<float>(grad_m[cluster * taps.padded + node]);
      const int64_t index = (cluster * taps.nodes + node) * kernel + tap;
      total += grad * taps.weight[index];
      grad_taps[index] = grad * mix;
    }
    shares[cluster * lanes * kernel + share] = total;
  }
}

}  // namespace klink
