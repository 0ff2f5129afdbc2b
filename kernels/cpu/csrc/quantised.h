// The panels of quantised weights. kernels/cpu/packing.py writes them:
//
//   panel  header | kPanel row scales | group | group | ...
//   group  kPanel scales | kPanel zeros, for int4 | step | step | ...
//   step   a word of four k's for each column
//
// Those k's are consecutive for floats, and for integers those of a RoundedGroup's step. Eight-bit
// integers have 128 added. Four-bit codes have the left half of the columns in the low bits, and
// the right half in the high bits.
//
// Integer sums are exact and are added up in the order of k, so a row does not depend on its batch.
#pragma once

#include "panel.h"
#include "rounding.h"

namespace volery {

class QuantisedPanel {
 public:
  QuantisedPanel(const uint8_t* start, int64_t size)
      : start_(start), size_(size), h_(load<Header>(start)) {}

  // Calls body(std::integral_constant<Format, its own>) if it has integers, and says whether it
  // has.
  template <class Body>
  bool with_integers(Body&& body) const {
    if (h_.format == kInt8) body(std::integral_constant<Format, kInt8>{});
    if (h_.format == kInt4) body(std::integral_constant<Format, kInt4>{});
    if (h_.format == kInt8Rotated) body(std::integral_constant<Format, kInt8Rotated>{});
    return h_.format != kFp8 && h_.format != kFp4;
  }

  bool fits(int64_t depth) const { return depth == h_.depth && size_ == bytes(); }

  // `next` is the panel that this thread will take next, which linear.h says why it fetches.
  template <Format F>
  void multiply(const RoundedGroup* x, int height, const uint8_t* next, PanelRow* sums) const {
    constexpr int kRows = DotFor<F>::kRows;
    const int64_t groups = groups_of(h_.depth), count = ceil_div(height, kRows);
    const int64_t step = ceil_div(size_, groups * count);
    for_row_tiles<kRows>(height, [&](int row, auto rows) {
      if (count == 1) {
        tile<F, rows(), kStreamLocality>(x, sums, start_ + kStreamAhead, step);
      } else if constexpr (2 * rows() >= kRows) {  // as each of several tiles is
        tile<F, rows(), 2>(x + row * groups, sums + row, next, step);
        next += step * groups;
      }
    });
  }

  // Few rows by this panel, and by the one `gap` bytes further.
  template <Format F>
  void multiply_pair(const RoundedGroup* x, int height, int64_t gap, PanelRow* sums) const {
    const int64_t step = ceil_div(size_, groups_of(h_.depth));
    with_rows<kFewRows>(height, [&](auto rows) {
      tile<F, rows(), kStreamLocality, 2>(x, sums, start_ + kStreamAhead / 2, step, gap);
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

  PanelRow scales_at(const uint8_t* scales) const {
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
    for (const uint8_t *at = first_group(), *end = start_ + size_; at < end;) {
      const PanelRow own = scales_at(std::exchange(at, at + kPanel * h_.scale_bytes));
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
  template <Format F, int Rows, int Keep, int Panels = 1>
  __attribute__((noinline)) void tile(const RoundedGroup* x, PanelRow* __restrict out,
                                      const uint8_t* ahead, int64_t ahead_step,
                                      int64_t gap = 0) const {
    const int64_t groups = groups_of(h_.depth), scale_bytes = kPanel * h_.scale_bytes;
    const uint8_t *at = first_group(), *scales = nullptr;
    for (int i = 0; i < Panels; ++i) std::fill_n(out + i * kMostRows, Rows, PanelRow{});
    for (int64_t g = 0, left_in_group = 0; g < groups; ++g, left_in_group -= kGroup) {
      if (!left_in_group) {
        scales = std::exchange(at, at + scale_bytes + (F == kInt4 ? kZeroBytes : 0));
        left_in_group = h_.group;
      }
      fetch<Keep, Panels>(std::exchange(ahead, ahead + ahead_step), ahead_step, gap);
      for (int i = 0; i < Panels; ++i) {
        add_group<F, Rows>(x + g, groups, at + i * gap, scales + i * gap, out + i * kMostRows);
      }
      at += kSteps * (F == kInt4 ? 1 : 2) * sizeof(Bytes);
    }
  }

  // Adds one group's products to `out`. The rows of x are `stride` apart.
  template <Format F, int Rows>
  __attribute__((always_inline)) void add_group(const RoundedGroup* x, int64_t stride,
                                                const uint8_t* steps, const uint8_t* head,
                                                PanelRow* __restrict out) const {
    using D = DotFor<F>;
    constexpr bool kNarrow = F == kInt4;
    Ints<> left[Rows], right[Rows];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      left[r] = right[r] = Ints<>{} + (kNarrow && !D::kOffset ? 0 : x[r * stride].start);
    }
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step, steps += (kNarrow ? 1 : 2) * sizeof(Bytes)) {
      const Bits<> word = load<Bits<>>(steps);
      const D low{(Bytes)(kNarrow ? word & 0x0f0f0f0f : word)};
      const D high{kNarrow ? (Bytes)(word >> 4 & 0x0f0f0f0f) : load<Bytes>(steps + sizeof word)};
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const Bytes four = (Bytes)(Ints<>{} + x[r * stride].steps[step]);
        left[r] = low.add(left[r], four), right[r] = high.add(right[r], four);
      }
    }
    const PanelRow scales = scales_at(head);
    const PanelRow zeros =
        kNarrow ? widen((const at::BFloat16*)(head + kPanel * h_.scale_bytes)) : PanelRow{};
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      const RoundedGroup& own = x[r * stride];
      auto scaled = [&](Ints<> sums, Floats<> zero, Floats<> scale) {
        const Floats<> exact = __builtin_convertvector(D::total(sums), Floats<>);
        return (kNarrow ? exact - zero * own.sum : exact) * scale;
      };
      out[r].left += scaled(left[r], zeros.left, scales.left) * own.scale;
      out[r].right += scaled(right[r], zeros.right, scales.right) * own.scale;
    }
  }

  const uint8_t* start_;
  int64_t size_;
  Header h_;
};

}  // namespace volery
