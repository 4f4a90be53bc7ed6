// exp, log and tanh on vectors, for the ranges that softmax needs.
#pragma once
#include "simd.h"

namespace xent {
namespace {

constexpr double kLn2 = 0.6931471805599453094, kLog2E = 1.4426950408889634074;

template <class R>
struct Format {
  static constexpr int mantissa = std::numeric_limits<R>::digits - 1;
  static constexpr int bias = std::numeric_limits<R>::max_exponent - 1;
  // Adding this rounds to a whole number, which lands in the mantissa's low bits.
  static constexpr R rounder = R(3ull << (mantissa - 1));
};

// ln(2)^n / n!
constexpr double exp2_coefficient(int n) { return n == 0 ? 1 : exp2_coefficient(n - 1) * kLn2 / n; }

// (2^f - 1) / f for |f| <= 1/2, by its Taylor series.
template <class V, int Last, int N = 1>
XENT_INLINE V exp2_series(V f) {
  constexpr LaneOf<V> coefficient = exp2_coefficient(N);
  if constexpr (N == Last) return splat<V>(coefficient);
  else return mul_add(exp2_series<V, Last, N + 1>(f), f, splat<V>(coefficient));
}

#if defined(__AVX512F__)
// The bits of 2^(j / 32), minus j << 18, which adding the shifted exponent puts back.
struct OctaveTable {
  alignas(64) int32_t bits[32];
  constexpr OctaveTable() : bits() {
    for (int j = 0; j < 32; j++) {
      double excess = 0;
      for (int n = 16; n > 0; n--) excess = (excess + exp2_coefficient(n)) * j / 32;
      bits[j] = int32_t(excess * 0x1p23 + 0.5) - (j << 18);
    }
  }
};
constexpr OctaveTable kOctave;
#endif

// exp(rate * d), where that cannot overflow. It is exactly 1 at 0, flushes to 0 on underflow, and keeps NaN.
template <class R>
class Decay {
  using V = Reals<R>;
  using F = Format<R>;
  static constexpr int kTerms = sizeof(R) == 4 ? 7 : 13;
  V per_octave, floor;

  struct Split {
    V power, fraction;
  };
  XENT_INLINE Split split(V d) const {
    const V rounder = splat<V>(F::rounder + F::bias);
    d = greater(floor, d);
    V whole = mul_add(d, per_octave, rounder);
    return {(V)((Ints<R>)whole << F::mantissa), mul_add(d, per_octave, rounder - whole)};
  }

 public:
  explicit Decay(double rate) : per_octave(splat<V>(rate * kLog2E)), floor(splat<V>(-F::bias / (rate * kLog2E))) {}

  XENT_INLINE V operator()(V d) const { return factors(d).value(); }

  XENT_INLINE Product<V> factors(V d) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(R) == 4) {
      // After a lookup in this table, which fits two registers, a quadratic is accurate to 6e-8.
      const V rounder = splat<V>(F::rounder / 32 + F::bias);
      d = greater(floor, d);
      V rounded = mul_add(d, per_octave, rounder), f = mul_add(d, per_octave, rounder - rounded);
      __m512i part =
          _mm512_permutex2var_epi32(load<__m512i>(kOctave.bits), (__m512i)rounded, load<__m512i>(kOctave.bits + 16));
      V p = mul_add(mul_add(splat<V>(0.240228f), f, splat<V>(0.693157344f)), f, splat<V>(1));
      return {p, (V)((Ints<R>)part + ((Ints<R>)rounded << 18))};
    }
#endif
    auto [power, f] = split(d);
    V p;
    if constexpr (sizeof(R) == 4) {
      // A minimax polynomial reaches a relative 1e-7 with two terms fewer than the series.
      p = mul_add(splat<V>(0.00132647273f), f, splat<V>(0.00967151299f));
      p = mul_add(p, f, splat<V>(0.0555073358f));
      p = mul_add(p, f, splat<V>(0.240222424f));
      p = mul_add(p, f, splat<V>(0.693147004f));
    } else {
      p = exp2_series<V, kTerms>(f);
    }
    return {mul_add(p, f, splat<V>(1)), power};
  }

  // exp(rate * d) - 1, accurate near 0.
  XENT_INLINE V minus_one(V d) const {
    auto [power, f] = split(d);
    return mul_add(exp2_series<V, kTerms>(f) * f, power, power - 1);
  }
};

// 1 + s^2/3 + s^4/5 + ...
template <class V, int Last, int N = 1>
XENT_INLINE V atanh_series(V squared) {
  constexpr LaneOf<V> coefficient = 1.0 / N;
  if constexpr (N == Last) return splat<V>(coefficient);
  else return mul_add(atanh_series<V, Last, N + 2>(squared), squared, splat<V>(coefficient));
}

// log(x) for normal positive x, given x - 1 as exactly as the caller knows it.
template <class V>
XENT_INLINE V log_of_normal(V x, V x_minus_one) {
  using R = LaneOf<V>;
  using I = Ints<R>;
  using F = Format<R>;
  I octave = ((I)x - (I)splat<V>(0.70710678118654752)) >> F::mantissa;
  V f = octave == 0 ? x_minus_one : (V)((I)x - (octave << F::mantissa)) - 1;
  V s = f / (f + 2);
  V octaves = (V)(octave + (I)splat<V>(F::rounder)) - F::rounder;
  return mul_add(s + s, atanh_series<V, sizeof(R) == 4 ? 9 : 21>(s * s), octaves * R(kLn2));
}

// For finite x > -1.
template <class V>
XENT_INLINE V log_one_plus(V x) {
  return log_of_normal(x + 1, x);
}

template <class V>
XENT_INLINE V logarithm(V x) {
  using R = LaneOf<V>;
  auto subnormal = x < std::numeric_limits<R>::min();
  V scaled = subnormal ? x * R(0x1p64) : x;
  V result = log_of_normal(scaled, scaled - 1) - (subnormal ? splat<V>(64 * kLn2) : V{});
  return x > 0 ? (x < kInf<R> ? result : x) : x == 0 ? splat<V>(-kInf<R>) : splat<V>(kNaN<R>);
}

// cap * tanh(x / cap), with infinities kept, and its derivative.
template <class R>
class Softcap {
  using V = Reals<R>;
  R cap;
  Decay<R> decay;

 public:
  explicit Softcap(double limit) : cap(limit), decay(limit ? 2 / limit : 1) {}

  XENT_INLINE V operator()(V x) const {
    V m = decay.minus_one(-magnitude(x));
    V size = cap * (-m / (m + 2));
    return is_finite(x) ? (x < 0 ? -size : size) : x;
  }

  // This avoids 1 - tanh^2, which would cancel where tanh is near 1.
  XENT_INLINE V slope(V x) const {
    V e = decay(-magnitude(x));
    return 4 * e / ((1 + e) * (1 + e));
  }
};

}  // namespace
}  // namespace xent
