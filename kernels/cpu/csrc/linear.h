// The product with packed weights: out = x @ weight.T + add, in float32.
//
// The weight is cut into panels of kPanel output columns, stored [panel][k][column], so that a
// tile reads it as one forward stream. Weights stay in the checkpoint's 16 bits and are widened in
// registers, which halves the bytes that a decode step reads and loses nothing. Every output is
// summed in the order of k, so a row's result does not depend on the rest of the batch.
//
// quantised.h has the panels of quantised weights.
//
// An activation is applied before the result is stored. The gated form takes a weight of gate rows
// and then up rows, and gives activation(gate) * up without ever writing either half to memory.
#pragma once

#include <array>

#include "panel.h"
#include "quantised.h"
#include "rowwise.h"

namespace volery {

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kClamped };

struct Product {
  const float* x;
  const float* add;  // may be null
  float* out;
  int64_t depth, width;
  int64_t add_stride;  // 0 for a bias, `width` for a residual
  bool gated;          // then the weight and the bias are twice `width` long
  Activation activation;
  float slope = 1, limit = 0;             // of kClamped
  int64_t panel_size = 0;                 // in the weight's elements
  const RoundedGroup* rounded = nullptr;  // x, for integer weights
};

// One register tile: Rows rows of x by one panel, or by two that lie `gap` elements apart. For each
// k, `ahead_step` more bytes from `ahead` are fetched into the cache, with Keep as their locality.
template <int Rows, int Keep, int Panels = 1, class W>
void product_tile(const float* x, int64_t stride, int64_t depth, const W* panel, PanelRow* out,
                  const char* ahead = nullptr, int64_t ahead_step = 0, int64_t gap = 0) {
  constexpr int kRun = 8;  // leaves the loop almost nothing but products
  PanelRow sums[Panels][Rows] = {};
  auto accumulate = [&](int64_t k) __attribute__((always_inline)) {
    for (int i = 0; i < Panels; ++i) {
      auto [left, right] = widen(panel + i * gap + k * kPanel);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        sums[i][r].left += x[r * stride + k] * left;
        sums[i][r].right += x[r * stride + k] * right;
      }
    }
  };
  int64_t k = 0;
  for (; k + kRun <= depth; k += kRun, ahead += kRun * ahead_step) {
    fetch<Keep, Panels>(ahead, kRun * ahead_step, gap * sizeof(W));
#pragma GCC unroll 8
    for (int i = 0; i < kRun; ++i) accumulate(k + i);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) accumulate(k);
  for (int i = 0; i < Panels; ++i) {
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      out[i * kMostRows + r].left = sums[i][r].left;
      out[i * kMostRows + r].right = sums[i][r].right;
    }
  }
}

// A block of rows by one panel, into `sums`. `next` is the panel that this thread will take next.
template <class W>
void product_panel(const Product& p, int64_t first, int height, int64_t column, const W* panel,
                   const W* next, PanelRow* sums) {
  // The tiles of a panel share the fetching of the next one, so memory never stands idle.
  // A lone tile is bound by memory as it is, and only looks a little ahead. It reads each weight
  // once, so where the CPU allows, those do not push the KV and the interpreter out of the caches.
  const int64_t tiles = ceil_div(height, kTileRows);
  const int64_t step = ceil_div(kPanel * sizeof(W), tiles);
  const char* ahead = tiles > 1 ? (const char*)next : (const char*)panel + kStreamAhead;
  for_row_tiles(height, [&](int row, auto rows) {
    for (int64_t r = first + row; r < first + row + rows(); ++r) {
      __builtin_prefetch(p.out + r * p.width + column, 1, 2);
      if (p.add_stride) __builtin_prefetch(p.add + r * p.add_stride + column, 0, 2);
    }
    const float* x = p.x + (first + row) * p.depth;
    if (tiles == 1) {
      product_tile<rows(), kStreamLocality>(x, p.depth, p.depth, panel, sums, ahead, step);
    } else if constexpr (2 * rows() >= kTileRows) {  // as each of several tiles is
      product_tile<rows(), 2>(x, p.depth, p.depth, panel, sums + row, ahead, step);
      ahead += step * p.depth;
    }
  });
}

// Few rows by two panels at once. It returns whether the weights' format has such a tile.
template <class W>
bool product_pair(const Product& p, int64_t first, int height, const W* panel, int64_t gap,
                  PanelRow* sums) {
  with_rows<kFewRows>(height, [&](auto rows) {
    product_tile<rows(), kStreamLocality, 2>(p.x + first * p.depth, p.depth, p.depth, panel, sums,
                                             (const char*)panel + kStreamAhead / 2,
                                             kPanel * sizeof(W), gap);
  });
  return true;
}

