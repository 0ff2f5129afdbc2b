// A panel is the kPanel output columns that a register tile computes.
#pragma once

#include "op.h"

namespace volery {

constexpr int kPanel = 2 * kLanes;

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

}  // namespace volery
