// Portable vectors, through the GCC and Clang vector extensions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace volery {

// Floats in a vector register. The tests set VOLERY_LANES to run other machines' widths.
#if defined(VOLERY_LANES)
constexpr int kLanes = VOLERY_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Rows in a register tile that is two vectors wide: 12 of 16 registers, or 24 of 32.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 12;
#else
constexpr int kTileRows = 6;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <int N = kLanes>
using Floats = typename VectorOf<float, N>::type;
template <int N = kLanes>
using Ints = typename VectorOf<int32_t, N>::type;
template <int N = kLanes>
using Bits = typename VectorOf<uint32_t, N>::type;

template <class V>
inline V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
inline void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` floats, at most a vector's worth; the other lanes hold `fill`.
inline Floats<> load_some(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load<Floats<>>(from);
  Floats<> v = fill - Floats<>{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

template <class V>
inline void store_some(float* to, V v, int64_t count) {
  if (count * sizeof(float) >= sizeof v) return store(to, v);
  std::memcpy(to, &v, count * sizeof(float));
}

// Widens N IEEE half floats.
template <int N = kLanes>
inline Floats<N> load_halves(const void* from) {
#if defined(__AVX512F__) && !defined(VOLERY_LANES)
  if constexpr (N == 16) return _mm512_cvtph_ps(load<__m256i>(from));
#endif
#if defined(__F16C__) && !defined(VOLERY_LANES)
  if constexpr (N == 8) return _mm256_cvtph_ps(load<__m128i>(from));
#endif
  // Move the bits into place, then correct the exponent's bias. Exact for every finite value.
  using Halves = typename VectorOf<uint16_t, N>::type;
  const Bits<N> half = __builtin_convertvector(load<Halves>(from), Bits<N>);
  return (Floats<N>)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

// N floats, from floats, bytes or halves.
template <int N, class T>
inline Floats<N> load_floats(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats<N>>(from);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    Ints<N> wide;
    for (int i = 0; i < N; ++i) wide[i] = from[i];
    return __builtin_convertvector(wide, Floats<N>);
  } else {
    return load_halves<N>(from);
  }
}

template <class V>
inline V max(V a, V b) {
  return a > b ? a : b;
}

// Combines a vector's lanes by halves, so that few operations wait for each other.
template <class V, class Combine>
inline auto reduce(V v, Combine combine) {
  if constexpr (sizeof v == 4 * sizeof v[0]) {
    return combine(combine(v[0], v[2]), combine(v[1], v[3]));
  } else {
    using Half = typename VectorOf<std::decay_t<decltype(v[0])>, sizeof v / sizeof v[0] / 2>::type;
    return reduce(combine(load<Half>(&v), load<Half>((char*)&v + sizeof(Half))), combine);
  }
}

template <class V>
inline auto sum_of(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

template <class V>
inline float max_of(V v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 0, to about two units in the last place; 0 from -127 down. With x = n + r, the
// result is the Taylor series of 2^r times a float built from the exponent n.
template <class V>
inline V exp2_negative(V x) {
  using I = Ints<sizeof(V) / sizeof(float)>;
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  x = max(-127 - V{}, x);                    // NaN stays
  const V shifted = x + kRound, r = x - (shifted - kRound);
  V series = r * 1.5403530e-4f + 1.3333558e-3f;
  for (float c : {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f}) {
    series = series * r + c;
  }
  return series * (V)((I)shifted << 23);
}

template <class V>
inline V exp_negative(V x) {
  return exp2_negative(x * kLog2E);
}

// x * sigmoid(y).
inline Floats<> times_sigmoid(Floats<> x, Floats<> y) {
  const Floats<> small = exp_negative(y > 0 ? -y : y);  // e^-|y| cannot overflow
  return (y > 0 ? x : x * small) / (1 + small);
}

inline Floats<> silu(Floats<> x) { return times_sigmoid(x, x); }

// GELU's usual approximation. (1 + tanh(y)) / 2 is sigmoid(2y).
inline Floats<> gelu_tanh(Floats<> x) {
  return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
}

// x * P(x), where P is the normal distribution function, to within 1e-7. That equals
// max(x, 0) - |x| * P(-|x|), and the polynomial is a minimax fit of log2 P(-|x|).
inline Floats<> gelu(Floats<> x) {
  const Floats<> size = -max(-max(x, -x), -8 - Floats<>{});  // beyond 8, the tail is nothing
  Floats<> exponent = size * 3.30938492e-5f - 7.69228674e-4f;
  for (float c : {8.08074605e-3f, -5.34121469e-2f, -0.458770931f, -1.15120173f, -0.999993086f}) {
    exponent = exponent * size + c;
  }
  return max(Floats<>{}, x) - size * exp2_negative(exponent);  // NaN stays
}

// Calls body(std::integral_constant<int, rows>), so that a tile's height is known to the compiler.
template <int Most = kTileRows, class Body>
inline void with_rows(int rows, Body&& body) {
  if (rows == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_rows<Most - 1>(rows, body);
}

// Cuts `rows` into the fewest register tiles, of even heights (8 is 4 + 4, not 6 + 2, as a low
// tile waits on its own sums), and calls body(first_row, height) for each.
template <int Most = kTileRows, class Body>
inline void for_row_tiles(int rows, Body&& body) {
  for (int first = 0, tiles = (rows + Most - 1) / Most; tiles > 0; --tiles) {
    int height = (rows - first + tiles - 1) / tiles;
    with_rows<Most>(height, [&](auto constant) { body(first, constant); });
    first += height;
  }
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace volery
