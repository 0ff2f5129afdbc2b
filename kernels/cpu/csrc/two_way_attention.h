// An encoder's attention over packed sequences, with no cache.
//
// A job is one KV head of one sequence. It copies that head's keys and values into panels, so that
// both of attention's products are the register tiles of linear.h. A few queries at a time are then
// scored against all the keys that they can see, so the softmax needs no running form.
#pragma once

#include <cmath>
#include <vector>

#include "linear.h"

namespace volery {

struct TwoWayShape {
  int64_t heads, kv_heads, dim, reach;

  int64_t token_floats() const { return (heads + 2 * kv_heads) * dim; }
};

// Floats that start on a vector's boundary, so that no load spans two cache lines.
class Scratch {
 public:
  void resize(int64_t floats) { vectors_.resize(ceil_div(floats, kLanes)); }
  float& operator[](int64_t at) { return reinterpret_cast<float*>(vectors_.data())[at]; }

 private:
  struct alignas(Floats<>) Vector {
    float lanes[kLanes];
  };
  std::vector<Vector> vectors_;
};

class TwoWayWorker {
 public:
  // `qkv` and `out` are at the sequence's first token.
  void run(const TwoWayShape& shape, const float* qkv, float* out, int length, int kv_head) {
    shape_ = shape;
    length_ = length;
    next_keys_ = qkv + (shape.heads + kv_head + 1) * shape.dim;
    pack(next_keys_ - shape.dim);
    const int64_t group = shape.heads / shape.kv_heads;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for_row_tiles(length, [&](int first, auto height) {
        attend<height()>(qkv + head * shape.dim, out + head * shape.dim, first);
      });
    }
  }

 private:
  static constexpr int kTokensAhead = 8;

  // A head is a short run in each long row, a pattern that the CPU's own prefetcher misses.
  void fetch(const float* head) const {
    for (int64_t d = 0; d < shape_.dim; d += 64 / sizeof(float)) __builtin_prefetch(head + d, 0, 2);
  }

  // Keys become [panel of keys][dim][kPanel], scaled so that scores are in base 2. Values become
  // [panel of dim][key][kPanel]. What pads them is stale, and reaches no result.
  void pack(const float* key) {
    const int64_t dim = shape_.dim, padded = padded_length();
    const float scale = kLog2E / std::sqrt(float(dim));
    keys_.resize(padded * dim);
    values_.resize(ceil_div(dim, kPanel) * padded * kPanel);
    scores_.resize(kTileRows * padded);
    queries_.resize(kTileRows * dim);
    for (int t = 0; t < length_; ++t, key += shape_.token_floats()) {
      fetch(key + kTokensAhead * shape_.token_floats());
      fetch(key + kTokensAhead * shape_.token_floats() + shape_.kv_heads * dim);
      float* column = &keys_[t / kPanel * dim * kPanel + t % kPanel];
      for (int64_t d = 0; d < dim; ++d) column[d * kPanel] = key[d] * scale;
      const float* value = key + shape_.kv_heads * dim;
      for (int64_t d = 0; d < dim; d += kLanes) {
        float* row = &values_[(d / kPanel * padded + t) * kPanel + d % kPanel];
        store(row, load_some(value + d, dim - d));
      }
    }
  }

