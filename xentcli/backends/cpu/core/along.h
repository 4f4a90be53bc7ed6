// Wide contiguous rows: the lanes are consecutive classes of one row.
//
// A layout presents a tile as `steps` vectors, so that the row kernel is written once for this one and
// for across.h. A row's statistic is then a vector too, here the same in every lane.
#pragma once
#include "convert.h"
#include "statistics.h"
#include "sum.h"

namespace xent {
namespace {

template <class R>
struct Along {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  static constexpr size_t kRows = 1;
  static constexpr IntOf<R> kClassesPerStep = W;
  // Rows can be read where they lie, which saves a copy through the cache.
  static constexpr bool kNeedsStaging = false;
  const RowCall& call;
  const size_t row;
  const size_t width = call.width, whole = width / W, steps = (width + W - 1) / W;

  I first_classes() const { return iota<I>() + IntOf<R>(call.start); }

  static XENT_INLINE V total(V v) {
    return fold(v, [](V a, V b) { return a + b; });
  }

  V class_weights(size_t step) const {
    return read_first<R>(static_cast<const R*>(call.class_weights) + call.start + step * W, width - step * W);
  }

  // Calls `use` with the row's first value: in `staged` if that is given, else in the array.
  template <class Use>
  XENT_INLINE auto with_row(const Array& array, V* staged, Use use) const {
    const Array row_only = staged ? Array{staged, kTypeOf<R>} : Array{at(array, row), array.type};
    return typed(row_only, use);
  }

  // The vector after the whole ones.
  template <class T>
  XENT_INLINE V tail(const T* x, R padding = -kInf<R>) const {
    V v = read_first<R>(x + whole * W, may_overrun() ? W : width % W);
    return iota<I>() < IntOf<R>(width % W) ? v : splat<V>(padding);
  }

  // Fetches a later row while this one is in the arithmetic units.
  struct Ahead {
    const char* next;
    size_t stride;
    XENT_INLINE void fetch(size_t step) const { __builtin_prefetch(next + step * stride, 0, 2); }
  };
  // To keep the memory busy throughout, each pass fetches its share of the row's quarters.
  Ahead ahead(const Array& array, size_t first_quarter = 0, size_t quarters = 4) const {
    const size_t size = size_of(array.type), distance = greater(width * size, kBatchBytes);
    // Fetching what is not mapped would walk the page tables each time.
    if (!may_overrun()) return {at(array, row), 0};
    return {at(array, row) + distance + width * size * first_quarter / 4, W * size * quarters / 4};
  }

  void stage(const Array& array, V* staged, R padding) const {
    with_row(array, nullptr, [&](auto* x) XENT_LAMBDA {
      for (size_t step = 0, end = whole; step < end; step++) staged[step] = read<R>(x + step * W);
      if (whole < steps) staged[whole] = tail(x, padding);
    });
  }

  // Also stages the row if `staged` is given.
  XENT_INLINE Scanned<R> scan(const Array& array, V* staged, R padding, I label) const {
    return with_row(array, nullptr, [&](auto* x) XENT_LAMBDA {
      const Ahead later = ahead(array, 0, 1);
      const V last = whole < steps ? tail(x) : splat<V>(-kInf<R>);
      V best = splat<V>(-kInf<R>);
      I best_step{};
      auto consider = [&](V v, size_t step) XENT_LAMBDA {
        best_step = v > best ? splat<I>(step) : best_step;
        best = greater(v, best);
      };
      size_t step = 0;
      for (; step + 4 <= whole; step += 4) {
        later.fetch(step);
        V a = read<R>(x + step * W), b = read<R>(x + (step + 1) * W);
        V c = read<R>(x + (step + 2) * W), d = read<R>(x + (step + 3) * W);
        if (staged) staged[step] = a, staged[step + 1] = b, staged[step + 2] = c, staged[step + 3] = d;
        consider(greater(greater(a, b), greater(c, d)), step);
      }
      for (; step < whole; step++) {
        V v = read<R>(x + step * W);
        if (staged) staged[step] = v;
        consider(v, step);
      }
      consider(last, whole);
      if (staged && whole < steps) staged[whole] = tail(x, padding);

      const size_t labelled = label[0] - call.start;
      Scanned<R> found{fold(best, [](V a, V b) { return greater(a, b); }), splat<I>(-1), V{}};
      if (labelled < width) found.label = splat<V>(read_one<R>(x + labelled));
      if (!(found.peak[0] > -kInf<R>)) return found;
      step = fold(best == found.peak ? best_step : splat<I>(steps), [](I a, I b) { return lesser(a, b); })[0];
      uint64_t ties = 0;
      for (size_t j = 0; j < 4; j++)
        ties |= uint64_t(lane_bits((step + j < whole ? read<R>(x + (step + j) * W) : last) == found.peak)) << j * W;
      found.top = splat<I>(call.start + step * W + __builtin_ctzll(ties));
      return found;
    });
  }

  // The sum of `term(value)` over all classes but `top`. All terms go to `keep` if that is given.
  template <class Term>
  XENT_INLINE V sum_others(const Array& array, V* staged, I top, V* keep, Term term) const {
    return with_row(array, staged, [&](auto* x) XENT_LAMBDA {
      const Ahead later = call.steps & kReduce ? ahead(array, 1, 3) : ahead(array);
      const size_t top_step = (top[0] - call.start) / W;
      auto add = [&](V run, size_t step, V value) XENT_LAMBDA {
        const Product<V> e = term(value);
        if (keep) keep[step] = e.value();
        V with = e.plus(run);
        if (__builtin_expect(step != top_step, 1)) return with;
        return first_classes() + IntOf<R>(step * W) == top ? run : with;
      };
      V sum = sum_steps<V>(whole, [&](V run, size_t step) XENT_LAMBDA {
        later.fetch(step);
        return add(run, step, read<R>(x + step * W));
      });
      return total(whole < steps ? add(sum, whole, tail(x)) : sum);
    });
  }

  // The sum of `term(step, x, y)` over two rows, which are both staged or else of one type.
  template <class Term>
  XENT_INLINE V sum_pairs(V* staged, V* other_staged, Term term) const {
    return with_row(call.logits, staged, [&](auto* x) XENT_LAMBDA {
      auto* y = static_cast<decltype(x)>(staged ? static_cast<void*>(other_staged) : at(call.other, row));
      V sum = sum_steps<V>(whole, [&](V run, size_t step) XENT_LAMBDA {
        return run + term(step, read<R>(x + step * W), read<R>(y + step * W));
      });
      return total(whole < steps ? sum + term(whole, tail(x), tail(y)) : sum);
    });
  }

  // Writes `value(step)` for each step in order, and shows `see` all that belongs to the tile.
  template <class Value, class See>
  XENT_INLINE void put(const Array& array, V*, Value value, See see) const {
    with_row(array, nullptr, [&](auto* out) XENT_LAMBDA {
      for (size_t step = 0; step < whole; step++) {
        V v = value(step);
        see(v);
        write(out + step * W, v);
      }
      if (whole == steps) return;
      V v = iota<I>() < IntOf<R>(width % W) ? value(whole) : V{};
      see(v);
      write_first(out + whole * W, v, may_overrun() ? W : width % W);
    });
  }

 private:
  char* at(const Array& array, size_t r) const {
    return static_cast<char*>(array.data) + r * width * size_of(array.type);
  }

  // A whole vector may pass the row's end if another row follows: that one is written later.
  bool may_overrun() const { return row + 1 < call.outer; }
};

}  // namespace
}  // namespace xent