inline bool product_pair(const Product& p, int64_t first, int height, const uint8_t* start,
                         int64_t gap, PanelRow* sums) {
  const QuantisedPanel panel(start, p.panel_size);
  return panel.with_integers([&](auto format) {
    panel.multiply_pair<format()>(p.rounded + first * groups_of(p.depth), height, gap, sums);
  });
}

// Integers are multiplied as they are. Small floats are widened: in registers for a few rows, and
// else into the cache. Both give the same sums.
inline void product_panel(const Product& p, int64_t first, int height, int64_t column,
                          const uint8_t* start, const uint8_t* next, PanelRow* sums) {
  const QuantisedPanel panel(start, p.panel_size);
  auto multiply = [&](auto format) {
    panel.multiply<format()>(p.rounded + first * groups_of(p.depth), height, next, sums);
  };
  if (panel.with_integers(multiply)) return;
  if (height <= 3 && p.depth % kGroup == 0) {
    return with_rows<3>(height, [&](auto rows) {
      PanelRow own[rows()] = {};
      const float* x = p.x + first * p.depth;
      panel.widen_rows([&, depth = p.depth](PanelRow w) {
        for (int r = 0; r < rows(); ++r) {
          own[r].left += x[r * depth] * w.left;
          own[r].right += x[r * depth] * w.right;
        }
        ++x;
      });
      for (int r = 0; r < rows(); ++r) sums[r].left = own[r].left, sums[r].right = own[r].right;
    });
  }
  thread_local std::vector<PanelRow> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), groups_of(p.depth) * kGroup));
  panel.widen_rows(
      [out = buffer.data()](PanelRow w) mutable { out->left = w.left, out++->right = w.right; });
  const float* floats = (const float*)buffer.data();
  product_panel(p, first, height, column, floats, floats, sums);
}

// Writes one vector of each of a block's rows. `ups` count only in the gated form. With all that
// is the same for the rows outside the loop, a shallow product is not held up by its ending.
template <Activation Kind, bool Whole>
void finish(const Product& p, int64_t first, int height, int64_t column, Floats<> PanelRow::* half,
            const PanelRow* sums, const PanelRow* ups) {
  const int64_t room = Whole ? kLanes : p.width - column, width = p.width;
  const float* residual = p.add_stride ? p.add + first * p.add_stride + column : nullptr;
  const bool gated = p.gated, biased = p.add && !residual;
  const Floats<> bias = biased ? load_some(p.add + column, room) : Floats<>{};
  const Floats<> up_bias = biased && gated ? load<Floats<>>(p.add + width + column) : Floats<>{};
  float* out = p.out + first * width + column;
  for (int r = 0; r < height; ++r) {
    const float* own = residual + r * p.add_stride;
    Floats<> sum = sums[r].*half + (residual ? load_some(own, room) : bias);
    if constexpr (Kind == Activation::kSilu) sum = silu(sum);
    if constexpr (Kind == Activation::kGelu) sum = gelu(sum);
    if constexpr (Kind == Activation::kGeluTanh) sum = gelu_tanh(sum);
    if constexpr (Kind == Activation::kClamped) {
      const Floats<> least = -p.limit - Floats<>{}, gate = -max(least, -sum);
      const Floats<> up = max(least, -max(least, -(ups[r].*half + up_bias)));
      sum = times_sigmoid(gate, p.slope * gate) * (up + 1);
    } else if (Kind != Activation::kNone && gated) {
      sum *= ups[r].*half + (residual ? load<Floats<>>(own + width) : up_bias);
    }
    store_some(out + r * width, sum, room);
  }
}

template <Activation Kind>
void finish_panel(const Product& p, int64_t first, int height, int64_t column, const PanelRow* sums,
                  const PanelRow* ups) {
  for (auto half : {&PanelRow::left, &PanelRow::right}) {
    const int64_t at = column + (half == &PanelRow::right) * kLanes;
    if (at + kLanes <= p.width) {
      finish<Kind, true>(p, first, height, at, half, sums, ups);
    } else if (at < p.width) {
      finish<Kind, false>(p, first, height, at, half, sums, ups);
    }
  }
}

// For a block of rows, the result's panel at `column`, and with `more`, the one so many columns
// further.
template <class W>
void product_block(const Product& p, const W* weight, int64_t first, int height, int64_t column,
                   int64_t more = 0) {
  using enum Activation;
  const W* panel = weight + column / kPanel * p.panel_size;
  const int64_t gap = (p.gated ? p.width : more) / kPanel * p.panel_size;
  PanelRow sums[2 * kMostRows], *others = sums + kMostRows;
  if (!(gap && height <= kFewRows && product_pair(p, first, height, panel, gap, sums))) {
    product_panel(p, first, height, column, panel, panel + (gap ? gap : p.panel_size), sums);
    if (gap) product_panel(p, first, height, column, panel + gap, panel + p.panel_size, others);
  }
  constexpr std::array kFinish = {finish_panel<kNone>, finish_panel<kSilu>, finish_panel<kGelu>,
                                  finish_panel<kGeluTanh>, finish_panel<kClamped>};
  kFinish[int(p.activation)](p, first, height, column, sums, others);
  if (more) kFinish[int(p.activation)](p, first, height, column + more, others, nullptr);
}

