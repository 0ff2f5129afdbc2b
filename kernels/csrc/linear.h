// The product with packed weights: out = x @ weight.T + add, in float32.
//
// The weight is cut into panels of kPanel output columns, stored [panel][k][column], so that a
// tile reads it as one forward stream. Weights stay in the checkpoint's 16 bits and are widened in
// registers, which halves the bytes that a decode step reads and loses nothing. Every output is
// summed in the order of k, so a row's result does not depend on the rest of the batch.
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

struct Product {
  const float* x;
  const float* add;  // may be null
  float* out;
  int64_t depth, width;
  int64_t add_stride;  // 0 for a bias, `width` for a residual
};

// One register tile: Rows rows of x by one panel. `ahead` is fetched into the cache meanwhile,
// `ahead_step` bytes further for each k.
template <int Rows, class W>
void product_tile(const Product& p, const W* panel, int64_t row, int64_t column, const char* ahead,
                  int64_t ahead_step) {
  Floats<> sums[Rows][2] = {};
  const int64_t depth = p.depth;
  const float* x = p.x + row * depth;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, ahead += ahead_step) {
    __builtin_prefetch(ahead, 0, 2);
    auto [left, right] = widen(panel + k * kPanel);
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] += x[r * depth + k] * left;
      sums[r][1] += x[r * depth + k] * right;
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int64_t at = column + half * kLanes, room = p.width - at;
      if (room <= 0) continue;
      Floats<> sum = sums[r][half];
      if (p.add) sum += load_some(p.add + (row + r) * p.add_stride + at, room);
      store_some(p.out + (row + r) * p.width + at, sum, room);
    }
  }
}

template <class W>
void product(const Product& p, const W* weight, int64_t rows) {
  // A block of x stays in the L2 cache while the panels stream past it.
  const int64_t most_rows = std::clamp<int64_t>(56 * 1024 / p.depth, 48, 192) / 12 * 12;
  const int64_t blocks = ceil_div(rows, most_rows);
  const int64_t block_rows = ceil_div(ceil_div(rows, blocks), kTileRows) * kTileRows;
  const int64_t panels = ceil_div(p.width, kPanel), panel_size = p.depth * kPanel;
  // Long runs of panels keep the stream going; a few runs a thread even out the finish.
  const int64_t grain = ceil_div(panels, (rows > kTileRows ? 3 : 1) * at::get_num_threads());

  parallel_for(ceil_div(rows, block_rows) * panels, grain, [&](int64_t item) {
    const int64_t first = item / panels * block_rows, index = item % panels;
    const int height = std::min(block_rows, rows - first);
    const W* panel = weight + index * panel_size;
    // The tiles of a panel share the fetching of the next one, so memory never stands idle.
    // A lone tile is bound by memory as it is, and only looks a little ahead.
    const int64_t tiles = ceil_div(height, kTileRows);
    const int64_t step = ceil_div(kPanel * sizeof(W), tiles);
    const char* ahead = tiles > 1 ? (const char*)(panel + panel_size) : (const char*)panel + 2048;
    for_row_tiles(height, [&](int row, auto tile_rows) {
      product_tile<tile_rows()>(p, panel, first + row, index * kPanel, ahead, step);
      ahead += step * p.depth;
    });
  });
}

inline Tensor linear(const Tensor& x, const Tensor& weight, int64_t width,
                     const std::optional<Tensor>& add) {
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 3 && weight.size(0) == ceil_div(width, kPanel) &&
                  weight.size(1) == x.size(1) && weight.size(2) == kPanel,
              "volery::linear: x ", x.sizes(), " does not fit the packed weight ", weight.sizes());
  const int64_t rows = x.size(0);
  const bool residual = add && add->dim() == 2;
  TORCH_CHECK(!add || add->numel() == (residual ? rows : 1) * width,
              "volery::linear: `add` is neither a bias nor a residual");
  Tensor out = at::empty({rows, width}, x.options());
  if (rows == 0) return out;
  const Product p{data(x), add ? data(*add) : nullptr, data(out), x.size(1),
                  width,   residual ? width : 0};
  if (weight.scalar_type() == at::kBFloat16) {
    product(p, data<at::BFloat16>(weight), rows);
  } else if (weight.scalar_type() == at::kHalf) {
    product(p, data<at::Half>(weight), rows);
  } else {
    product(p, data(weight), rows);
  }
  return out;
}

}  // namespace volery
