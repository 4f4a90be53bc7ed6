// Vectors as wide as the instruction set being compiled for.
//
// All kernel code is in an unnamed namespace: a symbol shared between the builds would let the linker
// run AVX-512 code on a processor without it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#if defined(__SSE2__)
// GCC 12 warns of the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define XENT_INLINE inline __attribute__((always_inline))
#define XENT_LAMBDA __attribute__((always_inline))
// Keeps a loop out of line, so that it has the registers to itself.
#define XENT_APART __attribute__((noinline))

namespace xent {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, size_t N>
using Vec = typename VectorOf<T, N>::type;

// R is the arithmetic type: float or double.
template <class R>
constexpr size_t kLanes = kVectorBytes / sizeof(R);
template <class R>
using IntOf = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;
template <class R>
using Reals = Vec<R, kLanes<R>>;
template <class R>
using Ints = Vec<IntOf<R>, kLanes<R>>;
template <class R>
constexpr R kInf = std::numeric_limits<R>::infinity();
template <class R>
constexpr R kNaN = std::numeric_limits<R>::quiet_NaN();

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr size_t kCount = sizeof(V) / sizeof(LaneOf<V>);

template <class V>
XENT_INLINE V splat(LaneOf<V> value) {
  return value - V{};
}

template <class V>
XENT_INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
XENT_INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

template <class To, class From>
XENT_INLINE To cast(From v) {
  // GCC splits the generic forms of these two into halves.
  using Floats = Vec<float, kLanes<double>>;
  [[maybe_unused]] constexpr bool widens = std::is_same_v<To, Reals<double>> && std::is_same_v<From, Floats>;
  [[maybe_unused]] constexpr bool narrows = std::is_same_v<To, Floats> && std::is_same_v<From, Reals<double>>;
#if defined(__AVX512F__)
  if constexpr (widens) return _mm512_cvtps_pd(v);
  if constexpr (narrows) return _mm512_cvtpd_ps(v);
#elif defined(__AVX2__)
  if constexpr (widens) return _mm256_cvtps_pd(v);
  if constexpr (narrows) return _mm256_cvtpd_ps(v);
#endif
  return __builtin_convertvector(v, To);
}

template <class V>
XENT_INLINE V iota() {
  V v{};
  for (size_t lane = 0; lane < kCount<V>; lane++) v[lane] = lane;
  return v;
}

// Both give `b` if either is NaN.
template <class V>
XENT_INLINE V greater(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Reals<float>>) return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Reals<float>>) return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  if constexpr (std::is_same_v<V, Reals<float>>) return _mm_max_ps(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
XENT_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
XENT_INLINE V magnitude(V v) {
  using R = LaneOf<V>;
  using I = Vec<IntOf<R>, kCount<V>>;
  return (V)((I)v & std::numeric_limits<IntOf<R>>::max());
}

template <class V>
XENT_INLINE auto is_finite(V v) {
  return magnitude(v) < kInf<LaneOf<V>>;
}

// Fusing is explicit, and the compiler's is off, so that every inlined copy of a loop gives the same bits.
template <class V>
XENT_INLINE V mul_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (sizeof(LaneOf<V>) == 4) return _mm512_fmadd_ps(a, b, c);
  else return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (sizeof(LaneOf<V>) == 4) return _mm256_fmadd_ps(a, b, c);
  else return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(LaneOf<V>) == 4) return (V)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
  else return (V)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#else
  return a * b + c;
#endif
}

// Adds 1 where the mask is set.
template <class I, class Mask>
XENT_INLINE I counted(I count, Mask mask) {
  if constexpr (kVectorBytes == 64) return mask ? count + 1 : count;
  else return count - (I)mask;
}

// A product that is not yet computed, so that adding it costs one fused instruction.
template <class V>
struct Product {
  V a, b;
  XENT_INLINE V value() const { return a * b; }
  XENT_INLINE V plus(V c) const { return mul_add(a, b, c); }
};

