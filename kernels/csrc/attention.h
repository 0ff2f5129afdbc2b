// Paged causal attention with grouped heads, for prefill and decode alike.
//
// A task is one KV head and a run of one sequence's queries. Its rows are the (token, query head)
// pairs that read that KV head, so each key and value is loaded once for the whole group. It walks
// the keys a span at a time with an online softmax. Both products are register tiles that multiply
// a broadcast scalar by two vectors, with no horizontal sums: that is why a block stores its keys
// as [head_dim][block_size] and its values as [block_size][head_dim].
#pragma once

#include <cmath>
#include <vector>

#include "op.h"

namespace volery {

constexpr int kSpan = 128;     // keys between two softmax updates
constexpr int kTaskRows = 48;  // rows of a task, roughly

struct AttentionShape {
  int64_t heads, kv_heads, block_size, dim;
};

struct AttentionTask {
  const float* q;  // the first row; `out` has the same layout
  float* out;
  const float *keys, *values;  // this KV head's part of block 0
  const int32_t* blocks;
  int tokens;
  int first_key;  // the first query's own index among the sequence's keys
};

// N is the vector width: it divides the block size, and 2 * N divides the head size.
template <int N>
class AttentionWorker {
  using V = Floats<N>;

 public:
  void run(const AttentionShape& shape, const AttentionTask& task) {
    const int group = shape.heads / shape.kv_heads, rows = task.tokens * group;
    dim_ = shape.dim;
    auto row_offset = [&](int r) { return (r / group * shape.heads + r % group) * dim_; };

    q_.resize(rows * dim_);
    scores_.resize(rows * kSpan);
    sums_.assign(rows * dim_, 0);
    peak_.assign(rows, std::numeric_limits<float>::lowest());
    mass_.assign(rows, 0);
    const float scale = 1 / std::sqrt(float(dim_));
    for (int r = 0; r < rows; ++r) {
      const float* q = task.q + row_offset(r);
      for (int d = 0; d < dim_; ++d) q_[r * dim_ + d] = q[d] * scale;
    }

    const int end = task.first_key + task.tokens;
    for (int start = 0; start < end; start += kSpan) {
      const int count = std::min(kSpan, end - start);
      locate(shape, task, start, count);
      for (int key = 0; key < count; key += 2 * N) {
        for_row_tiles(
            rows, [&](int row, auto height) { score_tile<height()>(row, key, shape.block_size); });
      }
      for (int r = 0; r < rows; ++r) soften(r, count, task.first_key + r / group - start);
      for (int d = 0; d < dim_; d += 2 * N) {
        for_row_tiles(rows, [&](int row, auto height) { value_tile<height()>(row, d, count); });
      }
    }

    for (int r = 0; r < rows; ++r) {
      float* out = task.out + row_offset(r);
      const float inverse = 1 / mass_[r];
      for (int d = 0; d < dim_; ++d) out[d] = sums_[r * dim_ + d] * inverse;
    }
  }

 private:
  // Looks up each run of N keys in the block table. An odd last run is repeated, to fill its tile.
  void locate(const AttentionShape& shape, const AttentionTask& task, int start, int count) {
    const int runs = ceil_div(count, N), block_size = shape.block_size;
    for (int i = 0; i < runs; ++i) {
      const int key = start + i * N, offset = key % block_size;
      const int64_t tile = task.blocks[key / block_size] * shape.kv_heads * block_size * dim_;
      keys_[i] = task.keys + tile + offset;
      values_[i] = task.values + tile + offset * dim_;
    }
    keys_[runs] = keys_[runs - 1];
    values_[runs] = values_[runs - 1];
  }

  // scores[row.., key..] = q . k. The same keys' values are fetched into the cache meanwhile.
  template <int Rows>
  void score_tile(int row, int key, int64_t key_stride) {
    V sums[Rows][2] = {};
    const int64_t dim = dim_;
    const float *q = &q_[row * dim], *left = keys_[key / N], *right = keys_[key / N + 1];
    const float *left_values = values_[key / N], *right_values = values_[key / N + 1];
    for (int64_t d = 0; d < dim; ++d) {
      if (row == 0) __builtin_prefetch((d & 1 ? right_values : left_values) + (d & ~1) * N);
      const V a = load<V>(left + d * key_stride), b = load<V>(right + d * key_stride);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        sums[r][0] += q[r * dim + d] * a;
        sums[r][1] += q[r * dim + d] * b;
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      store(&scores_[(row + r) * kSpan + key], sums[r][0]);
      store(&scores_[(row + r) * kSpan + key + N], sums[r][1]);
    }
  }

