// Finishes vectors of rows: their columns, and their part in the band's totals.
#pragma once
#include "setup.h"

namespace xent {
namespace {

// Sums one term over segments of the rows, into the table that backends/segments.py describes.
// A segment is summed in stretches, each as distances from its first value, so that its squares do not cancel.
class SegmentSum {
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
  const size_t segments;
  // The table's lines.
  double *const all_rows, *const all_sums, *const all_squares;
  // The current segment, the row at which its stretch stops, and the totals of its earlier stretches.
  size_t segment = 0, stop = next_stop(0);
  double rows = 0, sum = 0, squares = 0;
  Stretch open;

  size_t next_stop(size_t start) const { return segment < segments ? lesser<size_t>(ends[segment], start + kLongestStretch) : SIZE_MAX; }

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
    if (stop == size_t(ends[segment])) {
      all_rows[segment] = rows, all_sums[segment] = sum, all_squares[segment] = squares;
      rows = sum = squares = 0, segment++;
    }
    stop = next_stop(stop);
  }

 public:
  // The sum over all segments so far.
  double total = 0;

  // `number` is the term's place among those that the job has.
  SegmentSum(const RowCall& call, size_t number)
      : ends(static_cast<const int64_t*>(call.segment_ends.data)),
        segments(call.segments),
        all_rows(static_cast<double*>(call.segment_table.data)),
        all_sums(all_rows + (1 + 2 * number) * segments),
        all_squares(all_sums + segments) {}

