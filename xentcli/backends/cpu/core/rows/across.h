// The layout for short rows, and for classes on an inner axis: a vector's lanes are consecutive rows.
// along.h says what each method does.
#pragma once
#include "arithmetic.h"

namespace xent {
namespace {

struct Across {
  static constexpr size_t kRows = W;
  static constexpr IntOf<real> kClassesPerStep = 1;
  static constexpr bool kNeedsStaging = true;
  // Elements to fetch ahead in each class's plane.
  static constexpr size_t kPlaneAhead = 256;
  const RowCall& call;
  const size_t row;
  const size_t steps = call.width;

  size_t count() const { return lesser(W, call.outer * call.inner - row); }
  ints first_classes() const { return all_ints(call.start); }
  static real& staged_at(reals* staged, size_t lane, size_t index) { return reinterpret_cast<real*>(staged + index)[lane]; }
  static XENT_INLINE reals total(reals v) { return v; }
  reals class_weights(size_t step) const { return all_reals(static_cast<const real*>(call.class_weights.data)[call.start + step]); }

  // Where the lane's row starts in an array of that many classes.
  size_t offset(size_t lane, size_t width) const {
    size_t r = row + lane;
    if (call.inner == 1) return r * width;
    return call.outer == 1 ? r : r / call.inner * width * call.inner + r % call.inner;
  }

  // This prefetches only contiguous rows. For strided ones, `stage` prefetches the planes itself.
  struct Ahead {
    const char* next;
    size_t stride;
    XENT_INLINE void fetch(size_t step) const { __builtin_prefetch(next + step * stride, 0, 2); }
  };
  Ahead ahead(const Array& array, size_t = 0, size_t = 0) const {
    const size_t stride = call.inner == 1 ? W * size_of(array.type) : 0;
    return {static_cast<const char*>(array.data) + (row / W * steps + 2 * kBundleBytes / sizeof(reals)) * stride, stride};
  }

  XENT_INLINE void stage(const Array& array, reals* staged, real) const {
    typed_input(array, [&](auto* data) XENT_LAMBDA {
      if (!side_by_side()) return packed() ? transpose_in(data + row * steps, steps, staged) : gather(*this, data, staged);
      const size_t inner = call.inner;
      auto* x = data + offset(0, steps);
      for (size_t step = 0; step < steps; step++) {
        __builtin_prefetch(x + step * inner + kPlaneAhead, 0, 2);
        staged[step] = read<real>(x + step * inner);
      }
    });
  }

  XENT_INLINE Scanned scan(const Array& array, reals* staged, real padding, ints label) const {
    stage(array, staged, padding);
    return scan_staged(staged, label);
  }

  XENT_INLINE Scanned scan_staged(const reals* staged, ints label) const {
    Scanned found{all_reals(-kInf<real>), all_ints(-1), reals{}};
    ints here = first_classes();
    for (size_t step = 0; step < steps; step++, here += 1) {
      reals v = staged[step];
      found.top = v > found.peak ? here : found.top;
      found.peak = greater(v, found.peak);
      found.label = here == label ? v : found.label;
    }
    return found;
  }

  template <size_t N, class Add>
  XENT_INLINE Sums<N> sum_others(const Array&, reals* staged, ints top, Ahead later, Add add) const {
    ints here = first_classes() - 1;
    return sum_steps<N>(steps, [&](Sums<N> partial, size_t step) XENT_LAMBDA {
      later.fetch(step);
      here += 1;
      return add(partial, step, staged[step], [&](reals term) XENT_LAMBDA { return here == top ? reals{} : term; });
    });
  }

  template <size_t N, bool, class Add>
  XENT_INLINE Sums<N> sum_pairs(reals* staged, reals* other_staged, Add add) const {
    return sum_steps<N>(steps, [&](Sums<N> partial, size_t step) XENT_LAMBDA { return add(partial, step, staged[step], other_staged[step]); });
  }

