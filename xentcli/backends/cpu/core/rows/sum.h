// Long sums that stay accurate.
#pragma once
#include "arithmetic.h"

namespace xent {
namespace {

// A plain running sum drifts past the accuracy bound, so runs of this many terms are added with compensation.
constexpr size_t kRun = 32;

// N sums that are taken in one loop.
template <size_t N>
struct Sums {
  reals at[N];
};

// `add(run, step)` gives `run` plus that step's terms.
template <size_t N, class Add>
XENT_INLINE Sums<N> sum_steps(size_t steps, Add add) {
  Sums<N> total{}, lost{};
  for (size_t step = 0; step < steps;) {
    Sums<N> run{};
    const size_t end = lesser(steps, step + kRun);
    for (; step < end; step++) run = add(run, step);
    if (steps <= kRun) return run;
#pragma GCC unroll 16
    for (size_t i = 0; i < N; i++) add_carefully(&total.at[i], &lost.at[i], run.at[i]);
  }
  return total;
}

// A divergence's sums, of which one with a chain rule takes only the first.
constexpr size_t kCompared = sizeof(Compared) / sizeof(reals);

template <size_t N>
XENT_INLINE Sums<N> plus(Sums<N> run, Compared parts) {
  size_t i = 0;
#define ADD(name) \
  if (i < N) run.at[i++] += parts.name;
  EACH_COMPARED(ADD)
#undef ADD
  return run;
}

template <class Term>
XENT_INLINE reals sum_terms(size_t steps, Term term) {
  return sum_steps<1>(steps, [&](Sums<1> run, size_t step) XENT_LAMBDA { return Sums<1>{run.at[0] + term(step)}; }).at[0];
}

}  // namespace
}  // namespace xent
