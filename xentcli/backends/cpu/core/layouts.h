// The two ways to lay rows over vector lanes. Each stages a tile as `steps` vectors, so that the row
// kernel is written once: a row's statistic is then a vector too, the same in every lane for Along.
#pragma once
#include "convert.h"

namespace xent {
namespace {

template <class R>
struct Largest {
  Reals<R> value;
  Ints<R> index;  // the lowest of ties; -1 if nothing is above -inf
};

// One contiguous row; the lanes are consecutive classes.
template <class R>
struct Along {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  static constexpr IntOf<R> kClassesPerStep = W;
  const RowCall& call;
  size_t row;
  size_t steps = (call.width + W - 1) / W;

  I first_classes() const { return iota<I>() + IntOf<R>(call.start); }

  static XENT_INLINE V total(V v) {
    return fold(v, [](V a, V b) { return a + b; });
  }

  V class_weights(size_t step) const {
    return read_first<R>(static_cast<const R*>(call.class_weights) + call.start + step * W, call.width - step * W);
  }

  // The staged value of that class, or 0 if it is in another tile.
  V pick(const V* staged, I classes) const {
    size_t at = classes[0] - call.start;
    return splat<V>(at < call.width ? staged[at / W][at % W] : 0);
  }

  // Where the next row starts, for fetching while this one is in the arithmetic units.
  struct Ahead {
    const char* next;
    size_t stride;
    XENT_INLINE void fetch(size_t step) const { __builtin_prefetch(next + step * stride, 0, 2); }
  };
  Ahead ahead(const Array& array) const {
    size_t size = size_of(array.type);
    return {static_cast<const char*>(array.data) + (row + 1) * call.width * size, W * size};
  }

  void stage(const Array& array, V* staged, R padding) const {
    typed(array, [&](auto* data) { stage_from(0, data + row * call.width, staged, padding); });
  }

  Largest<R> stage_and_scan(const Array& array, V* staged, R padding) const {
    V best = splat<V>(-kInf<R>);
    I best_step{};
    auto consider = [&](V v, size_t step) {
      best_step = v > best ? splat<I>(step) : best_step;
      best = greater(v, best);
    };
    size_t step = 0;
    typed(array, [&](auto* data) {
      auto* x = data + row * call.width;
      for (size_t whole = call.width / W; step + 4 <= whole; step += 4) {
        V v[4];
        for (size_t j = 0; j < 4; j++) staged[step + j] = v[j] = read<R>(x + (step + j) * W);
        consider(greater(greater(v[0], v[1]), greater(v[2], v[3])), step);
      }
      stage_from(step, x, staged, padding);
    });
    for (; step < steps; step++) consider(staged[step], step);

    V value = fold(best, [](V a, V b) { return greater(a, b); });
    if (!(value[0] > -kInf<R>)) return {value, splat<I>(-1)};
    step = fold(best == value ? best_step : splat<I>(steps), [](I a, I b) { return lesser(a, b); })[0];
    uint64_t ties = 0;
    for (size_t j = 0; j < 4; j++) ties |= uint64_t(lane_bits(staged[lesser(step + j, steps - 1)] == value)) << j * W;
    return {value, splat<I>(call.start + step * W + __builtin_ctzll(ties))};
  }

  void unstage(const Array& array, const V* staged) const {
    typed(array, [&](auto* data) {
      auto* out = data + row * call.width;
      size_t whole = call.width / W;
      for (size_t step = 0; step < whole; step++) write(out + step * W, staged[step]);
      if (whole < steps) write_first(out + whole * W, staged[whole], overlaps_next_row() ? W : call.width % W);
    });
  }

 private:
  // A whole vector may pass the row's end if another row follows: that one is written later.
  bool overlaps_next_row() const { return row * call.width + steps * W <= call.outer * call.width; }

  template <class T>
  XENT_INLINE void stage_from(size_t step, const T* x, V* staged, R padding) const {
    size_t whole = call.width / W, tail = call.width % W;
    for (; step < whole; step++) staged[step] = read<R>(x + step * W);
    if (!tail) return;
    V v = read_first<R>(x + whole * W, overlaps_next_row() ? W : tail);
    staged[whole] = iota<I>() < IntOf<R>(tail) ? v : splat<V>(padding);
  }
};

// Consecutive rows, one in each lane: for short rows, and for classes on an inner axis.
template <class R>
struct Across {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  static constexpr IntOf<R> kClassesPerStep = 1;
  // Bytes to fetch ahead in packed rows, and elements in each class's plane.
  static constexpr size_t kPackedAhead = 4096, kPlaneAhead = 128;
  const RowCall& call;
  size_t row, count;
  size_t steps = call.width;

