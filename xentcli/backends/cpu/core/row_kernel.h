// The passes over a tile's values: reduce them to statistics, and emit softmax, gradient or KL.
#pragma once
#include "across.h"
#include "along.h"
#include "elementary.h"
#include "top_k.h"

namespace xent {
namespace {

// What an output narrower than the arithmetic loses.
template <class R>
class Rounding {
  using V = Reals<R>;
  bool narrows, half_gradient;
  R too_large;
  Ints<R> overflowed{}, nonzero{}, survived{};

 public:
  explicit Rounding(const RowCall& call) {
    const Type type = call.output.type;
    narrows = size_of(type) < sizeof(R);
    half_gradient = type == Type::f16 && call.op == RowOp::loss;
    too_large = type == Type::f16 ? 65520.0 : type == Type::bf16 ? 0x1.ffp127 : 0x1.ffffffp127;
  }

  XENT_INLINE void see(V v) {
    if (!narrows) return;
    const V size = magnitude(v);
    if (__builtin_expect(lane_bits(size >= too_large), 0)) overflowed -= (size < kInf<R> ? size : V{}) >= too_large;
    if (!half_gradient) return;
    nonzero = counted(nonzero, size > 0);
    survived = counted(survived, size > R(0x1p-25));
  }

  void report(Totals& totals) const {
    totals.overflowed = lane_sum(overflowed);
    totals.nonzero = lane_sum(nonzero);
    totals.rounded_away = lane_sum(nonzero - survived);
  }
};

template <class R>
class RowKernel {
  using V = Reals<R>;
  using I = Ints<R>;
  using Dist = Distribution<R>;
  using Stats = Statistics<R>;
  using Inputs = RowInputs<R>;
  using Which = Dist Stats::*;

 public:
  static constexpr size_t kBuffers = 4;
  Rounding<R> rounding;

  // `scratch` holds kBuffers times `batch` times `capacity` vectors, then what select_top needs.
  RowKernel(const RowCall& call, V* scratch, size_t capacity, size_t batch)
      : rounding(call),
        call(call),
        capacity(capacity),
        logits(scratch),
        others(logits + batch * capacity),
        spare(others + batch * capacity),
        other_exps(spare + batch * capacity),
        selection(other_exps + batch * capacity) {}

  template <class Layout>
  XENT_INLINE void run(const Batch<R>& batch) {
    const bool comparing = call.op == RowOp::compare, reducing = call.steps & kReduce;
    const bool emitting = call.steps & kEmit && (call.output.data || comparing);
    const bool mixed = comparing && call.logits.type != call.other.type;
    const bool staging = Layout::kNeedsStaging || transformed || has_targets(call) || (emitting && (mixed || call.log));
    V* const staged = staging ? logits : nullptr;
    scan<Layout>(batch, call.logits, staged, &Stats::first);
    if (has_targets(call)) stage_targets<Layout>(batch);
    // Only log-softmax and the KL need logits once their exponentials are known.
    V* const exps = !emitting || call.log ? nullptr : comparing ? spare : logits;
    if (reducing || exps) exponentiate<Layout>(batch, call.logits, staged, exps, &Stats::first);
    if (comparing) {
      scan<Layout>(batch, call.other, staging ? others : nullptr, &Stats::second);
      exponentiate<Layout>(batch, call.other, staging ? others : nullptr, emitting ? other_exps : nullptr,
                           &Stats::second);
    }
    if (!emitting) return;
    if (comparing) divergence<Layout>(batch, staged);
    else if (call.op == RowOp::loss) gradient<Layout>(batch);
    else softmax<Layout>(batch);
  }

 private:
  const RowCall& call;
  const size_t capacity;
  V *const logits, *const others, *const spare, *const other_exps, *const selection;
  const bool transformed = call.from_probs || call.softcap;
  const R coolness = 1 / call.temperature;
  const R padding = call.from_probs ? 0 : -kInf<R>;
  const Decay<R> decay{1 / call.temperature};
  const Softcap<R> softcap{call.softcap};

  // Calls `use(layout, inputs, stats, slot)`; `slot` finds the member's part of a buffer, which may be null.
  template <class Layout, class Use>
  XENT_INLINE void each(const Batch<R>& batch, Use use) const {
    for (size_t i = 0; i < batch.size; i++) {
      auto slot = [at = i * capacity](V* buffer) { return buffer ? buffer + at : nullptr; };
      use(Layout{call, batch.row + i * Layout::kRows}, batch.inputs[i], batch.stats[i], slot);
    }
  }

