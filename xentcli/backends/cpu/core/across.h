// Consecutive rows, one in each lane: for short rows, and for classes on an inner axis.
// along.h says what each method does.
#pragma once
#include "convert.h"
#include "statistics.h"
#include "sum.h"

namespace xent {
namespace {

template <class R>
struct Across {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  static constexpr size_t kRows = W;
  static constexpr IntOf<R> kClassesPerStep = 1;
  static constexpr bool kNeedsStaging = true;
  // Elements to fetch ahead in each class's plane.
  static constexpr size_t kPlaneAhead = 256;
  const RowCall& call;
  const size_t row;
  const size_t steps = call.width;

  size_t count() const { return lesser(W, call.outer * call.inner - row); }
  I first_classes() const { return splat<I>(call.start); }
  static XENT_INLINE V total(V v) { return v; }
  V class_weights(size_t step) const { return splat<V>(static_cast<const R*>(call.class_weights)[call.start + step]); }

  // Where the lane's row starts in an array of that many classes.
  size_t offset(size_t lane, size_t width) const {
    size_t r = row + lane;
    if (call.inner == 1) return r * width;
    return call.outer == 1 ? r : r / call.inner * width * call.inner + r % call.inner;
  }

  // Staging fetches planes ahead by itself.
  struct Ahead {
    const char* next;
    size_t stride;
    XENT_INLINE void fetch(size_t step) const { __builtin_prefetch(next + step * stride, 0, 2); }
  };
  Ahead ahead(const Array& array) const {
    const size_t stride = call.inner == 1 ? W * size_of(array.type) : 0;
    return {static_cast<const char*>(array.data) + (row / W * steps + 2 * kBatchBytes / sizeof(V)) * stride, stride};
  }

  XENT_INLINE void stage(const Array& array, V* staged, R) const {
    if (side_by_side())
      typed(array, [&](auto* data) XENT_LAMBDA {
        const size_t inner = call.inner;
        auto* x = data + offset(0, steps);
        for (size_t step = 0; step < steps; step++) {
          __builtin_prefetch(x + step * inner + kPlaneAhead, 0, 2);
          staged[step] = read<R>(x + step * inner);
        }
      });
    else if (packed()) typed(array, [&](auto* data) { transpose_in(data + row * steps, steps, staged); });
    else typed(array, [&](auto* data) { gather(*this, data, staged); });
  }

  XENT_INLINE Scanned<R> scan(const Array& array, V* staged, R padding, I label) const {
    stage(array, staged, padding);
    Scanned<R> found{splat<V>(-kInf<R>), splat<I>(-1), V{}};
    I here = first_classes();
    for (size_t step = 0; step < steps; step++, here += 1) {
      V v = staged[step];
      found.top = v > found.peak ? here : found.top;
      found.peak = greater(v, found.peak);
      found.label = here == label ? v : found.label;
    }
    return found;
  }

  template <class Term>
  XENT_INLINE V sum_others(const Array& array, V* staged, I top, V* keep, Term term) const {
    const Ahead later = ahead(array);
    I here = first_classes() - 1;
    return sum_steps<V>(steps, [&](V run, size_t step) XENT_LAMBDA {
      later.fetch(step);
      const Product<V> e = term(staged[step]);
      if (keep) keep[step] = e.value();
      here += 1;
      return here == top ? run : e.plus(run);
    });
  }

  template <class Term>
  XENT_INLINE V sum_pairs(V* staged, V* other_staged, Term term) const {
    return sum_steps<V>(
        steps, [&](V run, size_t step) XENT_LAMBDA { return run + term(step, staged[step], other_staged[step]); });
  }

  // Lanes past the last row hold zeros or NaN, which `see` does not count.
  template <class Value, class See>
  XENT_INLINE void put(const Array& array, V* staged, Value value, See see) const {
    if (side_by_side())
      return typed(array, [&](auto* data) XENT_LAMBDA {
        const size_t inner = call.inner;
        auto* out = data + offset(0, steps);
        for (size_t step = 0; step < steps; step++) {
          __builtin_prefetch(out + step * inner + kPlaneAhead, 1);
          V v = value(step);
          see(v);
          write(out + step * inner, v);
        }
      });
    for (size_t step = 0; step < steps; step++) see(staged[step] = value(step));
    if (packed()) typed(array, [&](auto* data) { transpose_out(staged, steps, data + row * steps); });
    else typed(array, [&](auto* data) { scatter(*this, staged, data); });
  }

 private:
  // Contiguous rows, far enough from the block's end for whole vectors to pass theirs.
  bool packed() const { return call.inner == 1 && (row + W) * steps + W <= call.outer * steps; }
  bool side_by_side() const {
    if (steps == 1 || call.outer == 1) return count() == W;
    return call.inner >= W && row % call.inner + W <= call.inner;
  }

  // The compiler drops the shuffles that the first `Wanted` classes do not need.
  template <size_t Wanted, class T>
  static XENT_INLINE void transpose_square(const T* x, size_t width, V* staged) {
    V square[W];
#pragma GCC unroll 16
    for (size_t lane = 0; lane < W; lane++) square[lane] = read<R>(x + lane * width);
    transpose(square);
#pragma GCC unroll 16
    for (size_t step = 0; step < Wanted; step++) staged[step] = square[step];
  }

  template <class T>
  static XENT_APART void transpose_in(const T* x, size_t width, V* staged) {
    size_t left = width;
    for (; left > W * 3 / 4; left -= lesser(left, W), x += W, staged += W) transpose_square<W>(x, width, staged);
    if (left > W / 2) transpose_square<W * 3 / 4>(x, width, staged);
    else if (left > W / 4) transpose_square<W / 2>(x, width, staged);
    else if (left) transpose_square<W / 4>(x, width, staged);
  }

  // Last classes first: what they spill into the following rows is then overwritten.
  template <class T>
  static XENT_APART void transpose_out(const V* staged, size_t width, T* out) {
    for (size_t first = (width - 1) / W * W; first < width; first -= W) {
      V square[W];
#pragma GCC unroll 16
      for (size_t step = 0; step < W; step++) square[step] = staged[lesser(first + step, width - 1)];
      transpose(square);
#pragma GCC unroll 16
      for (size_t lane = 0; lane < W; lane++) write(out + lane * width + first, square[lane]);
    }
  }

  template <class T>
  static XENT_APART void gather(Across rows, const T* data, V* staged) {
    const size_t count = rows.count(), inner = rows.call.inner;
    size_t offsets[W];
    for (size_t lane = 0; lane < count; lane++) offsets[lane] = rows.offset(lane, rows.steps);
    T some[W] = {};
    for (size_t step = 0; step < rows.steps; step++) {
      for (size_t lane = 0; lane < count; lane++) store(some + lane, load<T>(data + offsets[lane] + step * inner));
      staged[step] = read<R>(some);
    }
  }

  template <class T>
  static XENT_APART void scatter(Across rows, const V* staged, T* data) {
    const size_t count = rows.count(), inner = rows.call.inner;
    size_t offsets[W];
    for (size_t lane = 0; lane < count; lane++) offsets[lane] = rows.offset(lane, rows.steps);
    T some[W];
    for (size_t step = 0; step < rows.steps; step++) {
      write(some, staged[step]);
      for (size_t lane = 0; lane < count; lane++) store(data + offsets[lane] + step * inner, some[lane]);
    }
  }
};

}  // namespace
}  // namespace xent
