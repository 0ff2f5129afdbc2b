// Penalties, top-k, top-p and the Gumbel-max draw, with no sort.
#pragma once

#include <cmath>
#include <vector>

#include "op.h"

namespace volery {

inline void penalize(const Tensor& logits, const Tensor& logit_rows, const Tensor& table_rows,
                     const Tensor& lengths, const Tensor& ids, const Tensor& terms) {
  const int64_t count = logit_rows.numel(), size = logits.size(1), width = ids.size(1);
  TORCH_CHECK(
      table_rows.numel() == count && lengths.numel() == count && terms.numel() == 2 * ids.numel(),
      "volery::penalize: the tensors do not fit each other");
  const int32_t *to = data<int32_t>(logit_rows), *from = data<int32_t>(table_rows);
  const int32_t *length = data<int32_t>(lengths), *all_ids = data<int32_t>(ids);
  const float* all_terms = data(terms);
  float* out = data(logits);
  for (int64_t r = 0; r < count; ++r) {
    TORCH_CHECK(0 <= to[r] && to[r] < logits.size(0) && 0 <= from[r] && from[r] < ids.size(0) &&
                    length[r] <= width,
                "volery::penalize: row ", r, " lies outside the logits or the table");
  }
  parallel_for(count, 8, [&](int64_t r) {
    constexpr int kAhead = 32;  // each entry's score is in a cache line of its own
    float* scores = out + to[r] * size;
    const int32_t* id = all_ids + from[r] * width;
    const float* term = all_terms + 2 * from[r] * width;
    for (int i = 0; i < length[r]; ++i) {
      if (i + kAhead < length[r]) __builtin_prefetch(scores + id[i + kAhead], 1);
      if (id[i] < 0 || id[i] >= size) continue;
      const float score = scores[id[i]], factor = term[2 * i];
      const float scaled[] = {score * factor, score / factor};  // a branch could not be predicted
      scores[id[i]] = scaled[score > 0] + term[2 * i + 1];
    }
  });
}

// Maps a float's bits to an integer of the same order, and back: the map is its own inverse.
inline int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The highest score t at which the weights of the scores >= t reach `target`, by bisection over
// the floats in [low, high]. With no weights, each score counts as one.
inline float threshold(const float* scores, const float* weights, int64_t size, float low,
                       float high, float target) {
  auto as_float = [](int64_t key) { return std::bit_cast<float>(ordered(key)); };
  int64_t reached = ordered(std::bit_cast<int32_t>(low));
  int64_t missed = int64_t(ordered(std::bit_cast<int32_t>(high))) + 1;
  while (missed - reached > 1) {
    const int64_t middle = (reached + missed) >> 1;
    const float level = as_float(middle);
    Floats<> total = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats<> weight = weights ? load<Floats<>>(weights + i) : 1 - Floats<>{};
      total += load_some(scores + i, size - i, -kInfinity) >= level ? weight : Floats<>{};
    }
    (sum_of(total) >= target ? reached : missed) = middle;
  }
  return as_float(reached);
}

inline float row_floor(const float* scores, int64_t size, int32_t top_k, float top_p) {
  Floats<> peaks = -kInfinity - Floats<>{};
  for (int64_t i = 0; i < size; i += kLanes) {
    peaks = max(peaks, load_some(scores + i, size - i, -kInfinity));
  }
  const float peak = max_of(peaks);
  const float floor = top_k < size ? threshold(scores, nullptr, size, -kInfinity, peak, top_k)
                                   : *std::min_element(scores, scores + size);
  if (top_p >= 1) return floor;

  thread_local std::vector<float> weights;
  weights.resize(size + kLanes);
  Floats<> mass = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats<> v = load_some(scores + i, size - i, -kInfinity);
    const Floats<> weight = v >= floor ? exp_negative(v - peak) : Floats<>{};
    store(&weights[i], weight);
    mass += weight;
  }
  return threshold(scores, weights.data(), size, floor, peak, top_p * sum_of(mass));
}

inline Tensor score_floor(const Tensor& scores, const Tensor& top_k, const Tensor& top_p) {
  const int64_t rows = scores.size(0), size = scores.size(1);
  TORCH_CHECK(top_k.numel() == rows && top_p.numel() == rows,
              "volery::score_floor: one k, p a row");
  Tensor result = at::empty({rows}, scores.options());
  const float *in = data(scores), *p = data(top_p);
  const int32_t* k = data<int32_t>(top_k);
  float* out = data(result);
  parallel_for(rows, 1, [&](int64_t r) { out[r] = row_floor(in + r * size, size, k[r], p[r]); });
  return result;
}

// MurmurHash3's 32-bit finaliser.
inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

inline int64_t row_draw(const float* scores, int64_t size, float floor, uint64_t key) {
  float best = -kInfinity;
  int64_t winner = 0;
  for (int64_t id = 0; id < size; ++id) {
    if (scores[id] < floor) continue;
    const uint32_t bits = mix(mix(id ^ uint32_t(key)) ^ uint32_t(key >> 32));
    // The noise is below -ln(uniform), which the leading zeros bound: few ids need a logarithm.
    if (scores[id] + (std::countl_zero(bits) + 1) * 0.6932f <= best) continue;
    const float uniform = std::min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    const float noisy = scores[id] - std::log(-std::log1p(-uniform));
    if (noisy > best) best = noisy, winner = id;
  }
  return winner;
}

inline Tensor gumbel_argmax(const Tensor& scores, const Tensor& floor, const Tensor& keys) {
  const int64_t rows = scores.size(0), size = scores.size(1);
  TORCH_CHECK(floor.numel() == rows && keys.numel() == rows,
              "volery::gumbel_argmax: one key a row");
  Tensor result = at::empty({rows}, keys.options());
  const float *in = data(scores), *low = data(floor);
  const int64_t* key = data<int64_t>(keys);
  int64_t* out = data<int64_t>(result);
  parallel_for(rows, 1, [&](int64_t r) { out[r] = row_draw(in + r * size, size, low[r], key[r]); });
  return result;
}

}  // namespace volery