  template <class Term>
  XENT_INLINE void add(const Constants* k, const Bundle& bundle, Term term) {
    Stretch stretch = open;
    for (size_t i = 0, first = bundle.first; i < bundle.size; i++, first += W) {
      const reals values = term(k, bundle.members + i);
      flags counts = bundle.members[i].live;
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

// Wraps a formula in a lambda, which the compiler inlines where it might not inline a function pointer.
#define INLINED(formula) [](const Constants* k, const Row* row) XENT_LAMBDA { return formula(k, row); }

class Results {
  const Setup& setup;
  const RowCall& call = setup.call;

#define DECLARE_SUM(name, needs) WideSum<real> name;
#define DECLARE_COUNT(name, needs) ints name{};
  struct {
    EACH_ROW_SUM(DECLARE_SUM) EACH_ROW_COUNT(DECLARE_COUNT)
  } gathered;
#undef DECLARE_SUM
#undef DECLARE_COUNT

  size_t terms_before = 0;
  size_t next_term(int needs) { return (setup.constants.has & needs) == needs ? terms_before++ : 0; }
#define DECLARE_SEGMENT_SUM(name, needs) SegmentSum name##_segments{call, next_term(needs)};
  EACH_SEGMENT_SUM(DECLARE_SEGMENT_SUM)
#undef DECLARE_SEGMENT_SUM
  // If set, `nll_sum` is taken from the segments, which add the same terms. A second loop would slow short rows.
  const bool segments_sum_nll = call.segments && (setup.constants.has & (HAS_LOSS | HAS_DENSE)) == HAS_LOSS;

#define IS_WANTED(name) || call.columns.name.data
  const bool wants_reals = false EACH_REAL_COLUMN(IS_WANTED), wants_ints = false EACH_INT_COLUMN(IS_WANTED);
#undef IS_WANTED

  template <class Formula>
  XENT_APART void put_reals(const Bundle& bundle, const Array& column, Formula formula) const {
    const Constants constants = setup.constants;
    for (size_t i = 0, first = bundle.first; i < bundle.size; i++, first += W) {
      const Row* row = bundle.members + i;
      write_first(static_cast<real*>(column.data) + first, if_live(row, formula(&constants, row)), Across{call, first}.count());
    }
  }

  template <class Formula>
  XENT_APART void put_ints(const Bundle& bundle, const Array& column, Formula formula) const {
    const Constants constants = setup.constants;
    typed_classes(column, [&](auto* data) XENT_LAMBDA {
      for (size_t i = 0, first = bundle.first; i < bundle.size; i++, first += W) {
        const Row* row = bundle.members + i;
        write_first(data + first, formula(&constants, row) | ~row->live, Across{call, first}.count());
      }
    });
  }

  void erase_top_indices(const Bundle& bundle) const {
    for (size_t i = 0; i < bundle.size; i++) {
      const Across layout{call, bundle.first + i * W};
      const flags kept = bundle.members[i].live & is_valid(&bundle.members[i].model);
      for (size_t lane = 0; lane < layout.count(); lane++)
        for (size_t j = 0; !kept[lane] && j < call.top_k; j++)
          static_cast<int32_t*>(call.top_indices.data)[layout.offset(lane, call.top_k) + j * call.inner] = -1;
    }
  }

  // Each step has its own loop, because the processor overlaps the rows of a short loop.
  XENT_APART void gather(const Bundle& bundle) {
    const Constants constants = setup.constants, *const k = &constants;
    Row *const first = bundle.members, *const last = first + bundle.size - 1;
    // A plain softmax has no use for the logarithm, which would be a large part of a short row's cost.
    if (HAS(TARGET) || wants_reals)
      for (Row* row = first; row <= last; row++) take_logs(k, row);
    for (Row* row = first; row <= last; row++) take_value(k, row);

    auto add_sum = [&](WideSum<real>& total, auto term) XENT_LAMBDA {
      WideSum<real> sum = total;
      for (const Row* row = first; row <= last; row++) sum.add(term(k, row));
      total = sum;
    };
    // Lanes past the band's last row are not live, but they are not ignored rows either.
    const flags present = iota<ints>() < IntOf<real>(Across{call, bundle.first + (bundle.size - 1) * W}.count());
    auto add_count = [&](ints& total, auto term) XENT_LAMBDA {
      ints count = total - (term(k, last) & present);
      for (const Row* row = first; row < last; row++) count -= term(k, row);
      total = count;
    };
#define ADD_SUM(name, needs) \
  if (HAS_ALL(needs) && !(segments_sum_nll && &gathered.name == &gathered.nll_sum)) add_sum(gathered.name, INLINED(name##_term));
#define ADD_COUNT(name, needs) \
  if (HAS_ALL(needs)) add_count(gathered.name, INLINED(name##_term));
    EACH_ROW_SUM(ADD_SUM) EACH_ROW_COUNT(ADD_COUNT)
#define ADD_TO_SEGMENTS(name, needs) \
  if (HAS_ALL(needs) && call.segments) name##_segments.add(k, bundle, INLINED(name##_term));
    EACH_SEGMENT_SUM(ADD_TO_SEGMENTS)
#undef ADD_TO_SEGMENTS
#undef ADD_SUM
#undef ADD_COUNT
  }

 public:
  explicit Results(const Setup& setup) : setup(setup) {}

  XENT_INLINE void finish(const Bundle& bundle) {
    gather(bundle);
#define PUT_REALS(name) \
  if (call.columns.name.data) put_reals(bundle, call.columns.name, INLINED(name##_of));
#define PUT_INTS(name) \
  if (call.columns.name.data) put_ints(bundle, call.columns.name, INLINED(name##_of));
    if (wants_reals) { EACH_REAL_COLUMN(PUT_REALS) }
    if (wants_ints) { EACH_INT_COLUMN(PUT_INTS) }
#undef PUT_REALS
#undef PUT_INTS
    if (call.top_k) erase_top_indices(bundle);
  }

  void report(Totals& totals) const {
#define REPORT_SUM(name, needs) totals.name = gathered.name.total();
#define REPORT_COUNT(name, needs) totals.name = lane_sum(gathered.name);
    EACH_ROW_SUM(REPORT_SUM) EACH_ROW_COUNT(REPORT_COUNT)
#undef REPORT_SUM
#undef REPORT_COUNT
    if (segments_sum_nll) totals.nll_sum = unweighted_loss_segments.total;
  }
};

}  // namespace
}  // namespace xent
