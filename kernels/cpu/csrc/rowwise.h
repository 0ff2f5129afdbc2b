// The operations that treat each token alone: the norms, the gated activation, RoPE and the KV
// write.
#pragma once

#include <cmath>
#include <vector>

#include "op.h"

namespace volery {

// Tokens a thread takes at a time. Fewer than this are not worth waking a second thread for.
constexpr int64_t kRowGrain = 16;

inline float sum_of_squares(const float* x, int64_t size) {
  Floats<> squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats<> v = load_some(x + i, size - i);
    squares += v * v;
  }
  return sum_of(squares);
}

inline void normalise(const float* x, const float* weight, float* out, int64_t size, float eps) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, size) / size + eps);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

inline Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  const int64_t size = x.size(-1);
  TORCH_CHECK(weight.numel() == size, "volery::rms_norm: the weight does not fit x");
  Tensor result = new_result(x.sizes());
  const float *in = data(x), *scale = data(weight);
  float* out = data(result);
  parallel_for(x.numel() / size, kRowGrain,
               [&](int64_t t) { normalise(in + t * size, scale, out + t * size, size, eps); });
  return result;
}

inline Tensor layer_norm(const Tensor& x, const MaybeTensor& residual, const Tensor& weight,
                         const MaybeTensor& bias, double eps) {
  const int64_t size = x.size(-1);
  TORCH_CHECK(weight.numel() == size && (!bias || bias->numel() == size) &&
                  (!residual || residual->sizes() == x.sizes()),
              "volery::layer_norm: the weight, the bias or the residual does not fit x");
  Tensor result = new_result(x.sizes());
  const float *in = data(x), *added = data_if(residual);
  const float *scale = data(weight), *shift = data_if(bias);
  float* out = data(result);
  parallel_for(x.numel() / size, kRowGrain, [&](int64_t t) {
    float* row = out + t * size;
    Floats<> sums = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      Floats<> v = load_some(in + t * size + i, size - i);
      if (added) v += load_some(added + t * size + i, size - i);
      store_some(row + i, v, size - i);
      sums += v;
    }
    const float mean = sum_of(sums) / size;
    for (int64_t i = 0; i < size; ++i) row[i] -= mean;
    normalise(row, scale, row, size, eps);
    for (int64_t i = 0; shift && i < size; ++i) row[i] += shift[i];
  });
  return result;
}

inline Tensor gated_rows(const Tensor& gate_up, Floats<> (*activation)(Floats<>)) {
  const int64_t tokens = gate_up.size(0), size = gate_up.size(1) / 2;
  Tensor result = new_result({tokens, size});
  const float* in = data(gate_up);
  float* out = data(result);
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    const float *gates = in + 2 * t * size, *ups = gates + size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats<> gate = load_some(gates + i, size - i), up = load_some(ups + i, size - i);
      store_some(out + t * size + i, activation(gate) * up, size - i);
    }
  });
  return result;
}

inline Tensor silu_mul(const Tensor& gate_up) { return gated_rows(gate_up, silu); }

// Rotates the pairs (i, i + half) of one head, and copies what follows them.
inline void rotate(const float* x, const float* cos_sin, float* __restrict out, int64_t half,
                   int64_t dim) {
  std::copy(x + 2 * half, x + dim, out + 2 * half);
  for (int64_t i = 0; i < half; ++i) {
    const float cos = cos_sin[i], sin = cos_sin[half + i];
    out[i] = x[i] * cos - x[half + i] * sin;
    out[half + i] = x[half + i] * cos + x[i] * sin;
  }
}

// Writes a key or a value into a cache. If that has 8 bits, its scale goes to tile[scale_at].
template <class T>
void store_head(const float* x, int64_t dim, T* out, int64_t stride, T* tile, int64_t scale_at) {
  if constexpr (std::is_same_v<T, int8_t>) {
    float size = 1e-30f, spoilt = 0;  // NaN, unless all are finite
    for (int64_t d = 0; d < dim; ++d) size = std::max(size, std::abs(x[d])), spoilt += x[d] * 0;
    const float factor = 127 / size;
    for (int64_t d = 0; d < dim; ++d) out[d * stride] = std::lrint(x[d] * factor);
    store(tile + scale_at, size / 127 + spoilt);
  } else {
    for (int64_t d = 0; d < dim; ++d) out[d * stride] = x[d];
  }
}

// Within a block, keys are stored transposed, [head_dim][block_size]: see attention.h.
inline Tensor rope_store(const Tensor& qkv, const Tensor& cache, const Tensor& positions,
                         const Tensor& slots, const Tensor& rope, const MaybeTensor& qk_norm,
                         double eps, bool stores) {
  const int64_t tokens = qkv.size(0), blocks = cache.size(1), kv_heads = stores ? cache.size(2) : 0;
  const int64_t block_size = cache.size(3), dim = head_dim_of(cache), values = cache.stride(0);
  const int64_t heads = qkv.size(1) / dim - 2 * kv_heads, half = rope.size(1) / 2;
  const int64_t norms = qk_norm ? qk_norm->numel() / dim : 0, block_stride = cache.stride(1);
  const int64_t cache_width = cache.size(4);
  TORCH_CHECK(positions.numel() == tokens && slots.numel() == tokens && 2 * half <= dim,
              "volery::rope_store: the batch does not fit qkv");
  const int32_t *position = data<int32_t>(positions), *slot = data<int32_t>(slots);
  for (int64_t t = 0; t < tokens; ++t) {
    TORCH_CHECK(0 <= position[t] && position[t] < rope.size(0) && 0 <= slot[t] &&
                    slot[t] < blocks * block_size,
                "volery::rope_store: token ", t, " lies outside the cache or the RoPE table");
  }
  Tensor result = new_result({tokens, heads, dim});
  const float *in = data(qkv), *table = data(rope), *norm = data_if(qk_norm);
  float* q = data(result);

  auto token = [&](int64_t t, auto* keys) {
    thread_local std::vector<float> normed, key;
    normed.resize(dim);
    key.resize(dim);
    const float* head = in + t * (heads + 2 * kv_heads) * dim;
    const float* cos_sin = table + position[t] * 2 * half;
    auto prepared = [&](int which, const float* x) -> const float* {
      if (which >= norms) return x;
      normalise(x, norm + which * dim, normed.data(), dim, eps);
      return normed.data();
    };
    for (int64_t h = 0; h < heads; ++h, head += dim) {
      rotate(prepared(0, head), cos_sin, q + (t * heads + h) * dim, half, dim);
    }
    const int64_t block = slot[t] / block_size, offset = slot[t] % block_size;
    for (int64_t h = 0; h < kv_heads; ++h, head += dim) {
      auto* tile = keys + block * block_stride + h * block_size * cache_width;
      const int64_t scale_at = block_size * dim + offset * sizeof(float);
      rotate(prepared(1, head), cos_sin, key.data(), half, dim);
      store_head(key.data(), dim, tile + offset, block_size, tile, scale_at);
      store_head(prepared(2, head + kv_heads * dim), dim, tile + values + offset * dim, 1,
                 tile + values, scale_at);
    }
  };
  with_cache(cache, [&](auto* keys) {
    parallel_for(tokens, kRowGrain, [&](int64_t t) { token(t, keys); });
  });
  return result;
}

}  // namespace volery
