// Paged causal attention with grouped heads, for prefill and decode alike.
//
// A task is one KV head and a run of one sequence's queries. Its rows are the (token, query head)
// pairs that read that KV head, so each key and value is loaded once for the whole group. It walks
// the keys a span at a time with an online softmax. Both products are register tiles that multiply
// a broadcast scalar by two vectors, with no horizontal sums: that is why a block stores its keys
// as [head_dim][block_size] and its values as [block_size][head_dim].
//
// Keys that all of a task's tokens have in their gap, or behind their window, are skipped. A beam's
// suffix is read slot by slot. The tasks of sequences that share a prefix run together: all rows
// take in the prefix, and then each goes on alone, with the same running softmax.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "simd.h"

namespace volery {

constexpr int kSpan = 128;     // keys between two softmax updates
constexpr int kTaskRows = 48;  // rows of a task, roughly

struct AttentionShape {
  int64_t heads, kv_heads, block_size, dim;
  int64_t suffix_width, block_stride;
  int64_t window;  // 0 for none
};

struct AttentionTask {
  const float* q;  // the first row; `out` has the same layout
  float* out;
  int64_t keys, values;  // where in the cache this KV head's part of block 0 is
  const int32_t* blocks;
  const int32_t *gaps, *suffixes;  // the first token's, or null
  const float* sinks;              // of the KV head's query heads, or null
  int tokens;
  int end;  // the keys that the last token sees; without suffixes, each before it sees one fewer
};

// N is the vector width: it divides the block size, and 2 * N divides the head size. The cache
// holds T.
template <int N, class T>
class AttentionWorker {
  using V = Floats<N>;
  static constexpr bool kScaled = std::is_same_v<T, int8_t>;

 public:
  // Several tasks must have one token each, and the same first `shared` keys.
  void run(const AttentionShape& shape, const T* cache, std::span<const AttentionTask> tasks,
           int shared) {
    cache_ = cache;
    const int group = shape.heads / shape.kv_heads, each = tasks[0].tokens * group;
    const int rows = each * tasks.size();
    dim_ = shape.dim;
    auto row_offset = [&](int r) { return (r % each / group * shape.heads + r % group) * dim_; };

    q_.resize(rows * dim_);
    scores_.resize(rows * kSpan);
    sums_.assign(rows * dim_, 0);
    peak_.assign(rows, std::numeric_limits<float>::lowest());
    mass_.assign(rows, 0);
    const float scale = kLog2E / std::sqrt(float(dim_));  // scores are in base 2
    for (int r = 0; r < rows; ++r) {
      const float* q = tasks[r / each].q + row_offset(r);
      for (int d = 0; d < dim_; ++d) q_[r * dim_ + d] = q[d] * scale;
      if (tasks[0].sinks) peak_[r] = tasks[0].sinks[r % group] * kLog2E, mass_[r] = 1;
    }

    attend(shape, tasks[0], 0, rows, 0, shared);
    for (int first = 0; const AttentionTask& task : tasks) {
      int skip_from = 0, skip_to = task.gaps ? task.end : 0;
      for (int t = 0; task.gaps && t < task.tokens; ++t) {
        skip_from = std::max(skip_from, task.gaps[2 * t]);
        skip_to = std::min(skip_to, task.gaps[2 * t + 1] / N * N);
      }
      if (skip_from >= skip_to) skip_from = skip_to = shared;
      if (shape.window)
        skip_to = std::max<int>(task.end - task.tokens + 1 - shape.window, 0) / N * N;
      attend(shape, task, first, each, shared, skip_from);
      attend(shape, task, first, each, skip_to, task.end);
      first += each;
    }

    for (int r = 0; r < rows; ++r) {
      if (tasks[0].suffixes) attend_suffix(shape, tasks[0], r);
      float* out = tasks[r / each].out + row_offset(r);
      const float inverse = 1 / mass_[r];
      for (int d = 0; d < dim_; ++d) out[d] = sums_[r * dim_ + d] * inverse;
    }
  }

 private:
  // Some rows take in the keys from `from`, a multiple of N, up to `to`.
  void attend(const AttentionShape& shape, const AttentionTask& task, int first, int rows, int from,
              int to) {
    const int group = shape.heads / shape.kv_heads;
    for (int start = from; start < to; start += kSpan) {
      const int count = std::min(kSpan, to - start);
      locate(shape, task, start, count);
      for (int key = 0; key < count; key += 2 * N) {
        for_row_tiles(rows, [&](int row, auto height) {
          score_tile<height()>(first + row, key, shape.block_size, row == 0);
        });
      }
      for (int r = 0; r < rows; ++r) {
        const int token = std::min(r / group, task.tokens - 1);
        if constexpr (kScaled) scale(first + r, count, key_scales_);
        if (task.gaps)
          hide(first + r, task.gaps[2 * token] - start, task.gaps[2 * token + 1] - start);
        const int later = task.suffixes ? 0 : task.tokens - 1 - token;
        if (shape.window) hide(first + r, 0, task.end - later - shape.window - start);
        soften(first + r, count, task.end - later - start);
        if constexpr (kScaled) scale(first + r, count, value_scales_);
      }
      for (int d = 0; d < dim_; d += 2 * N) {
        for_row_tiles(rows,
                      [&](int row, auto height) { value_tile<height()>(first + row, d, count); });
      }
    }
  }