  // Turns a row's scores into weights, and rescales its sums to the new peak. Keys after `last`
  // are replaced, not multiplied by zero: an unused slot may hold NaN.
  void soften(int row, int count, int last) {
    float* scores = &scores_[row * kSpan];
    const int padded = ceil_div(count, N) * N;
    std::fill(scores + std::clamp(last + 1, 0, count), scores + padded, -kInfinity);
    V peaks = peak_[row] - V{};
    for (int i = 0; i < padded; i += N) peaks = max(peaks, load<V>(scores + i));
    const float peak = max_of(peaks);
    V mass = {};
    for (int i = 0; i < padded; i += N) {
      const V weights = exp_negative(load<V>(scores + i) - peak);
      store(scores + i, weights);
      mass += weights;
    }
    if (peak != peak_[row] && mass_[row] != 0) {
      const float shrink = std::exp(peak_[row] - peak);
      for (int d = 0; d < dim_; ++d) sums_[row * dim_ + d] *= shrink;
      mass_[row] *= shrink;
    }
    peak_[row] = peak;
    mass_[row] += sum_of(mass);
  }

  // sums[row.., d..] += weights . v, over written slots only.
  template <int Rows>
  void value_tile(int row, int d, int count) {
    const int64_t dim = dim_;
    const float* weights = &scores_[row * kSpan];
    float* out = &sums_[row * dim + d];
    V sums[Rows][2];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] = load<V>(out + r * dim);
      sums[r][1] = load<V>(out + r * dim + N);
    }
    for (int first = 0; first < count; first += N) {
      const float* value = values_[first / N] + d;
      const int end = std::min(first + N, count);
#pragma GCC unroll 1
      for (int key = first; key < end; ++key, value += dim) {
        const V a = load<V>(value), b = load<V>(value + N);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          sums[r][0] += weights[r * kSpan + key] * a;
          sums[r][1] += weights[r * kSpan + key] * b;
        }
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      store(out + r * dim, sums[r][0]);
      store(out + r * dim + N, sums[r][1]);
    }
  }

  int64_t dim_;
  std::vector<float> q_, scores_, sums_, peak_, mass_;
  const float *keys_[kSpan / N + 1], *values_[kSpan / N + 1];
};

template <int N>
void run_attention(const AttentionShape& shape, const std::vector<AttentionTask>& tasks) {
  parallel_for(tasks.size(), 1, [&](int64_t i) {
    thread_local AttentionWorker<N> worker;
    worker.run(shape, tasks[tasks.size() - 1 - i]);  // late queries see most keys: start with them
  });
}

inline Tensor attention(const Tensor& q, const Tensor& cache, const Tensor& query_starts,
                        const Tensor& kv_lens, const Tensor& table_starts,
                        const Tensor& block_table) {
  const AttentionShape shape{q.size(1), cache.size(2), cache.size(3), cache.size(4)};
  const auto [heads, kv_heads, block_size, dim] = shape;
  TORCH_CHECK(q.size(2) == dim && heads % kv_heads == 0 && block_size % 4 == 0 && dim % 8 == 0,
              "volery::attention: q ", q.sizes(), " does not fit the cache ", cache.sizes());
  const int64_t sequences = kv_lens.numel(), group = heads / kv_heads;
  TORCH_CHECK(query_starts.numel() == sequences + 1 && table_starts.numel() == sequences,
              "volery::attention: the batch's tensors differ in length");
  Tensor result = at::empty(q.sizes(), q.options());
  const float *queries = data(q), *keys = data(cache), *values = keys + cache.stride(0);
  float* out = data(result);
  const int32_t *starts = data<int32_t>(query_starts), *lens = data<int32_t>(kv_lens);
  const int32_t *tables = data<int32_t>(table_starts), *blocks = data<int32_t>(block_table);

  std::vector<AttentionTask> tasks;
  const int task_tokens = std::max<int>(1, kTaskRows / group);
  for (int64_t s = 0; s < sequences; ++s) {
    const int end = starts[s + 1];
    TORCH_CHECK(end <= q.size(0) && end - starts[s] <= lens[s] &&
                    tables[s] + ceil_div(lens[s], block_size) <= block_table.numel(),
                "volery::attention: sequence ", s, " lies outside the batch");
    for (int64_t h = 0; h < kv_heads; ++h) {
      for (int t = starts[s]; t < end; t += task_tokens) {
        const int64_t row = (t * heads + h * group) * dim, tile = h * block_size * dim;
        tasks.push_back({queries + row, out + row, keys + tile, values + tile, blocks + tables[s],
                         std::min(task_tokens, end - t), lens[s] - (end - t)});
      }
    }
  }
  if (block_size % kLanes == 0 && dim % (2 * kLanes) == 0) {
    run_attention<kLanes>(shape, tasks);
  } else {
    run_attention<4>(shape, tasks);
  }
  return result;
}

}  // namespace volery
