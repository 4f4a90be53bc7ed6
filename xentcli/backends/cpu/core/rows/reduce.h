// The loops that reduce a tile's values to each row's maximum and sums.
//
// They also run before a tile is emitted, to leave its exponentials in the buffers. `kReduce` is then
// not among the call's phases, and they take each row's largest logit as given.
#pragma once
#include "listed.h"

namespace xent {
namespace {

// One of the two distributions of a Row: where its values lie, where they are staged, and where their
// exponentials are kept.
struct Side {
  Distribution Row::*distribution;
  const Array& array;
  Buffer staged, exps;
};

XENT_INLINE void note_peak(Distribution& d, const Scanned& found) {
  d.peak = d.shift = found.peak, d.top = found.top, d.label_logit = found.label;
}

template <class Layout>
XENT_APART void transform(const Setup& setup, const Layout layout, reals* staged, Distribution& d) {
  if (setup.call.phases & kReduce) {
    d.stored_sum = Layout::total(sum_terms(layout.steps, [&](size_t step) XENT_LAMBDA { return staged[step]; }));
    d.shift = setup.to_logit(d.peak), d.label_logit = setup.to_logit(d.label_logit, d.shift);
  }
  const reals shift = d.shift;
  for (size_t step = 0; step < layout.steps; step++) staged[step] = setup.to_logit(staged[step], shift);
}

// Finds each row's largest value, and stages the stored values if the side has a buffer for them.
template <class Layout>
XENT_APART void scan(const Setup& setup, const Bundle& bundle, const Side& side) {
  const bool reducing = setup.call.phases & kReduce;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    if (reducing) note_peak(row.*side.distribution, layout.scan(side.array, slot(side.staged), setup.padding, row.label));
    else if (side.staged != kNoBuffer) layout.stage(side.array, slot(side.staged), setup.padding);
  });
}

// Scans the classes that a top k leaves out, and saves the values of those that it lists.
template <class Layout>
XENT_APART void scan_unlisted(const Setup& setup, const Bundle& bundle, const Side& side) {
  const RowCall& call = setup.call;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    layout.stage(side.array, slot(side.staged), setup.padding);
    each_listed(layout, slot(side.staged), [&](real& value, size_t entry) {
      static_cast<real*>(call.listed_values.data)[entry] = value;
      value = setup.padding;
    });
    if (call.phases & kReduce) note_peak(row.other, layout.scan_staged(slot(side.staged), row.label));
  });
}

// Ranks are counted on the stored values, because a softcap can make different ones equal.
template <class Layout>
XENT_APART void count_ranks(const Setup& setup, const Bundle& bundle, const Side& model) {
  const RowCall& call = setup.call;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    if (call.phases & kReduce) row.stored_label = row.model.label_logit, row.rank = ints{};
    if (call.phases & kEmit) row.rank += layout.count_before(model.array, slot(model.staged), row.label, row.stored_label);
  });
}

#define COUNT(name) +1
constexpr size_t kClassSums = 0 EACH_CLASS_SUM(COUNT);
#undef COUNT

// Sums the exponentials, and with them the class sums if they are wanted.
template <class Layout, bool WithClassSums>
XENT_APART void exponentiate(const Setup& setup, const Bundle& bundle, const Side& side) {
  constexpr size_t N = 1 + WithClassSums * kClassSums;
  const Decay<real> decay = setup.decay;
  // A scan has fetched a quarter of the next row. The longer loop of a divergence, if one follows, fetches the rest.
  const bool reducing = setup.call.phases & kReduce;
  const size_t quarters = !reducing ? 4 : setup.call.phases & kCompare && setup.k->has & HAS_REFERENCE ? 0 : 3;
  const reals rate = all_reals(setup.k->inverse_temperature);
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    Distribution& d = row.*side.distribution;
    const reals shift = centre(d.shift);
    const auto later = layout.ahead(side.array, reducing, quarters);
    auto sum = [&](reals* exps) XENT_LAMBDA {
      return layout.template sum_others<N>(side.array, slot(side.staged), d.top, later, [&](Sums<N> partial, size_t step, reals logit, auto but_top) XENT_LAMBDA {
        Product<reals> e = decay.factors(logit - shift);
        if (exps) exps[step] = e.value();
        e.b = but_top(e.b);
        partial.at[0] = e.plus(partial.at[0]);
        if constexpr (WithClassSums) {
          const reals gap = finite_gap((shift - logit) * rate);
          size_t i = 1;
#define ADD(name) partial.at[i++] += name##_term(gap, e.value());
          EACH_CLASS_SUM(ADD)
#undef ADD
        }
        return partial;
      });
    };
    // The plain loss gets a loop without the test for `exps`.
    const Sums<N> sums = WithClassSums || side.exps != kNoBuffer ? sum(slot(side.exps)) : sum(nullptr);
    if (!reducing) return;
    d.rest = sums.at[0];
    if constexpr (WithClassSums) memcpy(&row.sums, sums.at + 1, sizeof row.sums);
  });
}

// Sums the targets of dense or smoothed labels. It reads the logits from kLogits, and leaves the targets in kOthers.
template <class Layout>
XENT_APART void stage_targets(const Setup& setup, const Bundle& bundle) {
  const RowCall& call = setup.call;
  const Constants constants = setup.constants, *const k = &constants;
  const bool dense = HAS(DENSE), weighted = call.class_weights.data;
  const ints last = all_ints(call.start + call.width - 1);
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    reals *const z = slot(kLogits), *const targets = slot(kOthers);
    if (dense) layout.stage(call.other, targets, 0);
    const reals shift = centre(row.model.shift);
    const ints label = row.label;
    const auto later = layout.ahead(dense ? call.other : call.logits);
    ints here = layout.first_classes() - Layout::kClassesPerStep;
    const auto sums = sum_steps<4>(layout.steps, [&](Sums<4> partial, size_t step) XENT_LAMBDA {
      later.fetch(step);
      here += Layout::kClassesPerStep;
      const reals y = dense ? targets[step] : here == label ? all_reals(1) : reals{};
      const reals w = weighted ? layout.class_weights(step) : all_reals(1);
      const reals t = targets[step] = here <= last ? soft_target(k, y, w) : reals{};
      return Sums<4>{partial.at[0] + t, partial.at[1] + times(t, half_gap(shift, z[step])), partial.at[2] + magnitude(y),
                     partial.at[3] + w * y};
    });
    if (!(call.phases & kReduce)) return;
    row.targets.mass = Layout::total(sums.at[0]), row.targets.half_gap = Layout::total(sums.at[1]);
    row.targets.label_sum = Layout::total(sums.at[2]), row.targets.label_weight = Layout::total(sums.at[3]);
  });
}

}  // namespace
}  // namespace xent
