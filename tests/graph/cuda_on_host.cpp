// Runs the CUDA kernels' own source on the host, one thread after another.
#define __global__
static struct {
  unsigned x;
} blockIdx, threadIdx;

#include "cuda_kernels.cuh"

extern "C" int64_t run(const float* weight, const float* mix, const float* grad_m, float* m,
                       float* grad_taps, float* shares, int64_t clusters, int64_t nodes,
                       int64_t kernel, int64_t padded) {
  const klink::Taps taps{weight, mix, clusters, nodes, kernel, padded};
  const int64_t lanes = klink::block_lanes(kernel);
  for (blockIdx.x = 0; blockIdx.x < clusters; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < klink::kThreads; ++threadIdx.x) {
      klink::blend_kernel(taps, m);
      klink::unblend_kernel(taps, lanes, grad_m, grad_taps, shares);
    }
  }
  return lanes;
}
