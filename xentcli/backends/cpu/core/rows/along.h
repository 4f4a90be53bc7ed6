// The layout for wide contiguous rows: a vector's lanes are consecutive classes of one row.
//
// A layout presents a tile as `steps` vectors, so that each loop is written once for this one and for
// across.h. What is known of a row is then a vector too, here the same in every lane. To stage a tile is
// to copy it, as such vectors, into a buffer that the loops may change.
#pragma once
#include "arithmetic.h"

namespace xent {
namespace {

struct Along {
  static constexpr size_t kRows = 1;
  static constexpr IntOf<real> kClassesPerStep = W;
  // Rows can be read where they lie, which saves a copy through the cache.
  static constexpr bool kNeedsStaging = false;
  const RowCall& call;
  const size_t row;
  const size_t width = call.width, whole = width / W, steps = (width + W - 1) / W;

  size_t count() const { return 1; }
  ints first_classes() const { return iota<ints>() + IntOf<real>(call.start); }

  // The place of a row's class in a staging buffer. `index` counts from the tile's first class.
  static real& staged_at(reals* staged, size_t, size_t index) { return reinterpret_cast<real*>(staged)[index]; }

  // Turns a sum over the steps into the sum over the row.
  template <class Vector>
  static XENT_INLINE Vector total(Vector v) {
    return fold(v, [](Vector a, Vector b) { return a + b; });
  }

  reals class_weights(size_t step) const {
    return read_first<real>(static_cast<const real*>(call.class_weights.data) + call.start + step * W, width - step * W);
  }

  // Calls `use` with the row's first value: in `staged` if that is given, else in the array of floats.
  template <class Use>
  XENT_INLINE auto with_row(const Array& array, reals* staged, Use use) const {
    return typed(staged ? Array{staged, kTypeOf<real>} : row_of(array), use);
  }

  // Reads the partial vector that follows the whole ones, padded.
  template <class T>
  XENT_INLINE reals tail(const T* x, real padding = -kInf<real>) const {
    reals v = read_first<real>(x + whole * W, may_overrun() ? W : width % W);
    return iota<ints>() < IntOf<real>(width % W) ? v : all_reals(padding);
  }

  // Prefetches a later row while this one is computed.
  struct Ahead {
    const char* next;
    size_t stride;
    XENT_INLINE void fetch(size_t step) const { __builtin_prefetch(next + step * stride, 0, 2); }
  };
  // To keep the memory busy throughout, each loop over a row prefetches some quarters of the later row.
  Ahead ahead(const Array& array, size_t first_quarter = 0, size_t quarters = 4) const {
    const size_t size = size_of(array.type), distance = greater(width * size, 3 * kBundleBytes);
    const char* here = static_cast<const char*>(row_of(array).data);
    // Fetching what is not mapped would walk the page tables each time.
    if (!may_overrun()) return {here, 0};
    return {here + distance + width * size * first_quarter / 4, W * size * quarters / 4};
  }

  void stage(const Array& array, reals* staged, real padding) const {
    typed_input(row_of(array), [&](auto* x) XENT_LAMBDA {
      for (size_t step = 0, end = whole; step < end; step++) staged[step] = read<real>(x + step * W);
      if (whole < steps) staged[whole] = tail(x, padding);
    });
  }

  // Finds the peak and the label's value. It also stages the row if `staged` is given, as it must be for integers.
  XENT_INLINE Scanned scan(const Array& array, reals* staged, real padding, ints label) const {
    if (!is_float(array.type)) return stage(array, staged, padding), scan_staged(staged, label);
    return with_row(array, nullptr, [&](auto* x) XENT_LAMBDA { return find_peak(x, ahead(array, 0, 1), staged, padding, label); });
  }

  XENT_APART Scanned scan_staged(const reals* staged, ints label) const {
    return find_peak(reinterpret_cast<const real*>(staged), {reinterpret_cast<const char*>(staged), 0}, nullptr, 0, label);
  }

  // N sums over all classes but `top`. `add(partial, step, value, but_top)` gives `partial` plus that step's terms,
  // where `but_top(v)` is `v` with 0 for that class.
  template <size_t N, class Add>
  XENT_INLINE Sums<N> sum_others(const Array& array, reals* staged, ints top, Ahead later, Add add) const {
    return with_row(array, staged, [&](auto* x) XENT_LAMBDA {
      const size_t top_step = (top[0] - call.start) / W;
      auto add_others = [&](Sums<N> partial, size_t step, reals value) XENT_LAMBDA {
        return add(partial, step, value, [&](reals term) XENT_LAMBDA {
          if (__builtin_expect(step != top_step, 1)) return term;
          return first_classes() + IntOf<real>(step * W) == top ? reals{} : term;
        });
      };
      Sums<N> sums = sum_steps<N>(whole, [&](Sums<N> partial, size_t step) XENT_LAMBDA {
        later.fetch(step);
        return add_others(partial, step, read<real>(x + step * W));
      });
      if (whole < steps) sums = add_others(sums, whole, tail(x));
#pragma GCC unroll 16
      for (size_t i = 0; i < N; i++) sums.at[i] = total(sums.at[i]);
      return sums;
    });
  }

