// What is known of a row after a reduction, and how tiles of one row merge.
#pragma once
#include <cmath>
#include <cstddef>

#include "calls.h"
#include "simd.h"

namespace xent {
namespace {

// Logits here are after softcap and before temperature.
template <class T, class Index>
struct Distribution {
  T peak;   // the largest value as stored, which softcap cannot tie
  T shift;  // its logit
  T rest;   // the sum of the *other* exponentials, relative to it
  T label;  // the sparse label's logit
  Index top;
};

// Sums over classes of t, t * (shift - logit), y and w * y.
template <class T>
struct Targets {
  T mass, gap, label_sum, label_weight;
};

template <class T, class Index>
struct Statistics {
  Distribution<T, Index> first;
  Targets<T> targets;
  Distribution<T, Index> second;
  T kl;
};
using Saved = Statistics<double, int64_t>;

inline bool has_targets(const RowCall& call) { return call.op == RowOp::loss && (call.dense || call.smoothing); }

// Only the leading fields that the operation uses are saved.
inline size_t state_stride(const RowCall& call) {
  if (call.op == RowOp::compare) return sizeof(Saved);
  return has_targets(call) ? offsetof(Saved, second) : offsetof(Saved, targets);
}

// Calls `use` on each pair of fields that the operation uses.
template <class A, class B, class Use>
XENT_INLINE void each_field(const RowCall& call, A& a, B& b, Use use) {
  auto distribution = [&](auto& x, auto& y) {
    use(x.peak, y.peak), use(x.shift, y.shift), use(x.rest, y.rest), use(x.label, y.label), use(x.top, y.top);
  };
  distribution(a.first, b.first);
  if (call.op == RowOp::compare) {
    distribution(a.second, b.second);
    use(a.kl, b.kl);
  } else if (has_targets(call)) {
    use(a.targets.mass, b.targets.mass), use(a.targets.gap, b.targets.gap);
    use(a.targets.label_sum, b.targets.label_sum), use(a.targets.label_weight, b.targets.label_weight);
  }
}

inline void merge(Distribution<double, int64_t>& into, Distribution<double, int64_t> tile, double temperature) {
  double label = into.label + tile.label;
  if (tile.peak > into.peak) {
    auto earlier = into;
    into = tile, tile = earlier;
  }
  // A tile of nothing but -inf has no maximum to add; its rest is 0, or NaN.
  into.rest += tile.shift == -kInf<double> ? tile.rest : (tile.rest + 1) * exp((tile.shift - into.shift) / temperature);
  into.label = label;
}

inline void merge(Saved& into, const Saved& tile, const RowCall& call) {
  double old_shift = into.first.shift;
  merge(into.first, tile.first, call.temperature);
  if (call.op == RowOp::compare) merge(into.second, tile.second, call.temperature);
  if (!has_targets(call)) return;
  auto recentred = [&](const Targets<double>& t, double shift) {
    return shift == -kInf<double> ? t.gap : t.gap + t.mass * (into.first.shift - shift);
  };
  into.targets.gap = recentred(into.targets, old_shift) + recentred(tile.targets, tile.first.shift);
  into.targets.mass += tile.targets.mass;
  into.targets.label_sum += tile.targets.label_sum;
  into.targets.label_weight += tile.targets.label_weight;
}

}  // namespace
}  // namespace xent