// One bit for each lane in which `mask` is set.
template <class I>
XENT_INLINE unsigned lane_bits(I mask) {
  [[maybe_unused]] constexpr bool single = sizeof(LaneOf<I>) == 4;
#if defined(__AVX512F__)
  return single ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__)
  return single ? _mm256_movemask_ps((__m256)mask) : _mm256_movemask_pd((__m256d)mask);
#elif defined(__SSE2__)
  return single ? _mm_movemask_ps((__m128)mask) : _mm_movemask_pd((__m128d)mask);
#else
  unsigned bits = 0;
  for (size_t lane = 0; lane < kCount<I>; lane++) bits |= unsigned(mask[lane] & 1) << lane;
  return bits;
#endif
}

// Lane j of the result is lane Pick::from(j) of `a` followed by `b`.
template <class Pick, class V, size_t... J>
XENT_INLINE V shuffle(V a, V b, std::index_sequence<J...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(J)...);
#else
  using Index = IntOf<LaneOf<V>>;
  return __builtin_shuffle(a, b, Vec<Index, kCount<V>>{Index(Pick::from(J))...});
#endif
}
template <class Pick, class V>
XENT_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kCount<V>>{});
}

template <size_t Distance>
struct Partner {
  static constexpr size_t from(size_t j) { return j ^ Distance; }
};

// Combines all lanes as a tree, and leaves the result in each.
template <class V, class Combine, size_t Distance = kCount<V> / 2>
XENT_INLINE V fold(V v, Combine combine) {
  v = combine(v, shuffle<Partner<Distance>>(v, v));
  if constexpr (Distance > 1) return fold<V, Combine, Distance / 2>(v, combine);
  else return v;
}

template <class V>
double lane_sum(const V& v) {
  double sum = 0;
  for (size_t lane = 0; lane < kCount<V>; lane++) sum += v[lane];
  return sum;
}

// A vector's lanes in float64. Where they were that already, `high` is 0.
struct WidePair {
  Reals<double> low, high;
};

template <class R>
XENT_INLINE WidePair widened(Reals<R> v) {
  if constexpr (sizeof(R) == 8) {
    return {v, Reals<double>{}};
  } else {
    // GCC passes the generic form through the stack in pieces, and reading those back whole stalls.
#if defined(__AVX512F__)
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
#elif defined(__AVX2__)
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
#elif defined(__SSE2__)
    return {_mm_cvtps_pd(v), _mm_cvtps_pd(_mm_movehl_ps(v, v))};
#else
    auto wide = cast<Vec<double, kLanes<R>>>(v);
    return {load<Reals<double>>(&wide), load<Reals<double>>(reinterpret_cast<char*>(&wide) + sizeof(Reals<double>))};
#endif
  }
}

// Sums of vectors in float64, whatever their own precision.
template <class R>
class WideSum {
  Reals<double> low{}, high{};

 public:
  XENT_INLINE void add(Reals<R> v) {
    const WidePair wide = widened<R>(v);
    low += wide.low;
    if constexpr (sizeof(R) == 4) high += wide.high;
  }
  double total() const { return lane_sum(low + high); }
};

template <size_t N, size_t Side, bool Upper>
struct BlockSwap {
  static constexpr size_t from(size_t j) {
    return Upper ? (j & Side ? N + j - Side : j) : (j & Side ? N + j : j + Side);
  }
};

// Transposes a square of vectors by swapping ever smaller off-diagonal blocks.
template <class V, size_t Side = kCount<V> / 2>
XENT_INLINE void transpose(V* square) {
  constexpr size_t N = kCount<V>;
#pragma GCC unroll 16
  for (size_t i = 0; i < N; i++) {
    if (i & Side) continue;
    V a = square[i], b = square[i + Side];
    square[i] = shuffle<BlockSwap<N, Side, true>>(a, b);
    square[i + Side] = shuffle<BlockSwap<N, Side, false>>(a, b);
  }
  if constexpr (Side > 1) transpose<V, Side / 2>(square);
}

// Subnormal results are far below the accuracy bound, and cost some processors 100 cycles each.
struct FlushSubnormals {
#if defined(__SSE2__)
  unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace
}  // namespace xent
