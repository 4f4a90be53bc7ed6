// Sums one term over runs of consecutive rows. backends/runs.py describes the table, and states this in NumPy.
#pragma once
#include "arithmetic.h"

namespace xent {
namespace {

// A run is summed in stretches, each as distances from its first value, so that its squares do not cancel.
class RunSum {
  static constexpr size_t kLongestStretch = 4096;

  struct Stretch {
    Reals<double> sum{}, squares{}, wide_origin{};
    ints rows{};
    reals origin{};
    bool has_origin = false;

    XENT_INLINE void add(reals values, flags counts) {
      if (__builtin_expect(!has_origin, 0)) {
        const unsigned lanes = lane_bits(counts);
        if (!lanes) return;
        origin = all_reals(values[__builtin_ctz(lanes)]), wide_origin = widened<real>(origin).low, has_origin = true;
      }
      const WidePair wide = widened<real>(counts ? values : origin);
      const Reals<double> low = wide.low - wide_origin, high = wide.high - wide_origin;
      sum += sizeof(real) == 4 ? low + high : low;
      squares = mul_add(low, low, squares);
      if constexpr (sizeof(real) == 4) squares = mul_add(high, high, squares);
      rows -= counts;
    }
  };

  const int64_t* const ends;
  const size_t runs;
  // The table's lines.
  double *const all_rows, *const all_sums, *const all_squares;
  // The run in hand, the row at which its stretch stops, and what its earlier stretches come to.
  size_t run = 0, stop = next_stop(0);
  double rows = 0, sum = 0, squares = 0;
  Stretch open;

  size_t next_stop(size_t start) const { return run < runs ? lesser<size_t>(ends[run], start + kLongestStretch) : SIZE_MAX; }

  template <class V>
  static XENT_INLINE double across_lanes(V v) {
    return fold(v, [](V a, V b) XENT_LAMBDA { return a + b; })[0];
  }

  XENT_INLINE void close(const Stretch& stretch) {
    if (stretch.has_origin) {
      const double count = across_lanes(stretch.rows);
      const double distance = across_lanes(stretch.sum), own_sum = distance + count * stretch.origin[0];
      squares += greater(0.0, across_lanes(stretch.squares) - distance * distance / count);
      if (rows) {
        const double gap = own_sum / count - sum / rows;
        squares += gap * gap * rows * count / (rows + count);
      }
      rows += count, sum += own_sum, total += own_sum;
    }
    if (stop == size_t(ends[run])) {
      all_rows[run] = rows, all_sums[run] = sum, all_squares[run] = squares;
      rows = sum = squares = 0, run++;
    }
    stop = next_stop(stop);
  }

 public:
  // Over all runs so far.
  double total = 0;

  // `number` is the term's place among those that the job has.
  RunSum(const RowCall& call, size_t number)
      : ends(static_cast<const int64_t*>(call.run_ends.data)),
        runs(call.runs),
        all_rows(static_cast<double*>(call.run_table.data)),
        all_sums(all_rows + (1 + 2 * number) * runs),
        all_squares(all_sums + runs) {}

  template <class Term>
  XENT_INLINE void add(const Constants* k, const Batch& batch, Term term) {
    Stretch stretch = open;
    for (size_t i = 0, first = batch.first; i < batch.size; i++, first += W) {
      const reals values = term(k, batch.rows + i);
      flags counts = batch.rows[i].live;
      while (__builtin_expect(stop <= first + W, 0)) {
        const flags before = iota<ints>() < IntOf<real>(stop - first);
        stretch.add(values, counts & before);
        close(stretch);
        stretch = {}, counts &= ~before;
      }
      stretch.add(values, counts);
    }
    open = stretch;
  }
};

}  // namespace
}  // namespace xent
