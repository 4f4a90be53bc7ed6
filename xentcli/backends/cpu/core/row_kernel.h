// The three steps of every row operation: reduce a tile, emit its values, finish its rows.
#pragma once
#include "elementary.h"
#include "layouts.h"
#include "statistics.h"
#include "top_k.h"

namespace xent {
namespace {

// A plain running sum drifts past the accuracy bound, so runs of terms are added with compensation.
template <class V>
struct Sum {
  static constexpr size_t kRun = 32;
  V total{}, lost{};
  XENT_INLINE void add(V run) {
    V term = run + lost, next = total + term;
    lost = is_finite(next) ? term - (next - total) : V{};
    total = next;
  }
};

template <class V, class Term>
XENT_INLINE V sum_steps(size_t steps, Term term) {
  Sum<V> sum;
  for (size_t step = 0; step < steps;) {
    V run{};
    for (size_t end = lesser(steps, step + Sum<V>::kRun); step < end; step++) run += term(step);
    if (steps <= Sum<V>::kRun) return run;
    sum.add(run);
  }
  return sum.total;
}

template <class R>
class RowKernel {
  using V = Reals<R>;
  using I = Ints<R>;
  using Doubles = Vec<double, kLanes<R>>;
  using Dist = Distribution<V, I>;

 public:
  using Stats = Statistics<V, I>;
  struct Inputs {
    I label, live;
    V weight, class_weight;  // the sparse label's
  };
  static constexpr size_t kBuffers = 4;

  // `scratch` holds kBuffers times `capacity` vectors, then what select_top needs.
  RowKernel(const RowCall& call, V* scratch, size_t capacity)
      : call(call), logits(scratch), others(logits + capacity), spare(others + capacity),
        // Only log-softmax and the KL need logits once their exponentials are known.
        exps(call.op == RowOp::compare ? spare + capacity : logits), selection(scratch + kBuffers * capacity) {}

  template <class Layout>
  XENT_INLINE void run(const Layout& layout, const Inputs& in, Stats& stats) {
    const bool comparing = call.op == RowOp::compare;
    const bool emitting = call.steps & kEmit && (call.output.data || comparing);
    stage_logits(layout, call.logits, logits, in, stats.first);
    if (has_targets(call)) stage_targets(layout, in, stats);
    if (call.steps & kReduce || !call.log)
      exponentiate(layout, call.logits, logits, emitting && !call.log ? exps : nullptr, stats.first);
    if (comparing) {
      stage_logits(layout, call.other, others, in, stats.second);
      exponentiate(layout, call.other, others, emitting ? spare : nullptr, stats.second);
      if (emitting) stats.kl = divergence(layout, stats);
    } else if (emitting) {
      if (call.op == RowOp::loss) gradient(layout, in, stats);
      else softmax(layout.steps, stats.first);
      if (call.op == RowOp::loss || call.log) count_rounding(layout.steps);
      layout.unstage(call.output, logits);
    }
  }

  // Returns the loss or KL of the rows in the lanes of `valid`, and adds them to the totals.
  XENT_INLINE V finish(const Inputs& in, const Stats& stats, I valid) {
    const Dist& first = stats.first;
    I finite = is_whole(first), wanted = in.label;
    V value{};
    if (call.op != RowOp::softmax) {
      V log_sum = log_total(first), nll = log_sum + (first.shift - first.label) * coolness;
      if (call.labels) nll_sum += cast<Doubles>(in.live ? nll : V{});
      if (call.op == RowOp::loss) {
        value = loss(in, stats, log_sum, nll);
      } else {
        const Dist& second = stats.second;
        V other_nll = log_total(second) + (second.shift - second.label) * coolness;
        other_nll_sum += cast<Doubles>(in.live ? other_nll : V{});
        value = stats.kl, wanted = second.top, finite &= is_whole(second);
      }
    }
    value = in.live ? (finite ? value : splat<V>(kNaN<R>)) : V{};
    value_sum += cast<Doubles>(value);
    matches -= in.live & finite & (first.top == wanted);
    ignored -= valid & ~in.live;
    nonfinite -= ~is_finite(value);
    return value;
  }

  static XENT_INLINE I predicted(const Dist& d) { return is_whole(d) ? d.top : splat<I>(-1); }

  Totals totals() const {
    return {lane_sum(value_sum), lane_sum(weight_sum), lane_sum(nll_sum),   lane_sum(other_nll_sum),
            lane_sum(matches),   lane_sum(ignored),    lane_sum(nonfinite), lane_sum(unnormalised),
            lane_sum(overflowed), lane_sum(nonzero),   lane_sum(rounded_away)};
  }

