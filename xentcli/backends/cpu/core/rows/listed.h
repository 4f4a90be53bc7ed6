// The classes that a reference's top k lists. They are few, so they are visited one by one.
#pragma once
#include <algorithm>

#include "setup.h"

namespace xent {
namespace {

// Calls `use(value, entry)` for each listed class in the tile, with its place in `staged` and in the lists.
template <class Layout, class Use>
XENT_INLINE void each_listed(const Layout& layout, reals* staged, Use use) {
  const RowCall& call = layout.call;
  const int32_t* const lists = static_cast<const int32_t*>(call.listed_classes.data);
  for (size_t lane = 0; lane < layout.count(); lane++) {
    const int32_t *list = lists + (layout.row + lane) * call.listed, *end = list + call.listed;
    const int32_t* at = std::partition_point(list, end, [&](int32_t listed) { return listed < int64_t(call.start); });
    for (; at < end && *at - call.start < call.width; at++) use(Layout::staged_at(staged, lane, *at - call.start), at - lists);
  }
}

// A listed probability too small for the arithmetic becomes its logarithm, as divergences.h expects.
XENT_INLINE real listed_form(double p) { return p > 0 && p < std::numeric_limits<real>::min() ? std::log(p) : p; }

inline void read_tail(const RowCall& call, size_t first, Row& row) {
  row.tail = row.excess = reals{};
  for (size_t lane = 0, count = Across{call, first}.count(); lane < count; lane++) {
    const double* p = static_cast<const double*>(call.listed_probabilities.data) + (first + lane) * call.listed;
    double sum = 0;
    for (size_t entry = 0; entry < call.listed; entry++) sum += load<double>(p + entry);
    row.excess[lane] = greater(sum - 1, 0.0);
    row.tail[lane] = listed_form(load<double>(static_cast<const double*>(call.tail.data) + first + lane));
  }
}

// Sums the divergence over the listed classes and the bucket. The lanes hold the rows from `first` on, or with
// `is_one_row` all hold that row.
XENT_APART void compare_listed(const Setup& setup, size_t first, bool is_one_row, Row& row) {
  const RowCall& call = setup.call;
  const Constants constants = setup.constants, *const k = &constants;
  const size_t lanes = is_one_row ? 1 : Across{call, first}.count();
  take_logs(k, &row);
  const auto sums = sum_steps<kCompared>(call.listed, [&](Sums<kCompared> partial, size_t entry) XENT_LAMBDA {
    auto entries = [&](auto* lists, auto convert) XENT_LAMBDA {
      using Vector = Vec<decltype(convert(*lists)), W>;
      LaneOf<Vector> some[W] = {};
      for (size_t lane = 0; lane < lanes; lane++)
        some[lane] = convert(load<std::decay_t<decltype(*lists)>>(lists + (first + lane) * call.listed + entry));
      return is_one_row ? splat<Vector>(some[0]) : load<Vector>(some);
    };
    const reals given = entries(static_cast<const double*>(call.listed_probabilities.data), [](double p) { return listed_form(p); });
    const reals stored = entries(static_cast<const real*>(call.listed_values.data), [](real value) { return value; });
    flags is_top{};
    if (HAS(PULLS))
      is_top = row.model.top == entries(static_cast<const int32_t*>(call.listed_classes.data), [](IntOf<real> c) { return c; });
    const Pair c = listed_pair(k, &row, given, setup.to_logit(stored, row.model.shift), reals{});
    return plus(partial, compared_terms(k, c, is_top));
  });
  memcpy(&row.compared, &sums, sizeof sums);
  add_bucket(k, &row);
}

}  // namespace
}  // namespace xent
