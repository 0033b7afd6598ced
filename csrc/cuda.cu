// Launches the kernels on the caller's stream. Nothing here allocates or waits, so it can be captured.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda_kernels.cuh"

namespace klink {
namespace {

template <typename Launch>
void launch_as(Dtype dtype, Launch launch) {
  switch (dtype) {
    case Dtype::float32: launch(float{}); break;
    case Dtype::bfloat16: launch(__nv_bfloat16{}); break;
    case Dtype::float16: launch(__half{}); break;
  }
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

int64_t lanes(int64_t kernel) { return block_lanes(kernel); }

void blend(Taps taps, Dtype dtype, void* m, void* stream) {
  launch_as(dtype, [&](auto zero) {
    using T = decltype(zero);
    blend_kernel<T><<<taps.clusters, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        taps, static_cast<T*>(m));
  });
}

void unblend(Taps taps, Dtype dtype, const void* grad_m, float* grad_taps, float* shares,
             void* stream) {
  launch_as(dtype, [&](auto zero) {
    using T = decltype(zero);
    unblend_kernel<T><<<taps.clusters, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        taps, lanes(taps.kernel), static_cast<const T*>(grad_m), grad_taps, shares);
  });
}

}  // namespace klink
