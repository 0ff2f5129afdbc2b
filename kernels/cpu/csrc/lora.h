// What LoRA adapters add to a product, in a batch whose tokens each have their own.
//
// Tokens are sorted by adapter. A job takes a block of one adapter's tokens through both of its
// factors for one part of the matrix, so each factor is read once for the block.
#pragma once

#include <numeric>

#include "op.h"

namespace volery {

constexpr int kRankStep = 4, kMostRank = 512;  // as interface.py says

class LoraJob {
 public:
  static constexpr int kRows = 24;

  const float *x[kRows], *add[kRows];  // `add` and `out` start at the part's first column
  float* out[kRows];

  // low = x @ down.T
  void shrink(int rows, const float* down, int rank, int64_t depth) {
    for (int j = 0; j < rank; j += kRankStep) {
      for_row_tiles<kTileRows / 2>(rows, [&](int first, auto height) {
        shrink_tile<height()>(first, j, down + j * depth, depth);
      });
    }
  }

  // out = add + low @ up, where the rows of `up` are `stride` apart.
  void expand(int rows, const float* up, int rank, int64_t stride, int64_t width) {
    for_row_tiles(rows, [&](int first, auto height) {
      int64_t at = 0;
      for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
        expand_tile<height(), 2>(first, up, rank, stride, at, 2 * kLanes);
      }
      for (; at < width; at += kLanes) {
        expand_tile<height(), 1>(first, up, rank, stride, at, width - at);
      }
    });
  }

 private:
  template <int Rows>
  void shrink_tile(int first, int j, const float* down, int64_t depth) {
    Floats<> sums[Rows][kRankStep] = {};
    auto accumulate = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < kRankStep; ++i) {
        __builtin_prefetch(down + (i + kRankStep) * depth + k);
        const Floats<> factor = load_some(down + i * depth + k, count);
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) sums[r][i] += load_some(x[first + r] + k, count) * factor;
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) accumulate(k, kLanes);
    if (k < depth) accumulate(k, depth - k);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int i = 0; i < kRankStep; ++i) low_[first + r][j + i] = sum_of(sums[r][i]);
    }
  }

  template <int Rows, int Vectors>
  __attribute__((always_inline)) void expand_tile(int first, const float* up, int rank,
                                                  int64_t stride, int64_t at, int64_t room) {
    Floats<> sums[Rows][Vectors] = {};
    for (int j = 0; j < rank; ++j) {
      __builtin_prefetch(up + j * stride + at + 128);
#pragma GCC unroll 2
      for (int i = 0; i < Vectors; ++i) {
        const Floats<> factor = load_some(up + j * stride + at + i * kLanes, room);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) sums[r][i] += low_[first + r][j] * factor;
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 2
      for (int i = 0; i < Vectors; ++i) {
        const int64_t column = at + i * kLanes;
        if (add[first + r]) sums[r][i] += load_some(add[first + r] + column, room);
        store_some(out[first + r] + column, sums[r][i], room);
      }
    }
  }

  float low_[kRows][kMostRank + kLanes];  // the spare lanes keep its rows in different cache sets
};

inline Tensor lora(const Tensor& x, const Tensor& slots, const Tensor& down, const Tensor& up,
                   const Tensor& ranks, at::IntArrayRef widths, const MaybeTensor& add) {
  const int64_t tokens = x.size(0), depth = x.size(1), parts = widths.size();
  const int64_t count = up.size(0), most_rank = up.size(1), width = up.size(2);
  const int64_t add_stride = add && add->dim() == 2 ? width : 0;
  TORCH_CHECK(down.sizes().equals({count, parts, most_rank, depth}) &&
                  ranks.sizes().equals({count, parts}) && slots.numel() == tokens &&
                  std::reduce(widths.begin(), widths.end()) == width &&
                  (!add || add->numel() == (add_stride ? tokens : 1) * width),
              "volery::lora: its tensors do not fit x ", x.sizes());
  const auto slot_of = ints(slots), rank_of = ints(ranks);
  for (int slot : slot_of) TORCH_CHECK(slot < count, "volery::lora: no slot ", slot);
  for (int rank : rank_of) {
    TORCH_CHECK(rank % kRankStep == 0 && rank <= std::min<int64_t>(most_rank, kMostRank),
                "volery::lora: a rank of ", rank);
  }

  std::vector<int> order(tokens), block_starts;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int token) { return std::pair(-slot_of[token], token); });
  const int most_rows =
      std::clamp<int64_t>(ceil_div(tokens, Team::own().size()), kTileRows, LoraJob::kRows);
  for (int i = 0; i < tokens; ++i) {
    if (!i || slot_of[order[i]] != slot_of[order[i - 1]] || i == block_starts.back() + most_rows) {
      block_starts.push_back(i);
    }
  }
  block_starts.push_back(tokens);

  Tensor result = new_result({tokens, width});
  const float *inputs = data(x), *adds = data_if(add), *downs = data(down), *ups = data(up);
  float* outs = data(result);
  parallel_for((std::ssize(block_starts) - 1) * parts, 1, [&](int64_t item) {
    const int part = item % parts, first = block_starts[item / parts];
    const int rows = block_starts[item / parts + 1] - first, slot = slot_of[order[first]];
    const int64_t column = std::reduce(widths.begin(), widths.begin() + part);
    LoraJob job;
    for (int r = 0; r < rows; ++r) {
      const int64_t token = order[first + r];
      job.x[r] = inputs + token * depth;
      job.add[r] = adds ? adds + token * add_stride + column : nullptr;
      job.out[r] = outs + token * width + column;
    }
    const int own = std::max(slot, 0), rank = slot < 0 ? 0 : rank_of[slot * parts + part];
    job.shrink(rows, downs + (own * parts + part) * most_rank * depth, rank, depth);
    job.expand(rows, ups + own * most_rank * width + column, rank, width, widths[part]);
  });
  return result;
}

}  // namespace volery