  // The queries of one head, from token `first` on.
  template <int Rows>
  void attend(const float* q, float* out, int first) {
    const int64_t dim = shape_.dim;
    const int from = seen_from(first) / kPanel * kPanel, to = seen_to(first + Rows - 1);
    const int count = ceil_div(to - from, kPanel) * kPanel;
    for (int r = 0; r < Rows; ++r) {
      const float* query = q + (first + r) * shape_.token_floats();
      for (int64_t d = 0; d < dim; d += kLanes) {
        store_some(&queries_[r * dim + d], load_some(query + d, dim - d), dim - d);
      }
    }

    PanelRow sums[Rows];
    for (int key = 0; key < count; key += kPanel) {
      const float* panel = &keys_[(from + key) * dim];
      product_tile<Rows, 3>(&queries_[0], dim, dim, panel, sums);
      for (int r = 0; r < Rows; ++r) {
        store(&scores_[r * count + key], sums[r].left);
        store(&scores_[r * count + key + kLanes], sums[r].right);
      }
    }
    float inverse_mass[Rows];
    for (int r = 0; r < Rows; ++r) {
      // The next rows' queries, and this row's part of the next job.
      fetch(q + (first + Rows + r) * shape_.token_floats());
      fetch(next_keys_ + (first + r) * shape_.token_floats());
      fetch(next_keys_ + (first + r) * shape_.token_floats() + shape_.kv_heads * dim);
      float* row = &scores_[r * count];
      std::fill(row, row + seen_from(first + r) - from, -kInfinity);
      std::fill(row + seen_to(first + r) - from, row + count, -kInfinity);
      inverse_mass[r] = 1 / soften(row, count);
    }
    for (int64_t d = 0; d < dim; d += kPanel) {
      const float* panel = &values_[d * padded_length() + from * kPanel];
      product_tile<Rows, 3>(&scores_[0], count, to - from, panel, sums);
      for (int r = 0; r < Rows; ++r) {
        float* row = out + (first + r) * shape_.heads * dim + d;
        store_some(row, sums[r].left * inverse_mass[r], dim - d);
        if (dim - d <= kLanes) continue;
        store_some(row + kLanes, sums[r].right * inverse_mass[r], dim - d - kLanes);
      }
    }
  }

  // Turns scores into weights, and returns their sum.
  static float soften(float* scores, int count) {
    Floats<> left = -kInfinity - Floats<>{}, right = left;
    for (int i = 0; i < count; i += kPanel) {
      left = max(left, load<Floats<>>(scores + i));
      right = max(right, load<Floats<>>(scores + i + kLanes));
    }
    const float peak = max_of(max(left, right));
    Floats<> mass = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats<> weights = exp2_negative(load<Floats<>>(scores + i) - peak);
      store(scores + i, weights);
      mass += weights;
    }
    return sum_of(mass);
  }

  int seen_from(int token) const { return std::max<int64_t>(token - shape_.reach, 0); }
  int seen_to(int token) const { return std::min<int64_t>(token + shape_.reach + 1, length_); }
  int64_t padded_length() const { return ceil_div(length_, kPanel) * kPanel; }

  TwoWayShape shape_;
  int length_;
  const float* next_keys_;
  Scratch keys_, values_, queries_, scores_;
};

inline Tensor two_way_attention(const Tensor& qkv, const Tensor& starts, int64_t kv_heads,
                                int64_t reach) {
  TORCH_CHECK(qkv.dim() == 3 && kv_heads > 0 && qkv.size(1) > 2 * kv_heads &&
                  qkv.size(1) % kv_heads == 0 && reach >= 0,
              "volery::two_way_attention: qkv ", qkv.sizes(), " does not fit its KV heads");
  const int64_t tokens = qkv.size(0), sequences = starts.numel() - 1;
  const TwoWayShape shape{qkv.size(1) - 2 * kv_heads, kv_heads, qkv.size(2),
                          reach ? reach : tokens};
  const int32_t* start = data<int32_t>(starts);
  TORCH_CHECK(sequences >= 0 && start[0] >= 0 && start[sequences] <= tokens &&
                  std::is_sorted(start, start + sequences + 1),
              "volery::two_way_attention: a sequence lies outside the batch");
  Tensor result = new_result({tokens, shape.heads, shape.dim});
  const float* in = data(qkv);
  float* out = data(result);
  parallel_ranges(sequences * kv_heads, [&](int64_t job) {
    thread_local TwoWayWorker worker;
    const int64_t first = start[job / kv_heads], length = start[job / kv_heads + 1] - first;
    worker.run(shape, in + first * shape.token_floats(), out + first * shape.heads * shape.dim,
               length, job % kv_heads);
  });
  return result;
}

}  // namespace volery