 private:
  const RowCall& call;
  V *logits, *others, *spare, *exps, *selection;
  const R coolness = 1 / call.temperature;
  const R padding = call.from_probs ? 0 : -kInf<R>;
  const Decay<R> decay{1 / call.temperature};
  const Softcap<R> softcap{call.softcap};
  Doubles value_sum{}, weight_sum{}, nll_sum{}, other_nll_sum{};
  I matches{}, ignored{}, nonfinite{}, unnormalised{}, overflowed{}, nonzero{}, rounded_away{};

  // False for a row with NaN, +inf, or nothing but -inf.
  static XENT_INLINE I is_whole(const Dist& d) { return is_finite(d.shift + d.rest); }
  static XENT_INLINE V centre(const Dist& d) { return d.shift == -kInf<R> ? V{} : d.shift; }
  static XENT_INLINE V log_total(const Dist& d) { return is_whole(d) ? log_one_plus(d.rest) : splat<V>(kNaN<R>); }
  static XENT_INLINE V top_probability(const Dist& d) { return is_whole(d) ? 1 / (1 + d.rest) : splat<V>(kNaN<R>); }

  V to_logit(V stored) const {
    if (call.from_probs) stored = log_any(stored);
    return call.softcap ? softcap(stored) : stored;
  }

  template <class Layout>
  XENT_INLINE void stage_logits(const Layout& layout, const Array& array, V* staged, const Inputs& in, Dist& d) {
    const bool transformed = call.from_probs || call.softcap;
    if (call.steps & kReduce) {
      Largest<R> largest = layout.stage_and_scan(array, staged, padding);
      d.peak = largest.value, d.top = largest.index;
      d.shift = transformed ? to_logit(d.peak) : d.peak;
      if (call.top_k) select_top(layout, staged, selection);
    } else {
      layout.stage(array, staged, padding);
    }
    if (transformed) transform(layout.steps, staged, d.shift);
    if (call.steps & kReduce) d.label = call.labels ? layout.pick(staged, in.label) : V{};
  }

  // Rounding must not lift a logit above the maximum's.
  void transform(size_t steps, V* staged, V shift) const {
    for (size_t step = 0; step < steps; step++) staged[step] = lesser(shift, to_logit(staged[step]));
  }

  template <class Layout>
  XENT_INLINE void exponentiate(const Layout& layout, const Array& array, const V* staged, V* keep, Dist& d) const {
    const Decay<R> exp = decay;
    const V shift = centre(d);
    const I top = d.top;
    const auto ahead = layout.ahead(array);
    auto rest = [&](auto keeping) __attribute__((always_inline)) {
      I here = layout.first_classes() - Layout::kClassesPerStep;
      return sum_steps<V>(layout.steps, [&](size_t step) __attribute__((always_inline)) {
        ahead.fetch(step);
        V e = exp(staged[step] - shift);
        if constexpr (keeping) keep[step] = e;
        here += Layout::kClassesPerStep;
        return here == top ? V{} : e;
      });
    };
    V sum = keep ? rest(std::true_type{}) : rest(std::false_type{});
    if (call.steps & kReduce) d.rest = Layout::total(sum);
  }

  // Leaves t in `others`.
  template <class Layout>
  void stage_targets(const Layout& layout, const Inputs& in, Stats& stats) const {
    const bool dense = call.dense;
    if (dense) layout.stage(call.other, others, 0);
    const R kept = 1 - call.smoothing, spread = call.smoothing / call.classes;
    const V shift = centre(stats.first);
    const I last = splat<I>(call.start + call.width - 1), label = in.label;
    const auto ahead = layout.ahead(dense ? call.other : call.logits);
    Sum<V> mass, gap, label_sum, label_weight;
    I here = layout.first_classes();
    for (size_t step = 0; step < layout.steps;) {
      Targets<V> run{};
      for (size_t end = lesser(layout.steps, step + Sum<V>::kRun); step < end; step++) {
        ahead.fetch(step);
        V y = dense ? others[step] : here == label ? splat<V>(1) : V{};
        V w = call.class_weights ? layout.class_weights(step) : splat<V>(1);
        V t = here <= last ? w * (kept * y + spread) : V{};
        others[step] = t;
        run.mass += t, run.label_sum += y, run.label_weight += w * y;
        run.gap += t == 0 ? V{} : t * (shift - logits[step]);
        here += Layout::kClassesPerStep;
      }
      mass.add(run.mass), gap.add(run.gap), label_sum.add(run.label_sum), label_weight.add(run.label_weight);
    }
    if (call.steps & kReduce)
      stats.targets = {Layout::total(mass.total), Layout::total(gap.total), Layout::total(label_sum.total),
                       Layout::total(label_weight.total)};
  }

