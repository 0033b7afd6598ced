// Temporal graph pooling on torch's stable ABI: M = taps·mix, and M times the graph.
//
// `graph` is (padded nodes, columns): every slot's factors, or adjacency, side by side, so that one
// product pools them all. Dense products go to BLAS, which follows torch's TF32 switch.
// This file is built once for each device, under the namespace KLINK_LIBRARY.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>

#include "cpu.h"
#include "passes.h"

namespace klink {
namespace {

namespace stable = torch::stable;
using stable::Tensor;
using torch::headeronly::ScalarType;

// Makes a tensor's device the current one, and finds its current stream.
struct OnDevice {
  void* stream = nullptr;
#ifdef USE_CUDA
  stable::accelerator::DeviceGuard guard;
  explicit OnDevice(const Tensor& like) : guard(like.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(like.get_device_index(), &stream));
  }
#else
  explicit OnDevice(const Tensor&) {}
#endif
};

Dtype dtype_of(const Tensor& x) {
  if (x.scalar_type() == ScalarType::BFloat16) return Dtype::bfloat16;
  if (x.scalar_type() == ScalarType::Half) return Dtype::float16;
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "expected float32, bfloat16 or float16");
  return Dtype::float32;
}

Taps view_taps(const Tensor& taps, const Tensor& mix, int64_t padded) {
  STD_TORCH_CHECK(taps.dim() == 3 && taps.numel() > 0 && taps.size(1) <= padded &&
                      taps.size(2) == mix.numel(),
                  "the shapes of the taps, the mix and the graph do not match");
  STD_TORCH_CHECK(dtype_of(taps) == Dtype::float32 && dtype_of(mix) == Dtype::float32 &&
                      taps.is_contiguous() && mix.is_contiguous(),
                  "the taps and the mix must be contiguous float32");
  return {static_cast<const float*>(taps.data_ptr()), static_cast<const float*>(mix.data_ptr()),
          taps.size(0), taps.size(1), taps.size(2), padded};
}

// left·graph or left·graphᵀ, in the graph's dtype.
Tensor multiply(const Tensor& left, const Tensor& graph, bool transposed) {
  const Tensor right = transposed ? stable::transpose(graph, 0, 1) : graph;
  STD_TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0) &&
                      dtype_of(left) == dtype_of(graph),
                  "the operands of the product do not match");
#ifndef USE_CUDA
  if (left.is_contiguous() && graph.is_contiguous()) {
    const Tensor out = stable::new_empty(graph, {left.size(0), right.size(1)});
    const Product product{left.data_ptr(), graph.data_ptr(), out.data_ptr(), left.size(0),
                          right.size(0),   right.size(1),    transposed};
    if (multiply_sparse(product, dtype_of(graph))) return out;
  }
#endif
  return stable::to(stable::matmul(left, right), graph.scalar_type());
}

// M (clusters, padded nodes) and M·graph.
std::tuple<Tensor, Tensor> pool(Tensor taps, Tensor mix, Tensor graph) {
  const OnDevice device(graph);
  const Taps view = view_taps(taps, mix, graph.size(0));
  const Tensor m = stable::new_empty(graph, {view.clusters, view.padded});
  blend(view, dtype_of(m), m.data_ptr(), device.stream);
  return {m, multiply(m, graph, false)};
}

// The gradient of M through M·graph.
Tensor pool_backward(Tensor grad, Tensor graph) { return multiply(grad, graph, true); }

// The gradient of the taps, and shares (any, kernel) that add up to that of the mix.
std::tuple<Tensor, Tensor> blend_backward(Tensor grad_m, Tensor taps, Tensor mix) {
  const OnDevice device(grad_m);
  const Taps view = view_taps(taps, mix, grad_m.size(1));
  STD_TORCH_CHECK(grad_m.is_contiguous() && grad_m.size(0) == view.clusters,
                  "the gradient must be contiguous, with a row for each cluster");
  const Tensor grad_taps = stable::new_empty(taps, {view.clusters, view.nodes, view.kernel});
  const Tensor shares = stable::new_empty(taps, {view.clusters * lanes(view.kernel), view.kernel});
  unblend(view, dtype_of(grad_m), grad_m.data_ptr(), static_cast<float*>(grad_taps.data_ptr()),
          static_cast<float*>(shares.data_ptr()), device.stream);
  return {grad_taps, shares};
}

}  // namespace

// torch's macros quote their arguments, so ours have to be expanded first.
#define DECLARE(name) STABLE_TORCH_LIBRARY(name, library)
#define IMPLEMENT(name, device) STABLE_TORCH_LIBRARY_IMPL(name, device, library)

DECLARE(KLINK_LIBRARY) {
  library.def("pool(Tensor taps, Tensor mix, Tensor graph) -> (Tensor, Tensor)");
  library.def("pool_backward(Tensor grad, Tensor graph) -> Tensor");
  library.def("blend_backward(Tensor grad_m, Tensor taps, Tensor mix) -> (Tensor, Tensor)");
}

IMPLEMENT(KLINK_LIBRARY, KLINK_DEVICE) {
  library.impl("pool", TORCH_BOX(&pool));
  library.impl("pool_backward", TORCH_BOX(&pool_backward));
  library.impl("blend_backward", TORCH_BOX(&blend_backward));
}

}  // namespace klink