  XENT_INLINE ints count_before(const Array&, reals* staged, ints label, reals bar) const {
    ints count{}, here = first_classes();
    for (size_t step = 0; step < steps; step++, here += 1)
      count -= (staged[step] > bar) | ((here < label) & (staged[step] == bar));
    return count;
  }

  // Lanes past the last row hold zeros, which `see` does not count.
  template <class T, class Value, class See>
  XENT_INLINE void put(T* tile_data, reals* staged, Value value, See see) const {
    if (!side_by_side()) {
      for (size_t step = 0; step < steps; step++) see(staged[step] = value(step));
      return packed() ? transpose_out(staged, steps, tile_data + row * steps) : scatter(*this, staged, tile_data);
    }
    const size_t inner = call.inner;
    T* const out = tile_data + offset(0, steps);
    for (size_t step = 0; step < steps; step++) {
      __builtin_prefetch(out + step * inner + kPlaneAhead, 1);
      reals v = value(step);
      see(v);
      write(out + step * inner, v);
    }
  }

 private:
  // Whether the rows are contiguous, and far enough from the tile's end for whole vectors to overrun them.
  bool packed() const { return call.inner == 1 && (row + W) * steps + W <= call.outer * steps; }
  bool side_by_side() const {
    if (steps == 1 || call.outer == 1) return count() == W;
    return call.inner >= W && row % call.inner + W <= call.inner;
  }

  // The compiler drops the shuffles that the first `Wanted` classes do not need.
  template <size_t Wanted, class T>
  static XENT_INLINE void transpose_square(const T* x, size_t width, reals* staged) {
    reals square[W];
#pragma GCC unroll 16
    for (size_t lane = 0; lane < W; lane++) square[lane] = read<real>(x + lane * width);
    transpose(square);
#pragma GCC unroll 16
    for (size_t step = 0; step < Wanted; step++) staged[step] = square[step];
  }

  template <class T>
  static XENT_APART void transpose_in(const T* x, size_t width, reals* staged) {
    size_t left = width;
    for (; left > W * 3 / 4; left -= lesser(left, W), x += W, staged += W) transpose_square<W>(x, width, staged);
    if (left > W / 2) transpose_square<W * 3 / 4>(x, width, staged);
    else if (left > W / 4) transpose_square<W / 2>(x, width, staged);
    else if (left) transpose_square<W / 4>(x, width, staged);
  }

  // The last classes are written first, so that what they spill into the following rows is overwritten.
  template <class T>
  static XENT_APART void transpose_out(const reals* staged, size_t width, T* out) {
    for (size_t first = (width - 1) / W * W; first < width; first -= W) {
      reals square[W];
#pragma GCC unroll 16
      for (size_t step = 0; step < W; step++) square[step] = staged[lesser(first + step, width - 1)];
      transpose(square);
#pragma GCC unroll 16
      for (size_t lane = 0; lane < W; lane++) write(out + lane * width + first, square[lane]);
    }
  }

  template <class T>
  static XENT_APART void gather(Across layout, const T* data, reals* staged) {
    const size_t count = layout.count(), inner = layout.call.inner;
    size_t offsets[W];
    for (size_t lane = 0; lane < count; lane++) offsets[lane] = layout.offset(lane, layout.steps);
    T some[W] = {};
    for (size_t step = 0; step < layout.steps; step++) {
      for (size_t lane = 0; lane < count; lane++) store(some + lane, load<T>(data + offsets[lane] + step * inner));
      staged[step] = read<real>(some);
    }
  }

  template <class T>
  static XENT_APART void scatter(Across layout, const reals* staged, T* data) {
    const size_t count = layout.count(), inner = layout.call.inner;
    size_t offsets[W];
    for (size_t lane = 0; lane < count; lane++) offsets[lane] = layout.offset(lane, layout.steps);
    T some[W];
    for (size_t step = 0; step < layout.steps; step++) {
      write(some, staged[step]);
      for (size_t lane = 0; lane < count; lane++) store(data + offsets[lane] + step * inner, some[lane]);
    }
  }
};

}  // namespace
}  // namespace xent