  XENT_INLINE V loss(const Inputs& in, const Stats& stats, V log_sum, V nll) {
    const Targets<V>& t = stats.targets;
    V value = has_targets(call) ? t.mass * log_sum + t.gap * coolness : in.class_weight == 0 ? V{} : in.class_weight * nll;
    if (call.z_loss) {
      V lse = stats.first.shift * coolness + log_sum;
      value += R(call.z_loss) * lse * lse;
    }
    if (call.dense) {
      weight_sum += cast<Doubles>(in.live ? in.weight * t.label_weight : V{});
      unnormalised -= in.live & (magnitude(t.label_sum - 1) > R(call.label_tolerance));
    }
    return in.weight * value;
  }

  XENT_INLINE void softmax(size_t steps, const Dist& d) const {
    V* values = logits;
    if (call.log) {
      const V shift = d.shift, log_sum = log_total(d), rate = splat<V>(coolness);
      for (size_t step = 0; step < steps; step++) values[step] = (values[step] - shift) * rate - log_sum;
    } else {
      const V scale = top_probability(d);
      for (size_t step = 0; step < steps; step++) values[step] *= scale;
    }
  }

  // p * (sum(t) + 2 L lse) - t, where at the maximum p - 1 is taken as -rest / (1 + rest).
  template <class Layout>
  XENT_INLINE void gradient(const Layout& layout, const Inputs& in, const Stats& stats) const {
    const Dist& d = stats.first;
    const V p_top = top_probability(d), rest = d.rest;
    const V z_term = call.z_loss ? R(2 * call.z_loss) * (d.shift * coolness + log_total(d)) : V{};
    const V factor = in.weight * R(call.gradient_scale / call.temperature);
    const I live = in.live, top = d.top, label = in.label;
    const size_t steps = layout.steps;
    V* values = logits;
    I here = layout.first_classes();
    if (has_targets(call)) {
      const V mass = stats.targets.mass, per_exp = (mass + z_term) * p_top;
      for (size_t step = 0; step < steps; step++, here += Layout::kClassesPerStep) {
        V t = others[step];
        V g = here == top ? (mass - t + z_term - t * rest) * p_top : values[step] * per_exp - t;
        values[step] = (V)((I)(g * factor) & live);
      }
    } else {
      const V t = in.class_weight, per_exp = (t + z_term) * p_top, scale = per_exp * factor;
      const V at_label = factor * (label == top ? (z_term - t * rest) * p_top : decay(d.label - d.shift) * per_exp - t);
      for (size_t step = 0; step < steps; step++, here += Layout::kClassesPerStep)
        values[step] = (V)((I)(here == label ? at_label : values[step] * scale) & live);
    }
    if (call.softcap) {
      layout.stage(call.logits, spare, 0);
      for (size_t step = 0; step < steps; step++) values[step] = live ? values[step] * softcap.slope(spare[step]) : V{};
    }
  }

  // Sums p * u - p + q with u = log(p / q). No term is negative, and errors in the two normalisers
  // enter only squared.
  template <class Layout>
  V divergence(const Layout& layout, const Stats& stats) const {
    const Dist &a = stats.first, &b = stats.second;
    const V p_top = top_probability(a), q_top = top_probability(b), offset = log_total(a) - log_total(b);
    const V shift_a = a.shift, shift_b = b.shift, rate = splat<V>(coolness), never = splat<V>(-kInf<R>);
    // Below this the direct form cancels, and (exp(-u) - 1 + u) / u^2 is taken from its series.
    constexpr R kSmall = sizeof(R) == 4 ? 0.125 : 0x1p-10;
    return Layout::total(sum_steps<V>(layout.steps, [&](size_t step) __attribute__((always_inline)) {
      V x = logits[step], y = others[step], p = exps[step] * p_top, q = spare[step] * q_top;
      V u = mul_add((x - shift_a) - (y - shift_b), rate, -offset);
      V series = mul_add(mul_add(splat<V>(-1.0 / 120), u, splat<V>(1.0 / 24)), u, splat<V>(-1.0 / 6));
      V term = magnitude(u) < kSmall ? p * u * u * mul_add(series, u, splat<V>(0.5)) : mul_add(p, u, q - p);
      return x == never ? q : y == never ? -never : term;
    }));
  }

  XENT_INLINE void count_rounding(size_t steps) {
    const Type type = call.output.type;
    if (size_of(type) >= sizeof(R)) return;
    const R too_large = type == Type::f16 ? 65520.0 : type == Type::bf16 ? 0x1.ffp127 : 0x1.ffffffp127;
    const bool half_gradient = type == Type::f16 && call.op == RowOp::loss;
    I over{}, some{}, gone{};
    for (size_t step = 0; step < steps; step++) {
      V size = magnitude(logits[step]);
      over -= (size < kInf<R> ? size : V{}) >= too_large;
      if (half_gradient) some -= size > 0, gone -= (size > R(0x1p-25) ? V{} : size) > 0;
    }
    overflowed += over, nonzero += some, rounded_away += gone;
  }
};

}  // namespace
}  // namespace xent
