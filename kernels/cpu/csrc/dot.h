// Sums of products of bytes, four to a lane: all that the integer product asks of the CPU.
//
//   Dot<Narrow> d(weights);  sums = d.add(sums, x);  ...  Dot<Narrow>::total(sums)
//
// x is from -127 to 127. The weights are signed bytes, or if Narrow from 0 to 15, and count as if
// kBias were added to each. A sum takes at most eight `add`s. Every form gives the exact integers.
#pragma once

#include "simd.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace volery {

using Bytes = VectorOf<int8_t, 4 * kLanes>::type;
using Shorts = VectorOf<int16_t, 2 * kLanes>::type;

#if defined(__AVX512F__)
#define VOLERY_X86(name, ...) _mm512_##name(__VA_ARGS__)
#else
#define VOLERY_X86(name, ...) _mm256_##name(__VA_ARGS__)
#endif
using Words = VectorOf<long long, kLanes / 2>::type;  // as x86's intrinsics take any integers

#if defined(VOLERY_LANES)
#elif defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define VOLERY_VNNI
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define VOLERY_PAIRS
#elif defined(__ARM_FEATURE_DOTPROD)
#define VOLERY_NEON
#endif

#if defined(VOLERY_PAIRS)

// AVX2 multiplies unsigned by signed bytes, and sums pairs in 16 bits. Narrow weights can stay in
// those for a whole group. The others hand their signs to x, so that no pair overflows.
template <bool Narrow>
struct Dot {
  static constexpr int kBias = 0, kRows = kTileRows * 2 / 3;  // it needs more spare registers
  const Bytes weights, sizes = Narrow ? weights : weights < 0 ? -weights : weights;

  Ints<> add(Ints<> sums, Bytes x) const {
    if constexpr (Narrow) return (Ints<>)((Shorts)sums + pairs(x));
#if defined(__AVX512F__)
    return sums + fours(pairs(weights < 0 ? -x : x));
#else
    return sums + fours(pairs((Bytes)_mm256_sign_epi8((Words)x, (Words)weights)));
#endif
  }
  static Ints<> total(Ints<> sums) { return Narrow ? fours((Shorts)sums) : sums; }

  Shorts pairs(Bytes x) const { return (Shorts)VOLERY_X86(maddubs_epi16, (Words)sizes, (Words)x); }
  static Ints<> fours(Shorts pairs) {
    return (Ints<>)VOLERY_X86(madd_epi16, (Words)pairs, (Words)(Shorts{} + 1));
  }
};

#elif defined(VOLERY_NEON)

template <bool Narrow>
struct Dot {
  static constexpr int kBias = 0, kRows = kTileRows;
  const Bytes weights;

  Ints<> add(Ints<> sums, Bytes x) const {
    return (Ints<>)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
  }
  static Ints<> total(Ints<> sums) { return sums; }
};

#else

// VNNI multiplies unsigned by signed bytes. Any other CPU does the same in plain arithmetic.
template <bool Narrow>
struct Dot {
  static constexpr int kBias = Narrow ? 0 : 128, kRows = kTileRows;
  const Bytes weights;
  const Bits<> biased = (Bits<>)weights ^ (kBias * 0x01010101u);

  Ints<> add(Ints<> sums, Bytes x) const {
#if defined(VOLERY_VNNI)
    return (Ints<>)VOLERY_X86(dpbusd_epi32, (Words)sums, (Words)biased, (Words)x);
#else
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (Ints<>)(biased >> shift & 255) * ((Ints<>)x << (24 - shift) >> 24);
    }
    return sums;
#endif
  }
  static Ints<> total(Ints<> sums) { return sums; }
};

#endif

}  // namespace volery