  I first_classes() const { return splat<I>(call.start); }
  static XENT_INLINE V total(V v) { return v; }
  V class_weights(size_t step) const { return splat<V>(static_cast<const R*>(call.class_weights)[call.start + step]); }

  V pick(const V* staged, I classes) const {
    V picked{};
    I here = first_classes();
    for (size_t step = 0; step < steps; step++, here += 1) picked = here == classes ? staged[step] : picked;
    return picked;
  }

  // Staging fetches ahead by itself.
  struct Ahead {
    XENT_INLINE void fetch(size_t) const {}
  };
  Ahead ahead(const Array&) const { return {}; }

  // Where the lane's row starts in an array of that many classes.
  size_t offset(size_t lane, size_t width) const {
    size_t r = row + lane;
    return call.inner == 1 ? r * width : r / call.inner * width * call.inner + r % call.inner;
  }

  void stage(const Array& array, V* staged, R) const {
    const size_t width = steps, inner = call.inner;
    typed(array, [&](auto* data) {
      auto* x = data + offset(0, width);
      if (packed()) {
        for (size_t byte = 0; byte < W * width * sizeof *x; byte += 64)
          __builtin_prefetch(reinterpret_cast<const char*>(x) + kPackedAhead + byte);
        for (size_t first = 0; first < width; first += W) {
          V square[W];
#pragma GCC unroll 16
          for (size_t lane = 0; lane < W; lane++) square[lane] = read<R>(x + lane * width + first);
          transpose(square);
#pragma GCC unroll 16
          for (size_t step = 0; step < W; step++) staged[first + step] = square[step];
        }
      } else if (side_by_side()) {
        for (size_t step = 0; step < width; step++) {
          __builtin_prefetch(x + step * inner + kPlaneAhead, 0, 2);
          staged[step] = read<R>(x + step * inner);
        }
      } else {
        size_t offsets[W];
        for (size_t lane = 0; lane < count; lane++) offsets[lane] = offset(lane, width);
        std::decay_t<decltype(*data)> some[W] = {};
        for (size_t step = 0; step < width; step++) {
          for (size_t lane = 0; lane < count; lane++) memcpy(some + lane, data + offsets[lane] + step * inner, sizeof *some);
          staged[step] = read<R>(some);
        }
      }
    });
  }

  Largest<R> stage_and_scan(const Array& array, V* staged, R padding) const {
    stage(array, staged, padding);
    Largest<R> largest{splat<V>(-kInf<R>), splat<I>(-1)};
    I here = first_classes();
    for (size_t step = 0; step < steps; step++, here += 1) {
      largest.index = staged[step] > largest.value ? here : largest.index;
      largest.value = greater(staged[step], largest.value);
    }
    return largest;
  }

  void unstage(const Array& array, const V* staged) const {
    const size_t width = steps, inner = call.inner;
    typed(array, [&](auto* data) {
      auto* out = data + offset(0, width);
      if (packed()) {
        // Last classes first: what they spill into the following rows is then overwritten.
        for (size_t first = (width - 1) / W * W; first < width; first -= W) {
          V square[W];
#pragma GCC unroll 16
          for (size_t step = 0; step < W; step++) square[step] = staged[first + step];
          transpose(square);
#pragma GCC unroll 16
          for (size_t lane = 0; lane < W; lane++) write(out + lane * width + first, square[lane]);
        }
      } else if (side_by_side()) {
        for (size_t step = 0; step < width; step++) write(out + step * inner, staged[step]);
      } else {
        size_t offsets[W];
        for (size_t lane = 0; lane < count; lane++) offsets[lane] = offset(lane, width);
        std::decay_t<decltype(*data)> some[W];
        for (size_t step = 0; step < width; step++) {
          write(some, staged[step]);
          for (size_t lane = 0; lane < count; lane++) memcpy(data + offsets[lane] + step * inner, some + lane, sizeof *some);
        }
      }
    });
  }

 private:
  // Contiguous rows, far enough from the block's end for whole vectors to pass theirs.
  bool packed() const { return call.inner == 1 && (row + W) * steps + W <= call.outer * steps; }
  bool side_by_side() const { return count == W && row % call.inner + W <= call.inner; }
};

}  // namespace
}  // namespace xent