  XENT_INLINE V to_logit(V stored) const {
    if (call.from_probs) stored = log_any(stored);
    return call.softcap ? softcap(stored) : stored;
  }

  // Rounding must not lift a logit above the maximum's.
  XENT_APART void transform(size_t steps, V* staged, Dist& d) const {
    if (call.steps & kReduce) d.shift = to_logit(d.peak), d.label = lesser(d.shift, to_logit(d.label));
    const V shift = d.shift;
    for (size_t step = 0; step < steps; step++) staged[step] = lesser(shift, to_logit(staged[step]));
  }

  // Finds the maximum when reducing, and leaves logits in `staged` if that is given.
  template <class Layout>
  XENT_APART void scan(const Batch<R>& batch, const Array& array, V* staged, Which which) const {
    each<Layout>(batch, [&](const Layout layout, const Inputs& in, Stats& stats, auto slot) XENT_LAMBDA {
      Dist& d = stats.*which;
      if (call.steps & kReduce) {
        const Scanned<R> found = layout.scan(array, slot(staged), padding, in.label);
        d.peak = d.shift = found.peak, d.top = found.top, d.label = found.label;
        if (call.top_k) select_top(layout, slot(staged), selection);
      } else if (staged) {
        layout.stage(array, slot(staged), padding);
      }
      if (transformed) transform(layout.steps, slot(staged), d);
    });
  }

  template <class Layout>
  XENT_APART void exponentiate(const Batch<R>& batch, const Array& array, V* staged, V* keep, Which which) const {
    const Decay<R> exp = decay;
    each<Layout>(batch, [&](const Layout layout, const Inputs&, Stats& stats, auto slot) XENT_LAMBDA {
      Dist& d = stats.*which;
      const V shift = d.centre();
      auto term = [&](V logit) XENT_LAMBDA { return exp.factors(logit - shift); };
      const V rest = keep ? layout.sum_others(array, slot(staged), d.top, slot(keep), term)
                          : layout.sum_others(array, slot(staged), d.top, nullptr, term);
      if (call.steps & kReduce) d.rest = rest;
    });
  }

  // Leaves t in `others`.
  template <class Layout>
  XENT_APART void stage_targets(const Batch<R>& batch) const {
    const bool dense = call.dense, weighted = call.class_weights;
    const R kept = 1 - call.smoothing, spread = call.smoothing / call.classes;
    const I last = splat<I>(call.start + call.width - 1);
    each<Layout>(batch, [&](const Layout layout, const Inputs& in, Stats& stats, auto slot) XENT_LAMBDA {
      V *const z = slot(logits), *const targets = slot(others);
      if (dense) layout.stage(call.other, targets, 0);
      const V shift = stats.first.centre();
      const I label = in.label;
      const auto later = layout.ahead(dense ? call.other : call.logits);
      Targets<R> sum{}, lost{};
      I here = layout.first_classes();
      for (size_t step = 0; step < layout.steps;) {
        Targets<R> run{};
        for (size_t end = lesser(layout.steps, step + kRun); step < end; step++, here += Layout::kClassesPerStep) {
          later.fetch(step);
          V y = dense ? targets[step] : here == label ? splat<V>(1) : V{};
          V w = weighted ? layout.class_weights(step) : splat<V>(1);
          V t = targets[step] = here <= last ? w * (kept * y + spread) : V{};
          run.mass += t, run.label_sum += y, run.label_weight += w * y;
          run.gap += t == 0 ? V{} : t * (shift - z[step]);
        }
        add_carefully(sum.mass, lost.mass, run.mass), add_carefully(sum.gap, lost.gap, run.gap);
        add_carefully(sum.label_sum, lost.label_sum, run.label_sum);
        add_carefully(sum.label_weight, lost.label_weight, run.label_weight);
      }
      if (call.steps & kReduce)
        stats.targets = {Layout::total(sum.mass), Layout::total(sum.gap), Layout::total(sum.label_sum),
                         Layout::total(sum.label_weight)};
    });
  }

