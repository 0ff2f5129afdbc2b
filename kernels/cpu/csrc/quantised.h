// The panels of quantised weights. kernels/cpu/packing.py writes them:
//
//   panel  header | kPanel row scales | group | group | ...
//   group  kPanel scales | kPanel zeros, for int4 | step | step | ...
//   step   a word of four k's for each column: consecutive ones for floats, and for integers those
//   of
//          a RoundedGroup's step. Eight-bit integers have 128 added. Four-bit codes have the left
//          half of the columns in the low bits, and the right half in the high bits.
//
// Integer sums are exact and are added up in the order of k, so a row does not depend on its batch.
#pragma once

#include "panel.h"
#include "rounding.h"

namespace volery {

class QuantisedPanel {
 public:
  explicit QuantisedPanel(const uint8_t* start) : start_(start), h_(load<Header>(start)) {}

  // Calls body(std::integral_constant<Format, its own>) if it has integers, and says whether it
  // has.
  template <class Body>
  bool with_integers(Body&& body) const {
    if (h_.format == kInt8) body(std::integral_constant<Format, kInt8>{});
    if (h_.format == kInt4) body(std::integral_constant<Format, kInt4>{});
    if (h_.format == kInt8Rotated) body(std::integral_constant<Format, kInt8Rotated>{});
    return h_.format != kFp8 && h_.format != kFp4;
  }

  bool fits(int64_t depth, int64_t size) const { return depth == h_.depth && size == bytes(); }

  // `next` is the panel that this thread will take next, which linear.h says why it fetches.
  template <Format F>
  void multiply(const RoundedGroup* x, int height, const uint8_t* next, PanelRow* sums) const {
    constexpr int kRows = DotFor<F>::kRows;
    const int64_t groups = groups_of(h_.depth), count = ceil_div(height, kRows);
    const int64_t step = ceil_div(bytes(), groups * count);
    for_row_tiles<kRows>(height, [&](int row, auto rows) {
      if (count == 1) {
        tile<F, rows(), kStreamLocality>(x, sums, start_ + kStreamAhead, step);
      } else if constexpr (2 * rows() >= kRows) {  // as each of several tiles is
        tile<F, rows(), 2>(x + row * groups, sums + row, next, step);
        next += step * groups;
      }
    });
  }

  // Calls take(row) with the exact values, for each k in turn. More may follow the last.
  template <class Take>
  __attribute__((always_inline)) void widen_rows(Take&& take) const {
    h_.format == kFp8 ? widen_as<false>(take) : widen_as<true>(take);
  }

 private:
  struct Header {
    Format format;
    int32_t depth;
    int32_t group;        // the k's of one scale; the last group is filled up with zeros
    int32_t scale_bytes;  // they are floats, or bfloat16 where that is exact
  };
  static constexpr int kHeaderBytes = 64, kZeroBytes = kPanel * sizeof(at::BFloat16);

  int64_t step_bytes() const {
    return h_.format == kInt4 || h_.format == kFp4 ? 2 * kPanel : 4 * kPanel;
  }

  int64_t bytes() const {
    const int64_t head = kPanel * h_.scale_bytes + (h_.format == kInt4 ? kZeroBytes : 0);
    return first_group() - start_ +
           ceil_div(h_.depth, h_.group) * (head + h_.group / 4 * step_bytes());
  }

  const uint8_t* first_group() const { return start_ + kHeaderBytes + kPanel * sizeof(float); }

  PanelRow take_scales(const uint8_t*& at) const {
    const uint8_t* scales = std::exchange(at, at + kPanel * h_.scale_bytes);
    return h_.scale_bytes == 2 ? widen((const at::BFloat16*)scales) : widen((const float*)scales);
  }

  // These two take the number in each lane's top bits.
  static Floats<> e4m3(Bits<> top) {
    return (Floats<>)((Bits<>)((Ints<>)top >> 4) & 0x87f00000) * 0x1p120f;
  }

  static Floats<> e2m1(Bits<> top) {
    const Floats<> normal = (Floats<>)((top >> 6 & 0x01c00000) + 0x3f000000),
                   small = 2 * normal - 1;
    return (Floats<>)((Bits<>)(small < normal ? small : normal) | (top & 0x80000000));
  }

  template <bool Narrow, class Take>
  __attribute__((always_inline)) void widen_as(Take& take) const {
    const PanelRow rows = widen((const float*)(start_ + kHeaderBytes));
    const int64_t steps = h_.group / 4;
    for (const uint8_t *at = first_group(), *end = start_ + bytes(); at < end;) {
      const PanelRow own = take_scales(at);
      const Floats<> left = own.left * rows.left, right = own.right * rows.right;
      for (int64_t step = 0; step < steps; ++step, at += (Narrow ? 1 : 2) * sizeof(Bytes)) {
        __builtin_prefetch(at + kStreamAhead, 0, kStreamLocality);
        const Bits<> low = load<Bits<>>(at), high = Narrow ? low : load<Bits<>>(at + sizeof low);
#pragma GCC unroll 4
        for (int shift = 24; shift >= 0; shift -= 8) {
          take(PanelRow{left * (Narrow ? e2m1(low << (shift + 4)) : e4m3(low << shift)),
                        right * (Narrow ? e2m1(high << shift) : e4m3(high << shift))});
        }
      }
    }
  }

  // For each group of x, `ahead_step` more bytes are fetched from `ahead`.
  template <Format F, int Rows, int Keep>
  __attribute__((noinline)) void tile(const RoundedGroup* x, PanelRow* __restrict out,
                                      const uint8_t* ahead, int64_t ahead_step) const {
    using D = DotFor<F>;
    constexpr bool Narrow = F == kInt4;
    const int64_t stride = groups_of(h_.depth);
    const uint8_t* at = first_group();
    PanelRow scales = {}, zeros = {};
    std::fill_n(out, Rows, PanelRow{});
    for (int64_t g = 0, left_in_group = 0; g < stride; ++g, ++x, left_in_group -= kGroup) {
      if (!left_in_group) {
        scales = take_scales(at), left_in_group = h_.group;
        if constexpr (Narrow)
          zeros = widen((const at::BFloat16*)std::exchange(at, at + kZeroBytes));
      }
      for (int64_t i = 0; i < ahead_step; i += 64) __builtin_prefetch(ahead + i, 0, Keep);
      ahead += ahead_step;

      Ints<> left[Rows], right[Rows];
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        left[r] = right[r] = Ints<>{} + (Narrow && !D::kOffset ? 0 : x[r * stride].start);
      }
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step, at += (Narrow ? 1 : 2) * sizeof(Bytes)) {
        const Bits<> word = load<Bits<>>(at);
        const D low{(Bytes)(Narrow ? word & 0x0f0f0f0f : word)};
        const D high{Narrow ? (Bytes)(word >> 4 & 0x0f0f0f0f) : load<Bytes>(at + sizeof word)};
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          const Bytes four = (Bytes)(Ints<>{} + x[r * stride].steps[step]);
          left[r] = low.add(left[r], four), right[r] = high.add(right[r], four);
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const RoundedGroup& own = x[r * stride];
        auto scaled = [&](Ints<> sums, Floats<> zero, Floats<> scale) {
          const Floats<> exact = __builtin_convertvector(D::total(sums), Floats<>);
          return (Narrow ? exact - zero * own.sum : exact) * scale;
        };
        out[r].left += scaled(left[r], zeros.left, scales.left) * own.scale;
        out[r].right += scaled(right[r], zeros.right, scales.right) * own.scale;
      }
    }
  }

  const uint8_t* start_;
  Header h_;
};

}  // namespace volery
