// What every operator needs from torch: tensors, argument checks and threads.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <optional>

#include "simd.h"

namespace volery {

using at::Tensor;

// A contiguous tensor's elements. Throws if it is strided or of another type.
template <class T = float>
inline T* data(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "volery: expected a contiguous tensor");
  return tensor.data_ptr<T>();
}

// Runs body(i) for i in [0, count) on torch's threads, which take `grain` items at a time as they
// come free. Work of a single grain stays on the calling thread.
template <class Body>
inline void parallel_for(int64_t count, int64_t grain, Body&& body) {
  [[maybe_unused]] const int threads = count > grain ? at::get_num_threads() : 1;
#pragma omp parallel for schedule(dynamic, grain) num_threads(threads) if (threads > 1)
  for (int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace volery