  // N sums over the tile's two arrays, which are both staged or of one type. `add(partial, step, logits, other)`
  // gives `partial` plus that step's terms. The code for arrays that are not staged is left out if they always are.
  template <size_t N, bool AlwaysStaged, class Add>
  XENT_INLINE Sums<N> sum_pairs(reals* staged, reals* other_staged, Add add) const {
    auto sum = [&](auto* x) XENT_LAMBDA {
      auto* y = static_cast<decltype(x)>(staged ? static_cast<void*>(other_staged) : row_of(call.other).data);
      const Ahead later = ahead(call.logits, 1, 3), other_later = ahead(call.other, 1, 3);
      Sums<N> sums = sum_steps<N>(whole, [&](Sums<N> partial, size_t step) XENT_LAMBDA {
        later.fetch(step), other_later.fetch(step);
        return add(partial, step, read<real>(x + step * W), read<real>(y + step * W));
      });
      if (whole < steps) sums = add(sums, whole, tail(x), tail(y));
#pragma GCC unroll 16
      for (size_t i = 0; i < N; i++) sums.at[i] = total(sums.at[i]);
      return sums;
    };
    if constexpr (AlwaysStaged) return sum(reinterpret_cast<real*>(staged));
    else return with_row(call.logits, staged, sum);
  }

  // How many classes have a value above `bar`, or have that value and come before `label`.
  XENT_INLINE ints count_before(const Array& array, reals* staged, ints label, reals bar) const {
    return with_row(array, staged, [&](auto* x) XENT_LAMBDA {
      const size_t label_step = lesser<size_t>(whole, greater<int64_t>(0, label[0] - int64_t(call.start)) / W);
      ints count{};
      auto either_side = [&](size_t step, reals v) XENT_LAMBDA {
        const flags lower = first_classes() + IntOf<real>(step * W) < label;
        count -= (iota<ints>() < IntOf<real>(width - step * W)) & ((v > bar) | (lower & (v == bar)));
      };
#pragma GCC unroll 4
      for (size_t step = 0; step < label_step; step++) count = counted(count, read<real>(x + step * W) >= bar);
      if (label_step < whole) either_side(label_step, read<real>(x + label_step * W));
#pragma GCC unroll 4
      for (size_t step = label_step + 1; step < whole; step++) count = counted(count, read<real>(x + step * W) > bar);
      if (whole < steps) either_side(whole, tail(x));
      return total(count);
    });
  }

  // Writes `value(step)` for each step in order to a tile of type T, and passes each vector to `see`.
  template <class T, class Value, class See>
  XENT_INLINE void put(T* tile_data, reals*, Value value, See see) const {
    T* const out = tile_data + row * width;
    for (size_t step = 0; step < whole; step++) {
      reals v = value(step);
      see(v);
      write(out + step * W, v);
    }
    if (whole == steps) return;
    reals v = iota<ints>() < IntOf<real>(width % W) ? value(whole) : reals{};
    see(v);
    write_first(out + whole * W, v, may_overrun() ? W : width % W);
  }

 private:
  Array row_of(const Array& array) const {
    return {static_cast<char*>(array.data) + row * width * size_of(array.type), array.type};
  }

  // A whole vector may pass the row's end if another row follows: that one is written later.
  bool may_overrun() const { return row + 1 < call.outer; }

  // Each lane remembers the group of four steps in which it met its largest value; that group is then searched.
  template <class T>
  XENT_INLINE Scanned find_peak(const T* x, Ahead later, reals* staged, real padding, ints label) const {
    reals best = all_reals(-kInf<real>);
    ints best_step{};
    auto consider = [&](reals v, size_t step) XENT_LAMBDA {
      best_step = v > best ? all_ints(step) : best_step;
      best = greater(v, best);
    };
    size_t step = 0;
    for (; step + 4 <= whole; step += 4) {
      later.fetch(step);
      reals a = read<real>(x + step * W), b = read<real>(x + (step + 1) * W);
      reals c = read<real>(x + (step + 2) * W), d = read<real>(x + (step + 3) * W);
      if (staged) staged[step] = a, staged[step + 1] = b, staged[step + 2] = c, staged[step + 3] = d;
      consider(greater(greater(a, b), greater(c, d)), step);
    }
    for (; step < whole; step++) {
      reals v = read<real>(x + step * W);
      if (staged) staged[step] = v;
      consider(v, step);
    }
    const reals last = whole < steps ? tail(x) : all_reals(-kInf<real>);
    consider(last, whole);
    if (staged && whole < steps) staged[whole] = tail(x, padding);

    const size_t labelled = label[0] - call.start;
    Scanned found{fold(best, [](reals a, reals b) { return greater(a, b); }), all_ints(-1), reals{}};
    if (labelled < width) found.label = all_reals(read_one<real>(x + labelled));
    if (!(found.peak[0] > -kInf<real>)) return found;
    // The earliest of those groups. Two lanes are not folded: GCC 12 fails on that where int64 has no comparison.
    const ints groups = best == found.peak ? best_step : all_ints(steps);
    if constexpr (W == 2) step = lesser(groups[0], groups[1]);
    else step = fold(groups, [](ints a, ints b) { return lesser(a, b); })[0];
    uint64_t ties = 0;
    for (size_t j = 0; j < 4; j++)
      ties |= uint64_t(lane_bits((step + j < whole ? read<real>(x + (step + j) * W) : last) == found.peak)) << j * W;
    found.top = all_ints(call.start + step * W + __builtin_ctzll(ties));
    return found;
  }
};

}  // namespace
}  // namespace xent