  void attend_suffix(const AttentionShape& shape, const AttentionTask& task, int row) {
    const int64_t dim = dim_, block_size = shape.block_size;
    const int32_t* slots =
        task.suffixes + row / (shape.heads / shape.kv_heads) * shape.suffix_width;
    const int length = std::find(slots, slots + shape.suffix_width, -1) - slots;
    auto tile = [&](int slot) { return slot / block_size * shape.block_stride; };
    const float* q = &q_[row * dim];
    float *scores = &scores_[row * kSpan], *sums = &sums_[row * dim];
    for (int start = 0; start < length; start += kSpan, slots += kSpan) {
      const int count = std::min(kSpan, length - start);
      for (int i = 0; i < count; ++i) {
        const T* key = cache_ + task.keys + tile(slots[i]) + slots[i] % block_size;
        float parts[4] = {};  // four sums, so that none waits for another
        for (int64_t d = 0; d < dim; d += 4) {
          for (int j = 0; j < 4; ++j) parts[j] += q[d + j] * float(key[(d + j) * block_size]);
        }
        scores[i] = parts[0] + parts[1] + parts[2] + parts[3];
      }
      soften(row, count, count);
      for (int i = 0; i < count; ++i) {
        const T* value = cache_ + task.values + tile(slots[i]) + slots[i] % block_size * dim;
        for (int64_t d = 0; d < dim; d += N) {
          store(sums + d, load<V>(sums + d) + scores[i] * load_floats<N>(value + d));
        }
      }
    }
  }

  // An 8-bit key's scale goes into its score, and a value's into its weight.
  void scale(int row, int count, const float* scales) {
    float* scores = &scores_[row * kSpan];
    for (int i = 0; i < count; i += N) store(scores + i, load<V>(scores + i) * load<V>(scales + i));
  }

  // A hidden score is replaced, not multiplied by zero: an unused slot may hold NaN.
  void hide(int row, int from, int to) {
    float* scores = &scores_[row * kSpan];
    for (int i = std::max(from, 0); i < std::min(to, kSpan); ++i) scores[i] = -kInfinity;
  }

  // Looks up each run of N keys in the block table. An odd last run is repeated, to fill its tile.
  void locate(const AttentionShape& shape, const AttentionTask& task, int start, int count) {
    const int runs = ceil_div(count, N), block_size = shape.block_size;
    for (int i = 0; i < runs; ++i) {
      const int key = start + i * N, offset = key % block_size;
      const int64_t tile = task.blocks[key / block_size] * shape.block_stride;
      keys_[i] = cache_ + task.keys + tile + offset;
      for (int j = 0; j < N; ++j) {
        values_[i * N + j] = cache_ + task.values + tile + (offset + j) * dim_;
      }
      if constexpr (kScaled) {
        const T* scales = cache_ + tile + block_size * dim_ + offset * sizeof(float);
        store(key_scales_ + i * N, load<V>(scales + task.keys));
        store(value_scales_ + i * N, load<V>(scales + task.values));
      }
    }
    keys_[runs] = keys_[runs - 1];
    values_[runs * N] = values_[(runs - 1) * N];
  }

  // scores[row.., key..] = q . k. The first tile fetches the same keys' values meanwhile.
  template <int Rows>
  void score_tile(int row, int key, int64_t key_stride, bool fetch) {
    V sums[Rows][2] = {};
    const int64_t dim = dim_;
    const float* q = &q_[row * dim];
    const T *left = keys_[key / N], *right = keys_[key / N + 1];
    const T *left_values = values_[key], *right_values = values_[key + N];
    for (int64_t run = 0; run < dim; run += 8) {
      for (int at = 0; fetch && at < 8 * N; at += 64 / sizeof(T)) {
        __builtin_prefetch(left_values + run * N + at);
        __builtin_prefetch(right_values + run * N + at);
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i, left += key_stride, right += key_stride) {
        const V a = load_floats<N>(left), b = load_floats<N>(right);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          sums[r][0] += q[r * dim + run + i] * a;
          sums[r][1] += q[r * dim + run + i] * b;
        }
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      store(&scores_[(row + r) * kSpan + key], sums[r][0]);
      store(&scores_[(row + r) * kSpan + key + N], sums[r][1]);
    }
  }

  // Turns a row's scores into weights, and rescales its sums to the new peak. The row sees the
  // first `visible` of the span's keys.
  void soften(int row, int count, int visible) {
    float* scores = &scores_[row * kSpan];
    const int padded = ceil_div(count, N) * N;
    hide(row, std::min(visible, count), padded);
    V peaks = peak_[row] - V{};
    for (int i = 0; i < padded; i += N) peaks = max(peaks, load<V>(scores + i));
    const float peak = max_of(peaks);
    V mass = {};
    for (int i = 0; i < padded; i += N) {
      const V weights = exp2_negative(load<V>(scores + i) - peak);
      store(scores + i, weights);
      mass += weights;
    }
    if (peak != peak_[row] && mass_[row] != 0) {
      const float shrink = std::exp2(peak_[row] - peak);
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
#pragma GCC unroll 4
    for (int key = 0; key < count; ++key) {
      const V a = load_floats<N>(values_[key] + d), b = load_floats<N>(values_[key] + d + N);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        sums[r][0] += weights[r * kSpan + key] * a;
        sums[r][1] += weights[r * kSpan + key] * b;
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
  float key_scales_[kSpan], value_scales_[kSpan];
  const T *cache_, *keys_[kSpan / N + 1], *values_[kSpan + 1];
};

}  // namespace volery
