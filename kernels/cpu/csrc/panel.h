// A panel is the kPanel output columns that a register tile computes.
#pragma once

#include "op.h"

namespace volery {

constexpr int kPanel = 2 * kLanes;

constexpr int kMostRows = 192;  // of a block

// So few rows are bound by memory, which gives a sixth more to two streams than to one. So they
// take two panels at once. The second's sums lie kMostRows after the first's.
constexpr int kFewRows = 2;

struct PanelRow {
  Floats<> left, right;
};

inline PanelRow widen(const float* w) { return {load<Floats<>>(w), load<Floats<>>(w + kLanes)}; }

inline PanelRow widen(const at::Half* w) { return {load_halves(w), load_halves(w + kLanes)}; }

// bfloat16 is the top half of a float. Columns i and kLanes + i share a 32-bit word, so one
// shift and one mask widen the row.
inline PanelRow widen(const at::BFloat16* w) {
  Bits<> pairs = load<Bits<>>(w);
  return {(Floats<>)(pairs << 16), (Floats<>)(pairs & 0xffff0000)};
}

// kernels/cpu/tuning.py chooses these for the CPU.
constexpr int kStreamLocality = VOLERY_STREAM_LOCALITY;  // of prefetches for weights read once
constexpr int kStreamAhead = VOLERY_STREAM_AHEAD;        // how many bytes ahead those are
constexpr int64_t kBlockFloats = VOLERY_BLOCK_BYTES / sizeof(float);  // of x, in a block

// Starts to fetch `bytes` from `from`, and with two Panels, as many from `gap` bytes further.
template <int Keep, int Panels>
inline void fetch(const void* from, int64_t bytes, int64_t gap) {
#pragma GCC unroll 1
  for (int64_t at = 0; at < bytes; at += 64) {
    for (int i = 0; i < Panels; ++i) __builtin_prefetch((const char*)from + i * gap + at, 0, Keep);
  }
}

}  // namespace volery
