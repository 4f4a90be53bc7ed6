// The loops that write a value for each class: the softmax, or the gradient.
#pragma once
#include "reduce.h"

namespace xent {
namespace {

// Counts the values that overflow or round to 0 in an output narrower than the arithmetic.
class Rounding {
  bool narrows, half_gradient;
  real too_large;
  ints overflowed{}, nonzero{}, survived{};

 public:
  Rounding(Type type, bool is_gradient)
      : narrows(size_of(type) < sizeof(real)),
        half_gradient(type == Type::float16 && is_gradient),
        too_large(type == Type::float16 ? 65520.0 : type == Type::bfloat16 ? 0x1.ffp127 : 0x1.ffffffp127) {}

  XENT_INLINE void see(reals v) {
    if (!narrows) return;
    const reals size = magnitude(v);
    if (__builtin_expect(lane_bits(size >= too_large), 0)) overflowed -= (size < kInf<real> ? size : reals{}) >= too_large;
    if (!half_gradient) return;
    nonzero = counted(nonzero, size > 0);
    // Half of float16's least subnormal still rounds to 0.
    survived = counted(survived, size > real(0x1p-25));
  }

  void report(Totals& totals) const {
    totals.overflowed = lane_sum(overflowed);
    totals.nonzero = lane_sum(nonzero);
    totals.rounded_away = lane_sum(nonzero - survived);
  }
};

// Gives exactly 0 in an ignored row, even if the value is NaN.
XENT_INLINE reals only_if(flags live, reals value) { return (reals)((ints)value & live); }

template <class Layout>
XENT_APART void emit_softmax(const Setup& setup, const Bundle& bundle, const Side& model) {
  typed_probabilities(setup.call.output, [&](auto* tile_data) XENT_LAMBDA {
    setup.each<Layout>(bundle, [&](const Layout layout, const Row& row, auto slot) XENT_LAMBDA {
      reals* const exps = slot(model.exps);
      const reals scale = top_probability(&row.model);
      const flags live = row.live;
      layout.put(tile_data, exps, [&](size_t step) XENT_LAMBDA { return only_if(live, exps[step] * scale); }, [](reals) {});
    });
  });
}

template <class Layout>
XENT_APART void emit_log_softmax(const Setup& setup, const Bundle& bundle, const Side& model, Rounding& rounding) {
  const Constants constants = setup.constants, *const k = &constants;
  Rounding counts = rounding;  // a copy can stay in registers
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    take_logs(k, &row);
    reals* const logits = slot(model.staged);
    const Distribution d = row.model;
    const flags live = row.live;
    auto value = [&](size_t step) XENT_LAMBDA { return only_if(live, log_probability(k, &d, logits[step])); };
    typed(setup.call.output, [&](auto* tile_data) XENT_LAMBDA {
      layout.put(tile_data, logits, value, [&](reals v) XENT_LAMBDA { counts.see(v); });
    });
  });
  rounding = counts;
}

// Writes the gradient. For a divergence, `stage_gradient` has already put it in place of the exponentials.
template <class Layout>
XENT_APART void emit_gradient(const Setup& setup, const Bundle& bundle, const Side& model, Rounding& rounding) {
  const RowCall& call = setup.call;
  const Constants constants = setup.constants, *const k = &constants;
  const bool capped = k->softcap;
  Rounding counts = rounding;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    reals *const exps = slot(model.exps), *const targets = slot(kOthers), *const slopes = slot(HAS(DIVERGENCE) ? kOthers : kSpare);
    if (capped) {
      layout.stage(call.logits, slopes, 0);
      for (size_t step = 0; step < layout.steps; step++) slopes[step] = setup.softcap.slope(slopes[step]);
    }
    if (k->z_loss) take_logs(k, &row);
    const Gradient g = gradient_of(k, &row);
    const reals row_scale = gradient_scale(k, &row);
    const ints live = row.live, top = row.model.top;
    ints here = layout.first_classes() - Layout::kClassesPerStep;
    auto put = [&](auto uncapped) XENT_LAMBDA {
      auto value = [&](size_t step) XENT_LAMBDA {
        here += Layout::kClassesPerStep;
        return only_if(live, capped ? uncapped(step) * slopes[step] : uncapped(step));
      };
      typed(call.output, [&](auto* tile_data) XENT_LAMBDA {
        layout.put(tile_data, exps, value, [&](reals v) XENT_LAMBDA { counts.see(v); });
      });
    };
    if (HAS(SOFT)) {
      const Row known = row;
      return put([&](size_t step) XENT_LAMBDA {
        const reals t = targets[step];
        return row_scale * (here == top ? gradient_at_top(&known, g, t) : exps[step] * g.pull - t);
      });
    }
    // With one label, the gradient of every other class is a multiple of its exponential.
    ints label = all_ints(-1);
    reals at_label{}, scale = all_reals(1);
    if (HAS(LOSS)) {
      const reals e = setup.decay(row.model.label_logit - row.model.shift);
      label = row.label, scale = row_scale * g.pull;
      at_label = row_scale * (label == top ? gradient_at_top(&row, g, g.mass) : e * g.pull - g.mass);
    }
    put([&](size_t step) XENT_LAMBDA { return here == label ? at_label : exps[step] * scale; });
  });
  rounding = counts;
}

}  // namespace
}  // namespace xent
