// Rounds x to 8 bits for the integer products, in groups of 32 that never span two rows.
#pragma once

#include <cmath>

#include "dot.h"
#include "op.h"

namespace volery {

enum Format : int32_t { kInt8, kInt4, kFp8, kFp4, kInt8Rotated };  // as in quantised.py

constexpr int kGroup = 32, kSteps = kGroup / 4;

inline int64_t groups_of(int64_t depth) { return ceil_div(depth, kGroup); }

// Whether each half of a group's sum fits in 16 bits. With four-bit weights it always does. Rotated
// ones have halves of a norm up to 181, so it does if x has too: 181 * 181 < 2^15.
template <Format F>
using DotFor = Dot<F != kInt8>;

struct RoundedGroup {
  int32_t steps[kSteps];  // step i has the codes of k = i, i + 8, i + 16 and i + 24
  float scale;
  float sum;      // of the codes, by which int4's zeros are taken out
  int32_t start;  // of a sum, which takes the weights' offset out
};

using Quarter = Floats<kSteps>;

template <int Distance>
inline Quarter butterflies(Quarter v) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Quarter{v[I ^ Distance]...} + v * Quarter{(I & Distance ? -1.f : 1.f)...};
  }(std::make_integer_sequence<int, kSteps>{});
}

// Multiplies a group by Sylvester's Hadamard matrix, which spreads an outlier over all of it.
inline void rotate_group(Quarter (&x)[4]) {
  const Quarter a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
  for (Quarter& v : x) v = butterflies<1>(butterflies<2>(butterflies<4>(v)));
}

// The finest scale at which the codes keep Dot's limits. Rounding may add 1 to the sum of a pair,
// and 2 to the norm of a half.
template <Format F>
inline float scale_for(const Quarter (&x)[4]) {
  auto size = [](Quarter v) { return (Quarter)((Bits<kSteps>)v & 0x7fffffff); };
  Quarter sizes = max(max(size(x[0]), size(x[1])), max(size(x[2]), size(x[3])));
  if constexpr (DotFor<F>::kSumsPairs && F != kInt4) {
    sizes = max(sizes, max(size(x[0] + x[1]), size(x[2] + x[3])));
  }
  const float first = sum_of(x[0] * x[0] + x[1] * x[1]), second = sum_of(x[2] * x[2] + x[3] * x[3]);
  float scale = std::max(max_of(sizes), 1e-15f) * (1.f / 127);  // a smaller one's square is lost
  if constexpr (DotFor<F>::kSumsPairs && F == kInt8Rotated) {
    scale = std::max(scale, std::sqrt(std::max(first, second)) * (1.f / 179));
  }
  return scale + (first + second) * 0;  // NaN, unless all are finite
}

template <Format F>
inline void round_group(const float* from, RoundedGroup& out) {
  Quarter x[4];
  for (int i = 0; i < 4; ++i) x[i] = load<Quarter>(from + i * kSteps);
  if constexpr (F == kInt8Rotated) rotate_group(x);
  out.scale = scale_for<F>(x);

  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float factor = 1 / out.scale;
  Bits<kSteps> codes[4], steps = {};
  for (int i = 0; i < 4; ++i) {
    codes[i] = (Bits<kSteps>)(x[i] * factor + kRound);
    steps |= (codes[i] & 255) << 8 * i;
  }
  store(out.steps, steps);

  const int first = int16_t(sum_of(codes[0] + codes[1])),
            second = int16_t(sum_of(codes[2] + codes[3]));
  out.sum = first + second;
  const int excess = (F == kInt4 ? 0 : 128) - DotFor<F>::kOffset;  // in each weight
  out.start = DotFor<F>::start(-excess * first, -excess * second);
}

// [rows, groups] of RoundedGroup. A row is filled up with zeros.
template <Format F>
Tensor round_rows(const float* x, int64_t rows, int64_t depth) {
  const int64_t groups = groups_of(depth), whole = depth / kGroup;
  Tensor result = new_result({rows, groups, sizeof(RoundedGroup) / sizeof(float)});
  RoundedGroup* out = (RoundedGroup*)data(result);
  parallel_for(rows, 8, [&](int64_t row) __attribute__((flatten)) {
    const float* from = x + row * depth;
    RoundedGroup* to = out + row * groups;
    for (int64_t g = 0; g < whole; ++g) round_group<F>(from + g * kGroup, to[g]);
    if (whole < groups) {
      float last[kGroup] = {};
      std::copy(from + whole * kGroup, from + depth, last);
      round_group<F>(last, to[whole]);
    }
  });
  return result;
}

}  // namespace volery
