// Sums of products of bytes, four to a lane: all that the integer product asks of the CPU.
//
//   Dot<Short> d(weights);  sums = Dot<Short>::start(a, b);  sums = d.add(sums, x);  ...
//   total(sums)
//
// The weights are unsigned, and count as kOffset less than they are. x is from -127 to 127. Every
// form gives the exact integers, but one that kSumsPairs has two limits:
//
// - A lane's first two x, and its last two, add up to at most 128 in size, unless the weights are
//   under 128.
// - If Short, `a` plus the first pairs' products ends within 16 bits. So does `b` plus the
//   second pairs'.
#pragma once

#include "simd.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace volery {

using Bytes = VectorOf<int8_t, 4 * kLanes>::type;
using Shorts = VectorOf<uint16_t, 2 * kLanes>::type;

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

// AVX2 multiplies unsigned by signed bytes, and sums pairs in 16 bits. Short sums stay in those,
// where they may wrap around meanwhile. That halves the multiplications.
template <bool Short>
struct Dot {
  static constexpr int kOffset = 0, kRows = Short ? kTileRows : kTileRows * 5 / 6;
  static constexpr bool kSumsPairs = true;
  const Bytes weights;

  static int32_t start(int a, int b) { return Short ? (a & 0xffff) | b << 16 : a + b; }
  Ints<> add(Ints<> sums, Bytes x) const {
    const auto pairs = (Shorts)VOLERY_X86(maddubs_epi16, (Words)weights, (Words)x);
    sums = Short ? (Ints<>)((Shorts)sums + pairs) : sums + fours(pairs);
    asm volatile("" : "+v"(sums));  // or the compiler regroups the sums, and runs out of registers
    return sums;
  }
  static Ints<> total(Ints<> sums) { return Short ? fours((Shorts)sums) : sums; }

  static Ints<> fours(Shorts pairs) {
    return (Ints<>)VOLERY_X86(madd_epi16, (Words)pairs, (Words)(Shorts{} + 1));
  }
};

#else

// VNNI multiplies unsigned by signed bytes, and NEON signed by signed. Any other CPU does as VNNI,
// in plain arithmetic.
template <bool Short>
struct Dot {
#if defined(VOLERY_NEON)
  static constexpr int kOffset = 128;
#else
  static constexpr int kOffset = 0;
#endif
  static constexpr int kRows = kTileRows;
  static constexpr bool kSumsPairs = false;
  const Bytes weights;

  static int32_t start(int a, int b) { return a + b; }
  Ints<> add(Ints<> sums, Bytes x) const {
#if defined(VOLERY_VNNI)
    return (Ints<>)VOLERY_X86(dpbusd_epi32, (Words)sums, (Words)weights, (Words)x);
#elif defined(VOLERY_NEON)
    return (Ints<>)vdotq_s32((int32x4_t)sums, (int8x16_t)(weights ^ -128), (int8x16_t)x);
#else
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (Ints<>)((Bits<>)weights >> shift & 255) * ((Ints<>)x << (24 - shift) >> 24);
    }
    return sums;
#endif
  }
  static Ints<> total(Ints<> sums) { return sums; }
};

#endif

}  // namespace volery
