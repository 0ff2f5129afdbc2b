// A decoder's layers in one call. It is decoder_layer of workers/models/decoder.py, in a loop.
//
// A small step is bound by the reading of the weights, which stands still while Python goes from
// one operator to the next.
#pragma once

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace volery {

// LayerWeights' fields, in its order.
enum Weight {
  kAttentionNorm,
  kQkv,
  kQkvBias,
  kQkNorm,
  kOutput,
  kOutputBias,
  kMlpNorm,
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kWeightsInLayer,
};

inline Tensor layers(Tensor x, const c10::List<MaybeTensor>& weights, at::TensorList caches,
                     const Tensor& rope, double eps, const Tensor& positions, const Tensor& slots,
                     const Tensor& query_starts, const Tensor& kv_lens, const Tensor& table_starts,
                     const Tensor& block_table, const MaybeTensor& gaps,
                     const MaybeTensor& suffixes, const MaybeTensor& members,
                     const MaybeTensor& group_starts, const MaybeTensor& shared_lens) {
  TORCH_CHECK(weights.size() == caches.size() * kWeightsInLayer,
              "volery::layers: the weights do not fit the caches");
  for (size_t first = 0; const Tensor& cache : caches) {
    auto maybe = [&](Weight which) { return weights.get(first + which); };
    auto w = [&](Weight which) { return maybe(which).value(); };
    auto add_projection = [&](const Tensor& inner, Weight matrix, Weight bias) {
      x = linear(inner, w(matrix), x.size(1), maybe(bias) ? x.add(w(bias)) : x);
    };
    const int64_t qkv_width = w(kOutput).size(1) + 2 * cache.size(2) * cache.size(4);
    Tensor y = rms_norm(x, w(kAttentionNorm), eps);
    y = linear(y, w(kQkv), qkv_width, maybe(kQkvBias));
    y = rope_store(y, cache, positions, slots, rope, maybe(kQkNorm), eps);
    y = attention(y, cache, query_starts, kv_lens, table_starts, block_table, gaps, suffixes,
                  members, group_starts, shared_lens);
    add_projection(y.flatten(1), kOutput, kOutputBias);

    y = rms_norm(x, w(kMlpNorm), eps);
    y = gated_linear(y, w(kGateUp), w(kDown).size(1), maybe(kGateUpBias));
    add_projection(y, kDown, kDownBias);
    first += kWeightsInLayer;
  }
  return x;
}

}  // namespace volery
