// What every operator needs from torch: tensors, argument checks and threads.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "simd.h"
#include "team.h"

namespace volery {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// A contiguous tensor's elements. Throws if it is strided or of another type.
template <class T = float>
inline T* data(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "volery: expected a contiguous tensor");
  return tensor.data_ptr<T>();
}

// Null for a tensor that is not given.
inline const float* data_if(const MaybeTensor& tensor) { return tensor ? data(*tensor) : nullptr; }

inline std::span<const int32_t> ints(const MaybeTensor& tensor) {
  if (!tensor) return {};
  return {data<int32_t>(*tensor), size_t(tensor->numel())};
}

// Calls body(elements) for a KV cache, which holds floats, halves or bytes. Its blocks may be
// strided.
template <class Body>
inline void with_cache(const Tensor& cache, Body&& body) {
  TORCH_CHECK(cache.stride(4) == 1 && cache.stride(3) == cache.size(4) &&
                  (cache.size(2) == 1 || cache.stride(2) == cache.size(3) * cache.size(4)),
              "volery: expected a cache whose blocks are each contiguous");
  if (cache.scalar_type() == at::kHalf) return body(cache.data_ptr<at::Half>());
  if (cache.scalar_type() == at::kChar) return body(cache.data_ptr<int8_t>());
  body(cache.data_ptr<float>());
}

// kernels/int8_kv.py says where an 8-bit cache has its scales.
inline int64_t head_dim_of(const Tensor& cache) {
  return cache.size(4) - (cache.scalar_type() == at::kChar ? sizeof(float) : 0);
}

// An uninitialised float tensor for a result. It reuses one of a few buffers, if nothing else holds
// that any more. malloc would hand a large one back to the system, and each layer would fault its
// pages in anew. For a small one, aligned allocation takes longer than many an operator.
inline Tensor new_result(at::IntArrayRef sizes) {
  constexpr size_t kLarge = 128 << 10, kMostBuffers = 8;
  thread_local std::vector<c10::Storage> small, large;  // smallest first
  const size_t bytes = c10::multiply_integers(sizes) * sizeof(float);
  std::vector<c10::Storage>& buffers = bytes < kLarge ? small : large;

  c10::Storage* outgrown = nullptr;
  for (c10::Storage& buffer : buffers) {
    if (buffer.use_count() > 1) continue;
    outgrown = &buffer;
    if (buffer.nbytes() < bytes) continue;
    Tensor result = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(buffer), c10::DispatchKeySet(c10::DispatchKey::CPU),
        caffe2::TypeMeta::Make<float>());
    result.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    return result;
  }
  Tensor result = at::empty(sizes, at::kFloat);
  if (outgrown) {
    *outgrown = result.storage();
  } else if (buffers.size() < kMostBuffers) {
    buffers.push_back(result.storage());
  }
  std::ranges::sort(buffers, {}, &c10::Storage::nbytes);
  return result;
}

// Runs body(i) for i in [0, count) on the team's threads, which take `grain` items at a time as
// they come free. Work of a single grain stays on the calling thread.
template <class Body>
inline void parallel_for(int64_t count, int64_t grain, Body&& body) {
  const int threads = count > grain ? Team::own().size() : 1;
  if (threads == 1) {  // OpenMP would allocate a team even for one
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#pragma omp parallel for schedule(dynamic, grain) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) body(i);
}

// Runs body(i) for i in [0, count). Each thread walks a range of its own, which keeps its reads in
// one stream, and then helps with what is left of the others'.
template <class Body>
inline void parallel_ranges(int64_t count, Body&& body) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> taken = 0;
  };
  const int threads = Team::own().size(), ranges = std::min<int64_t>(count, threads);
  thread_local std::vector<Cursor> kept;
  if (std::ssize(kept) < ranges) kept = std::vector<Cursor>(ranges);
  const std::span<Cursor> cursors(kept.data(), ranges);
  for (Cursor& cursor : cursors) cursor.taken.store(0, std::memory_order_relaxed);
#pragma omp parallel for schedule(static, 1) num_threads(threads) if (ranges > 1)
  for (int own = 0; own < ranges; ++own) {
    for (int turn = 0; turn < ranges; ++turn) {
      const int range = (own + turn) % ranges;
      const int64_t first = count * range / ranges, size = count * (range + 1) / ranges - first;
      std::atomic<int64_t>& taken = cursors[range].taken;
      for (int64_t i; taken < size && (i = taken++) < size;) body(first + i);
    }
  }
}

}  // namespace volery
