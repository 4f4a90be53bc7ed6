// The classes that a reference's top k lists. They are few, so they are visited one by one.
#pragma once
#include <algorithm>

#include "passes.h"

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

// One entry of each row's list, for the vector of rows from `first`.
template <class T, class Convert>
XENT_INLINE reals list_entries(const RowCall& call, const Array& lists, size_t first, size_t entry, Convert convert) {
  real entries[W] = {};
  for (size_t lane = 0, count = Across{call, first}.count(); lane < count; lane++)
    entries[lane] = convert(load<T>(static_cast<const T*>(lists.data) + (first + lane) * call.listed + entry));
  return load<reals>(entries);
}

// A probability too small for the arithmetic must stay positive: where the model has none, the KL is infinite.
XENT_INLINE real kept_positive(double p) {
  constexpr double least = std::numeric_limits<real>::min();
  return p > 0 && p < least ? least : p;
}

inline void read_tail(const RowCall& call, size_t first, Row& row) {
  row.tail = row.excess = reals{};
  for (size_t lane = 0, count = Across{call, first}.count(); lane < count; lane++) {
    const double* p = static_cast<const double*>(call.listed_probabilities.data) + (first + lane) * call.listed;
    double sum = 0;
    for (size_t entry = 0; entry < call.listed; entry++) sum += load<double>(p + entry);
    row.excess[lane] = greater(sum - 1, 0.0);
    row.tail[lane] = kept_positive(load<double>(static_cast<const double*>(call.tail.data) + first + lane));
  }
}

XENT_APART reals listed_kl(const Passes& passes, size_t first, const Row& row) {
  const RowCall& call = passes.call;
  return sum_terms(call.listed, [&](size_t entry) XENT_LAMBDA {
    const reals p = list_entries<double>(call, call.listed_probabilities, first, entry, kept_positive);
    const reals stored = list_entries<real>(call, call.listed_values, first, entry, [](real value) { return value; });
    return listed_kl_term(passes.k, &row, p, passes.to_logit(stored, row.model.shift), reals{});
  });
}

}  // namespace
}  // namespace xent
