// Gated DeltaNet, for a chunk of a prompt and for one token alike. kernels/reference/delta_net.py
// has the rule.
//
// The columns of a head's matrix do not affect each other. So it is stored in strips two vectors
// wide, and a strip stays in the L1 cache while all of the chunk's tokens pass over it. That takes
// about as many operations as the form with matrix products that a GPU needs, and a sequence's
// result does not depend on where its prompt was cut.
#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "rowwise.h"

namespace volery {

class DeltaNet {
 public:
  struct Sequence {
    int64_t first, tokens;
    float* state;
    bool fresh;  // its state holds nothing yet
  };

  int64_t key_heads, value_heads, key_dim, value_dim, taps;
  int64_t key_width = key_heads * key_dim, value_width = value_heads * value_dim;
  int64_t channels = 2 * key_width + value_width, width = channels + value_width;
  const float *mixed, *gate_inputs, *convolution, *decay, *norm;
  float *convolved, *out;
  float eps;

  // A token's q, k and v, the first two of unit length.
  void convolve(const Sequence& s, int64_t token) const {
    float* __restrict row = convolved + (s.first + token) * channels;
    std::fill_n(row, channels, 0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const float *x = input(s, token + tap - (taps - 1)), *w = convolution + tap * channels;
      for (int64_t c = 0; x && c < channels; ++c) row[c] += x[c] * w[c];
    }
    for (int64_t c = 0; c < channels; c += kLanes) {
      store_some(row + c, silu(load_some(row + c, channels - c)), channels - c);
    }
    for (int64_t h = 0; h < 2 * key_heads; ++h, row += key_dim) {
      const float squares = sum_of_squares(row, key_dim) + 1e-6f;
      const float scale = 1 / std::sqrt(h < key_heads ? squares * key_dim : squares);
      for (int64_t i = 0; i < key_dim; ++i) row[i] *= scale;
    }
  }

  // Once all its tokens are convolved.
  void keep_last_inputs(const Sequence& s) const {
    for (int64_t i = 0; i < taps - 1; ++i) {
      float* kept = s.state + value_width * key_dim + i * channels;
      const float* x = input(s, s.tokens + i - (taps - 1));
      x ? std::copy_n(x, channels, kept) : std::fill_n(kept, channels, 0);
    }
  }

  void run_head(const Sequence& s, int64_t head) const {
    float* matrix = s.state + head * key_dim * value_dim;
    if (s.fresh) std::fill_n(matrix, key_dim * value_dim, 0);
    thread_local std::vector<Gates> gates;
    gates.clear();
    for (int64_t t = s.first; t < s.first + s.tokens; ++t) {
      const float* b = gate_inputs + t * 2 * value_heads + head;
      const float a = b[value_heads] + decay[value_heads + head];
      const float softplus = a > 20 ? a : std::log1p(std::exp(a));
      gates.push_back({std::exp(-std::exp(decay[head]) * softplus), 1 / (1 + std::exp(-*b))});
    }
    const bool wide = value_dim % (2 * kLanes) == 0;
    for (int64_t column = 0; column < value_dim; column += wide ? 2 * kLanes : 8) {
      float* strip = matrix + column * key_dim;
      wide ? run_strip<kLanes>(s, head, column, strip, gates.data())
           : run_strip<4>(s, head, column, strip, gates.data());
    }
    for (int64_t t = s.first; t < s.first + s.tokens; ++t) {
      float* row = out + t * value_width + head * value_dim;
      const float* z = mixed + t * width + channels + head * value_dim;
      normalise(row, norm, row, value_dim, eps);
      for (int64_t i = 0, left = value_dim; left > 0; i += kLanes, left -= kLanes) {
        store_some(row + i, load_some(row + i, left) * silu(load_some(z + i, left)), left);
      }
    }
  }

 private:
  struct Gates {
    float decay, beta;
  };

  // The convolution's input at a token of the chunk, or before it. Null before the sequence's
  // start.
  const float* input(const Sequence& s, int64_t token) const {
    if (token >= 0) return mixed + (s.first + token) * width;
    return s.fresh ? nullptr : s.state + value_width * key_dim + (taps - 1 + token) * channels;
  }

