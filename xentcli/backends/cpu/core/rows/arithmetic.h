// Brings in the formulas that the devices share, on vectors of this build's arithmetic type, and adds
// long sums that stay accurate.
#pragma once
#include <cmath>

#include "../convert.h"
#include "../elementary.h"
#include "call.h"

namespace xent {
namespace {

using real = XENT_REAL;
using reals = Reals<real>;
using ints = Ints<real>;
using flags = ints;
constexpr size_t W = kLanes<real>;

#define FORMULA XENT_INLINE
FORMULA reals all_reals(real value) { return splat<reals>(value); }
FORMULA ints all_ints(IntOf<real> value) { return splat<ints>(value); }
FORMULA reals exponential(reals x) { return Decay<real>(1)(x); }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "schema_structs.h"
// These must be included in this order.
#include "formulas.h"
#include "divergences.h"
#include "merging.h"
#pragma GCC diagnostic pop

inline Constants constants_of(const RowCall& call) {
#define CONVERT(type, name) type(call.constants.name),
  return {EACH_CONSTANT(CONVERT)};
#undef CONVERT
}

// Rows go through each loop in bundles of about this size, which stay in the first cache. One row's
// loops form a single chain of dependencies; a bundle lets the processor overlap several.
constexpr size_t kBundleBytes = 4096;

// Consecutive rows from number `first`, or consecutive vectors of them.
struct Bundle {
  size_t first, size;
  Row* members;
};

// What `scan` finds in a row's stored values.
struct Scanned {
  reals peak;
  ints top;     // the lowest of ties; -1 if nothing is above -inf
  reals label;  // 0 if the sparse label is in another tile
};

// A plain running sum drifts past the accuracy bound, so it takes only this many terms, and such partial sums are
// added with compensation.
constexpr size_t kPlainTerms = 32;

// N sums that are taken in one loop.
template <size_t N>
struct Sums {
  reals at[N];
};

// `add(partial, step)` gives `partial` plus that step's terms.
template <size_t N, class Add>
XENT_INLINE Sums<N> sum_steps(size_t steps, Add add) {
  Sums<N> total{}, lost{};
  for (size_t step = 0; step < steps;) {
    Sums<N> partial{};
    const size_t end = lesser(steps, step + kPlainTerms);
    for (; step < end; step++) partial = add(partial, step);
    if (steps <= kPlainTerms) return partial;
#pragma GCC unroll 16
    for (size_t i = 0; i < N; i++) add_carefully(&total.at[i], &lost.at[i], partial.at[i]);
  }
  return total;
}

// How many sums a divergence has. One with a chain rule takes only the first.
constexpr size_t kCompared = sizeof(Compared) / sizeof(reals);

template <size_t N>
XENT_INLINE Sums<N> plus(Sums<N> partial, Compared added) {
  size_t i = 0;
#define ADD(name) \
  if (i < N) partial.at[i++] += added.name;
  EACH_COMPARED(ADD)
#undef ADD
  return partial;
}

template <class Term>
XENT_INLINE reals sum_terms(size_t steps, Term term) {
  return sum_steps<1>(steps, [&](Sums<1> partial, size_t step) XENT_LAMBDA { return Sums<1>{partial.at[0] + term(step)}; }).at[0];
}

}  // namespace
}  // namespace xent
