// Loads and stores of the four stored types, converted in registers and rounded once.
#pragma once
#include "calls.h"
#include "simd.h"

namespace xent {
namespace {

struct Half {
  uint16_t bits;
};
struct Brain {
  uint16_t bits;
};

template <class R>
constexpr Type kTypeOf = sizeof(R) == 4 ? Type::f32 : Type::f64;

// Calls `use` with a pointer of the array's element type.
template <class Use>
XENT_INLINE auto typed(const Array& array, Use use) {
  switch (array.type) {
    case Type::f16: return use(static_cast<Half*>(array.data));
    case Type::bf16: return use(static_cast<Brain*>(array.data));
    case Type::f32: return use(static_cast<float*>(array.data));
    default: return use(static_cast<double*>(array.data));
  }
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
#endif
    return cast<H>(u);
  }

  static XENT_INLINE F read(const float* from) { return load<F>(from); }
  static XENT_INLINE F read(const Brain* from) { return (F)(extend(load<H>(from)) << 16); }
  static XENT_INLINE F read(const Half* from) {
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

  static XENT_INLINE void write(Brain* to, F v) {
    U bits = (U)v;
    U rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    store(to, truncate(v == v ? rounded : splat<U>(0x7FC0)));
  }
  static XENT_INLINE void write(Half* to, F v) {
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

  // Rounding to odd keeps a second rounding, to 16 bits, from meeting a false tie.
  static XENT_INLINE F round_to_odd(Vec<double, N> v) {
    F single = cast<F>(v);
    auto back = cast<Vec<double, N>>(single);
    return (F)(((S)single + cast<S>(magnitude(back) > magnitude(v))) | (cast<S>(back != v) & 1));
  }
};

template <class R, class T>
XENT_INLINE Reals<R> read(const T* from) {
  if constexpr (std::is_same_v<T, double>) return cast<Reals<R>>(load<Vec<double, kLanes<R>>>(from));
  else return cast<Reals<R>>(Singles<kLanes<R>>::read(from));
}

template <class T, class V>
XENT_INLINE void write(T* to, V v) {
  using Convert = Singles<kCount<V>>;
  if constexpr (sizeof(T) > 2) store(to, cast<Vec<T, kCount<V>>>(v));
  else if constexpr (sizeof(LaneOf<V>) == 4) Convert::write(to, v);
  else Convert::write(to, Convert::round_to_odd(v));
}

// The first `count` lanes alone touch memory; the others read as 0.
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

struct EvenLanes {
  static constexpr size_t from(size_t j) { return 2 * j + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__); }
};

template <class R>
XENT_INLINE Ints<R> read_labels(const int64_t* from, size_t count) {
  using I = Ints<R>;
  int64_t some[kLanes<R>];
  if (count < kLanes<R>) {
    memset(some, 0, sizeof some);
    from = static_cast<int64_t*>(memcpy(some, static_cast<const void*>(from), count * sizeof *from));
  }
  if constexpr (sizeof(R) == 8) {
    return load<I>(from);
  } else {
    // Any negative label must stay negative.
    auto clamped = [](const int64_t* at) { return (I)(load<Ints<double>>(at) | load<Ints<double>>(at) >> 63); };
    return shuffle<EvenLanes>(clamped(from), clamped(from + kLanes<double>));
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
