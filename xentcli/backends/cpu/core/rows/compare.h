// The loops of a divergence: its sums over a tile, and its gradient. They run after `exponentiate` on both sides.
#pragma once
#include "reduce.h"

namespace xent {
namespace {

// A loop is compiled for each divergence, so that it has no branch on which one the job has.
template <int Number, bool Pulled>
struct Known {
  static constexpr bool kPulled = Pulled;
  static XENT_INLINE Constants constants(const Setup& setup) {
    Constants constants = setup.constants;
    constants.divergence = Number;
    return constants;
  }
};

template <class Use>
XENT_INLINE void with_divergence(const Constants* k, Use use) {
#define CHAINED(name, weight) \
  if (IS(name)) use(Known<DIVERGENCE_##name, false>{});
#define PULLED(name) \
  if (IS(name)) use(Known<DIVERGENCE_##name, true>{});
  EACH_CHAINED_DIVERGENCE(CHAINED) EACH_PULLED_DIVERGENCE(PULLED)
#undef CHAINED
#undef PULLED
}

// Sums the divergence over the tile's classes. During kReduce it treats the rows as if they had no others.
template <class Layout, class Divergence>
XENT_APART void compare_tile(const Setup& setup, const Bundle& bundle, const Side& model, const Side& reference) {
  constexpr bool kPulled = Divergence::kPulled;
  constexpr size_t N = kPulled ? kCompared : 1;
  const Constants constants = Divergence::constants(setup), *const k = &constants;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    take_logs(k, &row);
    const Normalisers n = normalisers_of(&row);
    const reals *const ps = slot(reference.exps), *const qs = slot(model.exps);
    const ints top = row.model.top - layout.first_classes();
    // Skip the exact difference only without pulls, which must match the gradient's, and with one row in a vector,
    // since a row's bits must not depend on its neighbours.
    const bool close = !kPulled && Layout::kRows == 1 && shifts_are_close(k, n)[0];
    auto add = [&](Sums<N> partial, size_t step, reals z, reals x) XENT_LAMBDA {
      const reals p = ps[step] * n.p_top, q = qs[step] * n.q_top;
      const flags is_top = top == IntOf<real>(step * Layout::kClassesPerStep);
      if constexpr (kPulled) return plus(partial, compared_terms(k, reference_pair(n, x, z, p, q), is_top));
      const Pair unmasked{p, q, close ? roughly_halved(n, x, z) : reference_pair(n, x, z, p, q).halved, n.offset, NEVER, NEVER};
      const Compared added = compared_terms(k, unmasked, is_top);
      // Only a masked class, or a non-finite row, gives NaN here and needs the careful formula.
      if (__builtin_expect(!lane_bits(added.value != added.value), 1)) return plus(partial, added);
      return plus(partial, compared_terms(k, reference_pair(n, x, z, p, q), is_top));
    };
    const Sums<N> sums = layout.template sum_pairs<N, kPulled>(slot(model.staged), slot(reference.staged), add);
    memcpy(&row.compared, &sums, sizeof sums);
  });
}

XENT_APART reals unlisted_gradient(const Constants* k, Row* row) { return take_logs(k, row), take_unlisted_gradient(k, row); }

// Replaces the model's exponentials by the gradient. A gradient that needs the row's sums finds the logits staged.
template <class Layout, class Divergence>
XENT_APART void stage_gradient(const Setup& setup, const Bundle& bundle, const Side& model, const Side& other) {
  const Constants constants = Divergence::constants(setup), *const k = &constants;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    reals *const exps = slot(model.exps), *const others = slot(kOthers);
    const reals *const z = slot(kLogits), *const other_exps = slot(other.exps);
    const reals unlisted = HAS(LISTED) ? unlisted_gradient(setup.k, &row) : reals{};
    Row known = row;
    take_logs(k, &known);
    const Normalisers n = normalisers_of(&known);
    const reals scale = gradient_scale(k, &known);
    ints here = layout.first_classes();
    auto fill = [&](auto value) XENT_LAMBDA {
      for (size_t step = 0, steps = layout.steps; step < steps; step++, here += Layout::kClassesPerStep)
        exps[step] = scale * value(step, exps[step] * n.q_top);
    };
    if (HAS(REFERENCE))
      return fill([&](size_t step, reals q) XENT_LAMBDA {
        const Pair c = reference_pair(n, others[step], z[step], other_exps[step] * n.p_top, q);
        return divergence_gradient(k, &known, c, here == known.model.top);
      });
    const double* listed = static_cast<const double*>(setup.call.listed_probabilities.data);
    for (size_t step = 0; step < layout.steps; step++) others[step] = all_reals(UNLISTED);
    each_listed(layout, others, [&](real& given, size_t entry) { given = listed_form(load<double>(listed + entry)); });
    fill([&](size_t step, reals q) XENT_LAMBDA {
      const flags is_listed = others[step] != UNLISTED;
      const reals in_bucket = other_exps[step] * unlisted;
      if (!lane_bits(is_listed)) return in_bucket;
      Pair c = listed_pair(k, &known, others[step], z[step], reals{});
      c.q = q;
      return is_listed ? divergence_gradient(k, &known, c, here == known.model.top) : in_bucket;
    });
  });
}

}  // namespace
}  // namespace xent