  // One pass for a token updates the strip, and reads it with the query and with the next key.
  template <int N>
  void run_strip(const Sequence& s, int64_t head, int64_t column, float* strip,
                 const Gates* gates) const {
    using V = Floats<N>;
    const int64_t dim = key_dim, key_head = head / (value_heads / key_heads);
    const float* q = convolved + s.first * channels + key_head * dim;
    const float* v = convolved + s.first * channels + 2 * key_width + head * value_dim + column;
    const float* k = q + key_width;
    V known[2] = {};  // what the matrix gives for the token's key
    for (int64_t i = 0; i < dim; ++i) {
      __builtin_prefetch(strip + (dim + i) * 2 * N, 1, 2);  // the next strip
      __builtin_prefetch(strip + (dim + i) * 2 * N + N, 1, 2);
      for (int j = 0; j < 2; ++j) known[j] += k[i] * load<V>(strip + (2 * i + j) * N);
    }
    for (int64_t t = 0; t < s.tokens; ++t, q += channels, k += channels, v += channels) {
      const auto [decay, beta] = gates[t];
      const float* next = t + 1 < s.tokens ? k + channels : k;
      V change[2], result[2] = {};
      for (int j = 0; j < 2; ++j) {
        change[j] = beta * (load<V>(v + j * N) - decay * std::exchange(known[j], V{}));
      }
      for (int64_t i = 0; i < dim; ++i) {
        const float query = q[i], key = k[i], next_key = next[i];
#pragma GCC unroll 2
        for (int j = 0; j < 2; ++j) {
          const V entry = decay * load<V>(strip + (2 * i + j) * N) + key * change[j];
          store(strip + (2 * i + j) * N, entry);
          result[j] += query * entry;
          known[j] += next_key * entry;
        }
      }
      float* row = out + (s.first + t) * value_width + head * value_dim + column;
      for (int j = 0; j < 2; ++j) store(row + j * N, result[j]);
    }
  }
};

inline Tensor delta_net(const Tensor& mixed, const Tensor& gates, const Tensor& states,
                        const Tensor& query_starts, const Tensor& kv_lens,
                        const Tensor& state_slots, const Tensor& convolution, const Tensor& decay,
                        const Tensor& norm, int64_t key_heads, int64_t key_dim, double eps) {
  DeltaNet net{key_heads, decay.size(1), key_dim, norm.numel(), convolution.size(0)};
  const auto starts = ints(query_starts), lens = ints(kv_lens), slots = ints(state_slots);
  TORCH_CHECK(mixed.size(1) == net.width && convolution.size(1) == net.channels &&
                  gates.sizes().equals({mixed.size(0), 2 * net.value_heads}) &&
                  net.value_heads % key_heads == 0 && net.value_dim % 8 == 0 &&
                  states.stride(1) == 1 &&
                  states.size(1) == net.value_width * key_dim + (net.taps - 1) * net.channels &&
                  starts.size() == lens.size() + 1 && slots.size() == lens.size(),
              "volery::delta_net: its tensors do not fit each other");
  std::vector<DeltaNet::Sequence> sequences;
  std::vector<size_t> owners;  // of each token
  for (size_t s = 0; s < lens.size(); ++s) {
    const int64_t tokens = starts[s + 1] - starts[s];
    if (tokens == 0) continue;
    TORCH_CHECK(starts[s] == std::ssize(owners) && tokens > 0 && starts[s + 1] <= mixed.size(0) &&
                    0 <= slots[s] && slots[s] < states.size(0),
                "volery::delta_net: sequence ", s, " lies outside the batch or the states");
    owners.resize(starts[s + 1], sequences.size());
    float* state = states.data_ptr<float>() + slots[s] * states.stride(0);
    sequences.push_back({starts[s], tokens, state, lens[s] == tokens});
  }
  Tensor convolved = new_result({mixed.size(0), net.channels});
  Tensor result = new_result({mixed.size(0), net.value_width});
  net.mixed = data(mixed), net.gate_inputs = data(gates);
  net.convolution = data(convolution), net.decay = data(decay);
  net.norm = data(norm), net.convolved = data(convolved), net.out = data(result), net.eps = eps;

  parallel_for(owners.size(), 2, [&](int64_t t) {
    const DeltaNet::Sequence& sequence = sequences[owners[t]];
    net.convolve(sequence, t - sequence.first);
  });
  parallel_ranges(sequences.size() * net.value_heads, [&](int64_t item) {
    const DeltaNet::Sequence& sequence = sequences[item / net.value_heads];
    if (item % net.value_heads == 0) net.keep_last_inputs(sequence);
    net.run_head(sequence, item % net.value_heads);
  });
  return result;
}

}  // namespace volery
