// A mixture of experts. Tokens are sorted by expert, and each of the two products is one parallel
// region over all the experts' blocks, so an expert's weights are read once however it is chosen.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "linear.h"

namespace volery {

struct Pick {
  int expert;
  float share;
  int64_t row;  // among all picks, sorted by expert
};

// Fills a token's picks. Even with scores that are NaN, they are different experts.
inline void route(const float* scores, int experts, bool renormalise, std::span<Pick> picks) {
  const int top_k = picks.size();
  for (int e = 0; e < experts; ++e) {
    int at = std::min(e, top_k);
    for (; at > 0 && scores[e] > scores[picks[at - 1].expert]; --at) {
      if (at < top_k) picks[at] = picks[at - 1];
    }
    if (at < top_k) picks[at].expert = e;
  }
  const float peak = scores[picks[0].expert];
  float mass = 0;
  for (Pick& pick : picks) pick.share = std::exp(scores[pick.expert] - peak);
  for (int i = 0; i < (renormalise ? top_k : experts); ++i) {
    mass += renormalise ? picks[i].share : std::exp(scores[i] - peak);
  }
  for (Pick& pick : picks) pick.share /= mass;
}

// Expert e has the rows of x from starts[e] up to starts[e + 1]. `p.add` is all the experts'
// biases.
inline void grouped_product(const Product& p, const Tensor& weight,
                            std::span<const int64_t> starts) {
  struct Block {
    int64_t expert, first, height;
  };
  std::vector<Block> blocks;
  for (int64_t e = 0; e + 1 < std::ssize(starts); ++e) {
    for (int64_t first = starts[e]; first < starts[e + 1]; first += blocks.back().height) {
      const int64_t left = starts[e + 1] - first;
      blocks.push_back({e, first, std::min(block_height(left, p.depth), left)});
    }
  }
  const int64_t panels = ceil_div(p.width, kPanel), stride = weight.stride(0);
  with_weight(p, starts.back(), weight, [&](const Product& all, const auto* elements) {
    parallel_ranges(blocks.size() * panels, [&](int64_t item) {
      const auto [expert, first, height] = blocks[item / panels];
      Product own = all;
      if (p.add) own.add += expert * p.width * (p.gated ? 2 : 1);
      product_block(own, elements + expert * stride, first, height, item % panels * kPanel);
    });
  });
}

inline Tensor experts(const Tensor& x, const Tensor& scores, const Tensor& gate_up,
                      const Tensor& down, const MaybeTensor& gate_up_bias,
                      const MaybeTensor& down_bias, const MaybeTensor& scales, int64_t top_k,
                      bool renormalise, int64_t activation, double slope, double limit) {
  const int64_t tokens = x.size(0), hidden = x.size(1), count = scores.size(1),
                inner = gate_up.size(1) * kPanel / 2;
  TORCH_CHECK(scores.size(0) == tokens && 0 < top_k && top_k <= count && inner % kPanel == 0 &&
                  gate_up.size(0) == count && is_packed(gate_up, 2 * inner, hidden, 1) &&
                  down.size(0) == count && is_packed(down, hidden, inner, 1) &&
                  (!gate_up_bias || gate_up_bias->numel() == count * 2 * inner) &&
                  (!down_bias || down_bias->numel() == count * hidden) &&
                  (!scales || scales->numel() == count) && 0 < activation &&
                  activation <= int(Activation::kClamped),
              "volery::experts: x ", x.sizes(), " does not fit the scores or the weights");
  std::vector<Pick> picks(tokens * top_k);
  auto picks_of = [&](int64_t t) { return std::span(picks).subspan(t * top_k, top_k); };
  const float *in = data(x), *score = data(scores), *scale = data_if(scales);
  parallel_for(tokens, kRowGrain,
               [&](int64_t t) { route(score + t * count, count, renormalise, picks_of(t)); });

  std::vector<int64_t> starts(count + 1);
  for (Pick& pick : picks) pick.row = starts[pick.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Pick& pick : picks) pick.row += starts[pick.expert];

  const Tensor outer = new_result({tokens * top_k, hidden}),
               middle = new_result({tokens * top_k, inner});
  float* rows = data(outer);  // each pick's input, and then its result
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    for (Pick& pick : picks_of(t)) std::copy_n(in + t * hidden, hidden, rows + pick.row * hidden);
  });
  grouped_product({rows, data_if(gate_up_bias), data(middle), hidden, inner, 0, true,
                   Activation(activation), float(slope), float(limit)},
                  gate_up, starts);
  grouped_product(
      {data(middle), data_if(down_bias), rows, inner, hidden, 0, false, Activation::kNone}, down,
      starts);

  Tensor result = new_result({tokens, hidden});
  float* out = data(result);
  parallel_for(tokens, kRowGrain, [&](int64_t t) {
    float* __restrict sums = out + t * hidden;
    std::fill_n(sums, hidden, 0);
    for (const Pick& pick : picks_of(t)) {
      const float share = scale ? pick.share * scale[pick.expert] : pick.share;
      for (int64_t i = 0; i < hidden; ++i) sums[i] += share * rows[pick.row * hidden + i];
    }
  });
  return result;
}

}  // namespace volery
