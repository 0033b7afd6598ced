// The product that only the CPU has, since it alone can count zeros without waiting for a device.
#pragma once

#include "passes.h"

namespace klink {

struct Product {
  const void* left;   // (rows, inner), contiguous
  const void* right;  // (inner, columns), contiguous, or the transpose of such an array
  void* out;          // (rows, columns), contiguous
  int64_t rows, inner, columns;
  bool transposed;
};

// Writes left·right from the nonzeros of `right`. False if they are so many that BLAS is faster.
bool multiply_sparse(Product product, Dtype dtype);

}  // namespace klink
