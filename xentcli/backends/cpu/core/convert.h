// Loads and stores of the stored types, converted in registers and rounded once.
#pragma once
#include "calls.h"
#include "simd.h"

namespace xent {
namespace {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class R>
constexpr Type kTypeOf = sizeof(R) == 4 ? Type::float32 : Type::float64;

// round(255 * p)
struct ByteProbability {
  uint8_t level;
};

// Each of these calls `use` with a pointer of the array's element type. `use` is compiled once for each type, so each
// lists only the types that its arrays can have. This first one takes the floats.
template <class Use>
XENT_INLINE auto typed(const Array& array, Use use) {
  switch (array.type) {
    case Type::float16: return use(static_cast<Float16*>(array.data));
    case Type::bfloat16: return use(static_cast<BFloat16*>(array.data));
    case Type::float32: return use(static_cast<float*>(array.data));
    default: return use(static_cast<double*>(array.data));
  }
}

template <class Use>
XENT_INLINE void typed_input(const Array& array, Use use) {
  if (is_float(array.type)) typed(array, use);
  else if (array.type == Type::uint8) use(static_cast<uint8_t*>(array.data));
  else use(static_cast<uint16_t*>(array.data));
}

template <class Use>
XENT_INLINE void typed_probabilities(const Array& array, Use use) {
  if (is_float(array.type)) typed(array, use);
  else use(static_cast<ByteProbability*>(array.data));
}

template <class Use>
XENT_INLINE void typed_classes(const Array& array, Use use) {
  if (array.type == Type::int32) use(static_cast<int32_t*>(array.data));
  else if (array.type == Type::uint8) use(static_cast<uint8_t*>(array.data));
  else use(static_cast<uint16_t*>(array.data));
}

// A uint64 is read as the int64 of the same bits.
template <class Use>
XENT_INLINE void typed_integers(const Array& array, Use use) {
  switch (array.type) {
    case Type::int64:
    case Type::uint64: return use(static_cast<int64_t*>(array.data));
    case Type::uint32: return use(static_cast<uint32_t*>(array.data));
    case Type::int16: return use(static_cast<int16_t*>(array.data));
    case Type::int8: return use(static_cast<int8_t*>(array.data));
    default: return typed_classes(array, use);
  }
}

// GCC splits the generic forms of these conversions into halves, or into single lanes.
template <class I, class T>
XENT_INLINE I read_integers(const T* from) {
  [[maybe_unused]] constexpr bool to_int32 = sizeof(LaneOf<I>) == 4;
#if defined(__AVX512F__)
  if constexpr (to_int32 && std::is_same_v<T, uint8_t>) return (I)_mm512_cvtepu8_epi32(load<__m128i>(from));
  if constexpr (to_int32 && std::is_same_v<T, int8_t>) return (I)_mm512_cvtepi8_epi32(load<__m128i>(from));
  if constexpr (to_int32 && std::is_same_v<T, uint16_t>) return (I)_mm512_cvtepu16_epi32(load<__m256i>(from));
  if constexpr (to_int32 && std::is_same_v<T, int16_t>) return (I)_mm512_cvtepi16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
  if constexpr (to_int32 && std::is_same_v<T, uint8_t>) return (I)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
  if constexpr (to_int32 && std::is_same_v<T, int8_t>) return (I)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
  if constexpr (to_int32 && std::is_same_v<T, uint16_t>) return (I)_mm256_cvtepu16_epi32(load<__m128i>(from));
  if constexpr (to_int32 && std::is_same_v<T, int16_t>) return (I)_mm256_cvtepi16_epi32(load<__m128i>(from));
#endif
  return cast<I>(load<Vec<T, kCount<I>>>(from));
}

// Keeps each lane's low bits.
template <class T, class I>
XENT_INLINE void write_integers(T* to, I v) {
  [[maybe_unused]] constexpr bool to_bytes = sizeof(LaneOf<I>) == 4 && sizeof(T) == 1;
#if defined(__AVX512F__)
  if constexpr (to_bytes) return store(to, _mm512_cvtepi32_epi8((__m512i)v));
#elif defined(__AVX2__)
  if constexpr (to_bytes) {
    const __m256i words = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0C080400));
    return _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
#endif
  store(to, cast<Vec<T, kCount<I>>>(v));
}

template <size_t N>
struct Singles {
  using F = Vec<float, N>;
  using U = Vec<uint32_t, N>;
  using S = Vec<int32_t, N>;
  using H = Vec<uint16_t, N>;

