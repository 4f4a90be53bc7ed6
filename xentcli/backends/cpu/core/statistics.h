// What is known of a vector of rows after a reduction.
#pragma once
#include "calls.h"
#include "elementary.h"

namespace xent {
namespace {

// Rows go through each pass in batches of about this size, which stay in the first cache. One row's
// passes form a single chain of dependencies; a batch lets the processor overlap several.
constexpr size_t kBatchBytes = 4096;

// Of the values as stored.
template <class R>
struct Scanned {
  Reals<R> peak;
  Ints<R> top;     // the lowest of ties; -1 if nothing is above -inf
  Reals<R> label;  // 0 if the sparse label is in another tile
};

// Logits here are after softcap and before temperature.
template <class R>
struct Distribution {
  Reals<R> peak;   // the largest value as stored, which softcap cannot tie
  Reals<R> shift;  // its logit
  Reals<R> rest;   // the sum of the *other* exponentials, relative to it
  Reals<R> label;  // the sparse label's logit
  Ints<R> top;

  // False for a row with NaN, +inf, or nothing but -inf.
  XENT_INLINE Ints<R> is_whole() const { return is_finite(shift + rest); }
  XENT_INLINE Reals<R> centre() const { return shift == -kInf<R> ? Reals<R>{} : shift; }
  XENT_INLINE Reals<R> log_total() const { return if_whole(log_one_plus(rest)); }
  XENT_INLINE Reals<R> top_probability() const { return if_whole(1 / (1 + rest)); }
  XENT_INLINE Reals<R> if_whole(Reals<R> v) const { return is_finite(shift + rest) ? v : splat<Reals<R>>(kNaN<R>); }
  XENT_INLINE Ints<R> predicted() const { return is_finite(shift + rest) ? top : splat<Ints<R>>(-1); }
};

// Sums over classes of t, t * (shift - logit), y and w * y.
template <class R>
struct Targets {
  Reals<R> mass, gap, label_sum, label_weight;
};

template <class R>
struct Statistics {
  Distribution<R> first, second;
  Targets<R> targets;
  Reals<R> kl;
};

template <class R>
struct RowInputs {
  Ints<R> label, valid, live;
  Reals<R> weight, class_weight;  // the sparse label's
};

// Consecutive rows, or vectors of rows.
template <class R>
struct Batch {
  size_t row, size;
  const RowInputs<R>* inputs;
  Statistics<R>* stats;
};

inline bool has_targets(const RowCall& call) { return call.op == RowOp::loss && (call.dense || call.smoothing); }

// Calls `use` on each pair of fields that the operation needs.
template <class R, class Use>
XENT_INLINE void each_field(const RowCall& call, Statistics<R>& a, const Statistics<R>& b, Use use) {
  auto distribution = [&](Distribution<R>& x, const Distribution<R>& y) XENT_LAMBDA {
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

}  // namespace
}  // namespace xent