  template <class Layout>
  XENT_APART void softmax(const Batch<R>& batch) {
    Rounding<R> counts = rounding;
    each<Layout>(batch, [&](const Layout layout, const Inputs&, const Stats& stats, auto slot) XENT_LAMBDA {
      V* const values = slot(logits);
      if (call.log) {
        const V shift = stats.first.shift, log_sum = stats.first.log_total(), rate = splat<V>(coolness);
        auto value = [&](size_t step) XENT_LAMBDA { return (values[step] - shift) * rate - log_sum; };
        layout.put(call.output, values, value, [&](V v) XENT_LAMBDA { counts.see(v); });
      } else {
        const V scale = stats.first.top_probability();
        layout.put(call.output, values, [&](size_t step) XENT_LAMBDA { return values[step] * scale; }, [](V) {});
      }
    });
    rounding = counts;
  }

  // p * (sum(t) + 2 L lse) - t, where at the maximum p - 1 is taken as -rest / (1 + rest).
  template <class Layout>
  XENT_APART void gradient(const Batch<R>& batch) {
    Rounding<R> counts = rounding;
    const bool capped = call.softcap, soft = has_targets(call);
    const R rate = call.gradient_scale / call.temperature;
    each<Layout>(batch, [&](const Layout layout, const Inputs& in, const Stats& stats, auto slot) XENT_LAMBDA {
      const Dist& d = stats.first;
      V *const exps = slot(logits), *const targets = slot(others), *const slopes = slot(spare);
      if (capped) {
        layout.stage(call.logits, slopes, 0);
        for (size_t step = 0; step < layout.steps; step++) slopes[step] = softcap.slope(slopes[step]);
      }
      const V p_top = d.top_probability(), rest = d.rest, factor = in.weight * rate;
      const V z_term = call.z_loss ? R(2 * call.z_loss) * (d.shift * coolness + d.log_total()) : V{};
      const V mass = soft ? stats.targets.mass : in.class_weight, per_exp = (mass + z_term) * p_top;
      const I live = in.live, top = d.top, label = in.label;
      I here = layout.first_classes() - Layout::kClassesPerStep;
      auto put = [&](auto uncapped) XENT_LAMBDA {
        auto value = [&](size_t step) XENT_LAMBDA {
          here += Layout::kClassesPerStep;
          return (V)((I)(capped ? uncapped(step) * slopes[step] : uncapped(step)) & live);
        };
        layout.put(call.output, exps, value, [&](V v) XENT_LAMBDA { counts.see(v); });
      };
      if (soft) {
        put([&](size_t step) XENT_LAMBDA {
          const V t = targets[step];
          return factor * (here == top ? (mass - t + z_term - t * rest) * p_top : exps[step] * per_exp - t);
        });
      } else {
        const V at_label =
            factor * (label == top ? (z_term - mass * rest) * p_top : decay(d.label - d.shift) * per_exp - mass);
        const V scale = per_exp * factor;
        put([&](size_t step) XENT_LAMBDA { return here == label ? at_label : exps[step] * scale; });
      }
    });
    rounding = counts;
  }

  // Sums p * u - p + q with u = log(p / q). No term is negative, and errors in the two normalisers
  // enter only squared.
  template <class Layout>
  XENT_APART void divergence(const Batch<R>& batch, V* staged) const {
    // Below this the direct form cancels, and (exp(-u) - 1 + u) / u^2 is taken from its series.
    constexpr R kSmall = sizeof(R) == 4 ? 0.125 : 0x1p-10;
    const V rate = splat<V>(coolness), never = splat<V>(-kInf<R>);
    each<Layout>(batch, [&](const Layout layout, const Inputs&, Stats& stats, auto slot) XENT_LAMBDA {
      const Dist &a = stats.first, &b = stats.second;
      const V *const ps = slot(spare), *const qs = slot(other_exps);
      const V p_top = a.top_probability(), q_top = b.top_probability(), offset = b.log_total() - a.log_total();
      const V shift_a = a.shift, shift_b = b.shift;
      stats.kl = layout.sum_pairs(slot(staged), slot(others), [&](size_t step, V x, V y) XENT_LAMBDA {
        V p = ps[step] * p_top, q = qs[step] * q_top;
        V u = mul_add((x - shift_a) - (y - shift_b), rate, offset);
        V series = mul_add(mul_add(splat<V>(1.0 / 24), u, splat<V>(-1.0 / 6)), u, splat<V>(0.5));
        V term = magnitude(u) < kSmall ? p * u * u * series : mul_add(p, u, q - p);
        return x == never ? q : y == never ? -never : term;
      });
    });
  }
};

}  // namespace
}  // namespace xent
