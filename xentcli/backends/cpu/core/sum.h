// Long sums that stay accurate.
#pragma once
#include "simd.h"

namespace xent {
namespace {

// A plain running sum drifts past the accuracy bound, so runs of terms are added with compensation.
constexpr size_t kRun = 32;

template <class V>
XENT_INLINE void add_carefully(V& total, V& lost, V term) {
  term += lost;
  V next = total + term;
  lost = is_finite(next) ? term - (next - total) : V{};
  total = next;
}

// `add(run, step)` gives `run` plus that step's term.
template <class V, class Add>
XENT_INLINE V sum_steps(size_t steps, Add add) {
  V total{}, lost{};
  for (size_t step = 0; step < steps;) {
    V run{};
    const size_t end = lesser(steps, step + kRun);
    for (; step < end; step++) run = add(run, step);
    if (steps <= kRun) return run;
    add_carefully(total, lost, run);
  }
  return total;
}

}  // namespace
}  // namespace xent
