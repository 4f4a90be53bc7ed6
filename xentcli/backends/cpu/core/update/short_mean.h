// The mean of a few bfloat16 arrays, to the bits that float64 gives but mostly in float32, at twice the speed.
#pragma once
#include "strips.h"

namespace xent {
namespace {

bool is_short_mean(const UpdateCall& call) {
  bool alike = call.output.type == Type::bfloat16;
  for (size_t i = 0; i < call.term_count; i++)
    alike &= call.terms[i].value.type == Type::bfloat16 && call.terms[i].weight == 1;
  return alike && call.real == Type::float64 && call.last && !call.earlier.data && !call.base.data &&
         call.divisor == call.term_count;
}

// Two vectors of floats, which as bfloat16 fill one.
constexpr size_t kPairedLanes = 2 * kLanes<float>;

template <size_t Half>
struct Interleaved {
  static constexpr size_t from(size_t j) {
    return (j % 2 != (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)) * kLanes<float> + Half * kLanes<float> / 2 + j / 2;
  }
};

// Values have 8 significant bits, and a sum of eight needs 3 more. So while their exponents differ by at most
// 11, the sum has at most 22 bits: it is exact in float32, and its quotient is never so near a tie of
// bfloat16 as to be rounded onto it. Returns a bit for each pair of means whose values are not like that.
XENT_INLINE unsigned mean_in_float32(const UpdateCall& call, size_t first, float* means) {
  using F = Reals<float>;
  using Words = Vec<uint32_t, kLanes<float>>;
  using Shorts = Vec<uint16_t, kPairedLanes>;
  static_assert(kMostTerms <= 8);
  constexpr uint16_t kExponentStep = 1 << 7, kLeastSafe = 32 * kExponentStep, kMostSafe = 248 * kExponentStep;
  F low = -F{}, high = -F{};
  Shorts most{}, least = ~Shorts{};
  for (size_t i = 0; i < call.term_count; i++) {
    const BFloat16* values = static_cast<const BFloat16*>(call.terms[i].value.data) + first;
    __builtin_prefetch(values + kPrefetchBytes / sizeof *values);
    const Words pairs = load<Words>(values);
    low += (F)(pairs << 16), high += (F)(pairs & 0xFFFF0000);
    const Shorts sizes = (Shorts)(pairs & 0x7FFF7FFF);
    // A zero wraps round, and so is never the least.
    most = most > sizes ? most : sizes, least = lesser(least, Shorts(sizes - 1));
  }
  const auto unsafe = (most > kMostSafe) | (least < kLeastSafe) | (most - lesser(least, most) > 11 * kExponentStep);
  low /= float(call.divisor), high /= float(call.divisor);
  store(means, shuffle<Interleaved<0>>(low, high)), store(means + kLanes<float>, shuffle<Interleaved<1>>(low, high));
  return lane_bits((Ints<float>)unsafe != 0);
}

// Computes one vector of means in float64, or the `count` that are left.
XENT_INLINE void mean_in_float64(const UpdateCall& call, size_t first, size_t count, float* means) {
  Reals<double> sum = -Reals<double>{};
  for (size_t i = 0; i < call.term_count; i++)
    sum += read_first<double>(static_cast<const BFloat16*>(call.terms[i].value.data) + first, count);
  store(means, Singles<kLanes<double>>::round_to_odd(sum / call.divisor));
}

// Fills `means` with floats that round to the correct bfloat16 means.
XENT_APART void short_means(const UpdateCall& call, size_t first, size_t count, float* means) {
  constexpr size_t kWide = kLanes<double>, kPairs = kWide / 2;
  size_t at = 0;
  for (; at + kPairedLanes <= count; at += kPairedLanes) {
    for (unsigned unsafe = mean_in_float32(call, first + at, means + at); unsafe;) {
      const size_t pair = __builtin_ctz(unsafe) / kPairs * kPairs;
      mean_in_float64(call, first + at + 2 * pair, kWide, means + at + 2 * pair);
      unsafe &= ~0u << (pair + kPairs);
    }
  }
  for (; at < count; at += kWide) mean_in_float64(call, first + at, count - at, means + at);
}

}  // namespace
}  // namespace xent
