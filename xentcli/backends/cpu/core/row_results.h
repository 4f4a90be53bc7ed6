// Finishes rows: their loss or KL, their predicted class, and the block's totals.
#pragma once
#include "across.h"
#include "statistics.h"

namespace xent {
namespace {

template <class R>
class RowResults {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  const RowCall& call;
  const R coolness = 1 / call.temperature;
  WideSum<R> value_sum, weight_sum, nll_sum, other_nll_sum;
  I matches{}, ignored{}, nonfinite{}, unnormalised{};

  XENT_INLINE V loss(const RowInputs<R>& in, const Statistics<R>& stats, V log_sum, V nll) {
    const Targets<R>& t = stats.targets;
    V value = has_targets(call)      ? t.mass * log_sum + t.gap * coolness
              : in.class_weight == 0 ? V{}
                                     : in.class_weight * nll;
    if (call.z_loss) {
      V lse = stats.first.shift * coolness + log_sum;
      value += R(call.z_loss) * lse * lse;
    }
    if (call.dense) {
      weight_sum.add(in.live ? in.weight * t.label_weight : V{});
      unnormalised -= in.live & (magnitude(t.label_sum - 1) > R(call.label_tolerance));
    }
    return in.weight * value;
  }

  XENT_INLINE V score(const RowInputs<R>& in, const Statistics<R>& stats) {
    const Distribution<R>&first = stats.first, &second = stats.second;
    I finite = first.is_whole(), wanted = in.label;
    V value{};
    if (call.op != RowOp::softmax) {
      V log_sum = first.log_total(), nll = log_sum + (first.shift - first.label) * coolness;
      if (!call.dense) nll_sum.add(in.live ? nll : V{});
      if (call.op == RowOp::loss) {
        value = loss(in, stats, log_sum, nll);
      } else {
        if (!call.dense)
          other_nll_sum.add(in.live ? second.log_total() + (second.shift - second.label) * coolness : V{});
        value = stats.kl, wanted = second.top, finite &= second.is_whole();
      }
    }
    value = in.live ? (finite ? value : splat<V>(kNaN<R>)) : V{};
    if (call.op != RowOp::softmax) {
      value_sum.add(value);
      matches -= in.live & finite & (first.top == wanted);
    }
    ignored -= in.valid & ~in.live;
    nonfinite -= ~is_finite(value);
    return value;
  }

  void erase_top_indices(Across<R> rows, unsigned lanes) const {
    for (; lanes; lanes &= lanes - 1) {
      const size_t at = rows.offset(__builtin_ctz(lanes), call.top_k);
      for (size_t j = 0; j < call.top_k; j++) call.top_indices[at + j * call.inner] = -1;
    }
  }

 public:
  explicit RowResults(const RowCall& call) : call(call) {}

  XENT_APART void finish(Batch<R> batch) {
    for (size_t i = 0; i < batch.size; i++) {
      const Statistics<R>& stats = batch.stats[i];
      const Across<R> rows{call, batch.row + i * W};
      const size_t row = rows.row, count = rows.count();
      const V values = score(batch.inputs[i], stats);
      if (call.values) write_first(static_cast<R*>(call.values) + row, values, count);
      if (call.predicted) write_first(call.predicted + row, stats.first.predicted(), count);
      if (call.other_predicted) write_first(call.other_predicted + row, stats.second.predicted(), count);
      if (call.top_k) erase_top_indices(rows, lane_bits(batch.inputs[i].valid & ~stats.first.is_whole()));
    }
  }

  Totals totals() const {
    return {value_sum.total(), weight_sum.total(),  nll_sum.total(),        other_nll_sum.total(), lane_sum(matches),
            lane_sum(ignored), lane_sum(nonfinite), lane_sum(unnormalised), 0, 0, 0};
  }
};

}  // namespace
}  // namespace xent
