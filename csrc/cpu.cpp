// The CPU kernels. They are bound by memory, so they keep to the baseline instruction set and one
// cached library serves every node of a cluster.
#include "cpu.h"

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <array>
#include <type_traits>
#include <vector>

namespace klink {
namespace {

constexpr int64_t kGrain = 1 << 15;  // values below which a second thread does not pay
constexpr int64_t kPanel = 16;       // rows that each nonzero is applied to at once
constexpr int64_t kSparse = 16;      // the sparse product wins below one nonzero in this many

template <typename Body>
auto as_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body(torch::headeronly::BFloat16{});
  if (dtype == Dtype::float16) return body(torch::headeronly::Half{});
  return body(float{});
}

// Calls body(cluster, kernel). The usual kernel sizes come as constants, so that loops unroll.
template <typename Body>
void for_clusters(Taps taps, Body body) {
  const auto run = [&](auto kernel) {
    const int64_t grain = kGrain / (taps.nodes * kernel) + 1;
    torch::stable::parallel_for(0, taps.clusters, grain, [&](int64_t begin, int64_t end) {
      for (int64_t cluster = begin; cluster < end; ++cluster) body(cluster, kernel);
    });
  };
  switch (taps.kernel) {
    case 1: return run(std::integral_constant<int64_t, 1>{});
    case 3: return run(std::integral_constant<int64_t, 3>{});
    case 5: return run(std::integral_constant<int64_t, 5>{});
    case 9: return run(std::integral_constant<int64_t, 9>{});
    default: return run(taps.kernel);
  }
}

// Its own function, as compilers heed __restrict__ only on parameters: the sums stay in registers.
template <typename T, typename Size>
[[gnu::noinline]] void unblend_row(const T* grad, const float* row, const float* __restrict__ mix,
                                   float* __restrict__ out, float* __restrict__ sums, int64_t nodes,
                                   Size kernel) {
  std::fill_n(sums, int64_t{kernel}, 0.f);
  for (int64_t node = 0; node < nodes; ++node) {
    const float value = grad[node];
    for (int64_t tap = 0; tap < kernel; ++tap) {
      out[node * kernel + tap] = value * mix[tap];
      sums[tap] += value * row[node * kernel + tap];
    }
  }
}

struct Entry {
  int64_t inner, column;
  float value;
};

template <typename T>
bool multiply_sparse_as(Product p) {
  const T* left = static_cast<const T*>(p.left);
  const T* right = static_cast<const T*>(p.right);
  T* out = static_cast<T*>(p.out);

  std::vector<Entry> entries;
  const int64_t size = p.inner * p.columns, run = p.transposed ? p.inner : p.columns;
  for (int64_t index = 0; index < size; ++index) {
    const float value = right[index];
    if (value == 0) continue;
    if (std::ssize(entries) * kSparse >= size) return false;
    const int64_t major = index / run, minor = index % run;
    entries.push_back(p.transposed ? Entry{minor, major, value} : Entry{major, minor, value});
  }

  // With a panel of rows transposed, each nonzero is one vector multiply-add.
  using Panel = std::array<float, kPanel>;
  const int64_t panels = (p.rows + kPanel - 1) / kPanel;
  const int64_t grain = kGrain / (kPanel * (p.inner + p.columns)) + 1;
  torch::stable::parallel_for(0, panels, grain, [&](int64_t begin, int64_t end) {
    std::vector<Panel> source(p.inner), total(p.columns);
    for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
      const int64_t rows = std::min(kPanel, p.rows - first);
      for (int64_t i = 0; i < p.inner; ++i) {
        for (int64_t r = 0; r < rows; ++r) source[i][r] = left[(first + r) * p.inner + i];
      }
      std::fill(total.begin(), total.end(), Panel{});
      for (const auto [inner, column, value] : entries) {
#pragma omp simd
        for (int64_t r = 0; r < kPanel; ++r) total[column][r] += value * source[inner][r];
      }
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < p.columns; ++c) out[(first + r) * p.columns + c] = total[c][r];
      }
    }
  });
  return true;
}

}  // namespace

bool multiply_sparse(Product product, Dtype dtype) {
  return as_dtype(dtype, [&](auto zero) { return multiply_sparse_as<decltype(zero)>(product); });
}

int64_t lanes(int64_t) { return 1; }

void blend(Taps taps, Dtype dtype, void* m, void*) {
  as_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    for_clusters(taps, [&](int64_t cluster, auto kernel) {
      const float* row = taps.weight + cluster * taps.nodes * kernel;
      T* __restrict__ out = static_cast<T*>(m) + cluster * taps.padded;
      for (int64_t node = 0; node < taps.nodes; ++node) {
        float total = 0;
        for (int64_t tap = 0; tap < kernel; ++tap) total += row[node * kernel + tap] * taps.mix[tap];
        out[node] = total;
      }
      std::fill(out + taps.nodes, out + taps.padded, zero);
    });
  });
}

void unblend(Taps taps, Dtype dtype, const void* grad_m, float* grad_taps, float* shares, void*) {
  as_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    for_clusters(taps, [&](int64_t cluster, auto kernel) {
      const int64_t offset = cluster * taps.nodes * kernel;
      unblend_row(static_cast<const T*>(grad_m) + cluster * taps.padded, taps.weight + offset,
                  taps.mix, grad_taps + offset, shares + cluster * kernel, taps.nodes, kernel);
    });
  });
}

}  // namespace klink