// The height of even blocks of x, each of which stays in the L2 cache while the panels stream past.
inline int64_t block_height(int64_t rows, int64_t depth) {
  const int64_t most = std::clamp<int64_t>(kBlockFloats / depth, 48, kMostRows) / 12 * 12;
  return ceil_div(ceil_div(rows, ceil_div(rows, most)), kTileRows) * kTileRows;
}

// Whether it is a packed [rows, depth] matrix, or with `stacked` 1, a stack of those.
inline bool is_packed(const Tensor& weight, int64_t rows, int64_t depth, int stacked = 0) {
  if (weight.scalar_type() != at::kByte) {
    return weight.dim() == 3 + stacked &&
           weight.sizes().slice(stacked).equals({ceil_div(rows, kPanel), depth, kPanel});
  }
  return weight.dim() == 2 + stacked && weight.size(stacked) == ceil_div(rows, kPanel) &&
         QuantisedPanel(data<uint8_t>(weight), weight.size(-1)).fits(depth);
}

// Calls body(p, elements), with p completed for a packed weight and so many rows of x.
template <class Body>
void with_weight(Product p, int64_t rows, const Tensor& weight, Body&& body) {
  p.panel_size = p.depth * kPanel;
  if (weight.scalar_type() == at::kBFloat16) return body(p, data<at::BFloat16>(weight));
  if (weight.scalar_type() == at::kHalf) return body(p, data<at::Half>(weight));
  if (weight.scalar_type() != at::kByte) return body(p, data(weight));
  p.panel_size = weight.size(-1);
  Tensor rounded;
  QuantisedPanel(data<uint8_t>(weight), p.panel_size).with_integers([&](auto format) {
    rounded = round_rows<format()>(p.x, rows, p.depth);
    p.rounded = (const RoundedGroup*)data(rounded);
  });
  body(p, data<uint8_t>(weight));
}

inline Tensor project(Activation activation, const Tensor& x, const Tensor& weight, int64_t width,
                      const MaybeTensor& add, bool gated) {
  const int64_t weight_rows = gated ? 2 * width : width;
  TORCH_CHECK(
      x.dim() == 2 && is_packed(weight, weight_rows, x.size(1)) && !(gated && width % kPanel),
      "volery::linear: x ", x.sizes(), " does not fit the packed weight ", weight.sizes());
  const int64_t rows = x.size(0);
  const bool residual = add && add->dim() == 2;
  TORCH_CHECK(!add || add->numel() == (residual ? rows : 1) * weight_rows,
              "volery::linear: `add` is neither a bias nor a residual");
  Tensor out = new_result({rows, width});
  if (rows == 0) return out;
  const Product product{data(x),   data_if(add), data(out),
                        x.size(1), width,        residual ? weight_rows : 0,
                        gated,     activation};
  const int64_t height = block_height(rows, x.size(1)), panels = ceil_div(width, kPanel);
  with_weight(product, rows, weight, [&](const Product& p, const auto* elements) {
    if (rows <= kFewRows && !gated && panels >= 8 * Team::own().size()) {
      const int64_t half = ceil_div(panels, 2);
      return parallel_ranges(half, [&](int64_t i) {
        product_block(p, elements, 0, rows, i * kPanel, i + half < panels ? half * kPanel : 0);
      });
    }
    parallel_ranges(ceil_div(rows, height) * panels, [&](int64_t item) {
      const int64_t first = item / panels * height;
      product_block(p, elements, first, std::min(height, rows - first), item % panels * kPanel);
    });
  });
  return out;
}

inline Tensor linear(const Tensor& x, const Tensor& weight, int64_t width, const MaybeTensor& add) {
  return project(Activation::kNone, x, weight, width, add, false);
}

inline Tensor gated_linear(const Tensor& x, const Tensor& weight, int64_t width,
                           const MaybeTensor& bias) {
  if (width % kPanel == 0) return project(Activation::kSilu, x, weight, width, bias, true);
  return silu_mul(linear(x, weight, 2 * width, bias));  // the up rows start inside a panel
}

inline Tensor gelu_linear(const Tensor& x, const Tensor& weight, int64_t width,
                          const MaybeTensor& bias, bool gated, bool tanh) {
  const Activation kind = tanh ? Activation::kGeluTanh : Activation::kGelu;
  if (!gated || width % kPanel == 0) return project(kind, x, weight, width, bias, gated);
  return gated_rows(linear(x, weight, 2 * width, bias), tanh ? gelu_tanh : gelu);
}

}  // namespace volery