  // GCC splits the generic forms of these two into halves.
  static XENT_INLINE U extend(H h) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return (U)_mm512_cvtepu16_epi32((__m256i)h);
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return (U)_mm256_cvtepu16_epi32((__m128i)h);
#endif
    return cast<U>(h);
  }
  static XENT_INLINE H truncate(U u) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return (H)_mm512_cvtepi32_epi16((__m512i)u);
    if constexpr (N == 8) return (H)_mm256_cvtepi32_epi16((__m256i)u);
#endif
    return cast<H>(u);
  }

  static XENT_INLINE F read(const float* from) { return load<F>(from); }
  static XENT_INLINE F read(const BFloat16* from) { return (F)(extend(load<H>(from)) << 16); }
  static XENT_INLINE F read(const Float16* from) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return _mm512_cvtph_ps(load<__m256i>(from));
#endif
#if defined(__F16C__)
    if constexpr (N == 8) return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
    if constexpr (N == 4) return (F)vcvt_f32_f16(load<float16x4_t>(from));
#endif
    U bits = extend(load<H>(from));
    S size = (S)(bits & 0x7FFF);
    S normal = (size << 13) + (size >= 0x7C00 ? splat<S>(224 << 23) : splat<S>(112 << 23));
    S subnormal = (S)(cast<F>(size) * 0x1p-24f);
    return (F)((U)(size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
  }

  static XENT_INLINE void write(BFloat16* to, F v) {
    U bits = (U)v;
    U rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    store(to, truncate(v == v ? rounded : splat<U>(0x7FC0)));
  }
  static XENT_INLINE void write(Float16* to, F v) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__F16C__)
    if constexpr (N == 8) return store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    if constexpr (N == 4) return store(to, vcvt_f16_f32((float32x4_t)v));
#endif
    F size = magnitude(v);
    U normal = ((U)size - (112u << 23) + 0xFFF + ((U)size >> 13 & 1)) >> 13;
    U subnormal = (U)(size + 0.5f) - (U)splat<F>(0.5f);  // floats near 0.5 are 2^-24 apart
    U bits = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : splat<U>(0x7C00);
    store(to, truncate((v == v ? bits : splat<U>(0x7E00)) | ((U)v >> 16 & 0x8000)));
  }

  // Rounding to odd keeps a second rounding, to 16 bits, from meeting a false tie. It leaves 13 significant
  // bits, two more than float16 has; a float holds those exactly wherever the 16-bit result is not 0.
  static XENT_INLINE F round_to_odd(Vec<double, N> v) {
    constexpr uint64_t dropped = (uint64_t{1} << 40) - 1;
    const auto bits = (Vec<uint64_t, N>)v;
    return cast<F>((Vec<double, N>)((bits | ((bits & dropped) + dropped)) & ~dropped));
  }
};

template <class R, class T>
XENT_INLINE Reals<R> read(const T* from) {
  if constexpr (std::is_same_v<T, double>) return cast<Reals<R>>(load<Vec<double, kLanes<R>>>(from));
  else if constexpr (std::is_integral_v<T>) return cast<Reals<R>>(read_integers<Ints<R>>(from));
  else return cast<Reals<R>>(Singles<kLanes<R>>::read(from));
}

// Adding 2^mantissa rounds to a whole number, which lands in the low bits. NaN gives 0.
template <class V>
XENT_INLINE auto level_of(V p) {
  using R = LaneOf<V>;
  return (Ints<R>)mul_add(greater(p, V{}), splat<V>(255), splat<V>(1 / std::numeric_limits<R>::epsilon()));
}

template <class T, class V>
XENT_INLINE void write(T* to, V v) {
  using Convert = Singles<kCount<V>>;
  if constexpr (std::is_integral_v<T>) write_integers(to, v);
  else if constexpr (std::is_same_v<T, ByteProbability>) write_integers(&to->level, level_of(v));
  else if constexpr (sizeof(T) > 2) store(to, cast<Vec<T, kCount<V>>>(v));
  else if constexpr (sizeof(LaneOf<V>) == 4) Convert::write(to, v);
  else Convert::write(to, Convert::round_to_odd(v));
}

// Reads only the first `count` lanes; the others are 0.
template <class R, class T>
XENT_INLINE Reals<R> read_first(const T* from, size_t count) {
  if (count >= kLanes<R>) return read<R>(from);
  T some[kLanes<R>] = {};
  memcpy(some, static_cast<const void*>(from), count * sizeof(T));
  return read<R>(some);
}

template <class R, class T>
XENT_INLINE R read_one(const T* from) {
  if constexpr (sizeof(T) > 2) {
    return load<T>(from);
  } else {
    const Vec<uint16_t, kLanes<R>> bits{load<uint16_t>(from)};
    return read<R>(reinterpret_cast<const T*>(&bits))[0];
  }
}

template <class T, class V>
XENT_INLINE void write_first(T* to, V v, size_t count) {
  if (count >= kCount<V>) return write(to, v);
  T some[kCount<V>];
  write(some, v);
  memcpy(static_cast<void*>(to), some, count * sizeof(T));
}

}  // namespace
}  // namespace xent
