// The statistics of rows whose classes come in tiles: how they are kept, and how tiles merge.
#pragma once
#include "elementary.h"
#include "statistics.h"
#include "sum.h"

namespace xent {
namespace {

// Each vector of rows keeps the fields that its operation uses, then what rounding took from each sum.
template <class R>
class TiledState {
  using V = Reals<R>;
  using I = Ints<R>;
  using Stats = Statistics<R>;
  static constexpr size_t W = kLanes<R>;
  const RowCall& call;
  const size_t vectors = count_vectors(call);
  const Decay<R> decay{1 / call.temperature};

  static size_t count_vectors(const RowCall& call) {
    size_t count = 0;
    Stats any;
    each_field(call, [&](auto&) { count++; }, any);
    each_sum(call, [&](auto&) { count++; }, any);
    return count;
  }

  V* at(size_t row) const { return static_cast<V*>(call.state) + row / W * vectors; }

  // A tile of nothing but -inf has no maximum to add; its rest is 0, or NaN.
  XENT_INLINE void merge(Distribution<R>& into, V& lost, const Distribution<R>& tile, I labelled) const {
    const I rises = tile.peak > into.peak;
    const V lower = rises ? into.shift : tile.shift, lower_rest = rises ? into.rest : tile.rest;
    into.peak = rises ? tile.peak : into.peak;
    into.shift = rises ? tile.shift : into.shift;
    into.top = rises ? tile.top : into.top;
    if (!call.dense) into.label = labelled ? tile.label : into.label;
    const V drop = lower == -kInf<R> ? lower : lower - into.shift;
    V term = (lower_rest + 1) * decay(drop);
    // Scaling the sum at each of many small rises would compound the rounding; adding the change does not.
    const I creeps = rises & (drop > R(-0.25 * call.temperature));
    if (lane_bits(creeps)) term = creeps ? mul_add(lower_rest + 1, decay.minus_one(drop), tile.rest + 1) : term;
    const I restarts = rises & ~creeps;
    into.rest = restarts ? tile.rest : into.rest;
    lost = restarts ? V{} : lost;
    add_carefully(into.rest, lost, term);
  }

  XENT_INLINE void merge(Stats& into, Stats& lost, const Stats& tile, I label) const {
    const I labelled = label >= IntOf<R>(call.start);
    const V old_shift = into.first.shift;
    merge(into.first, lost.first.rest, tile.first, labelled);
    if (call.op == RowOp::compare) merge(into.second, lost.second.rest, tile.second, labelled);
    if (!has_targets(call)) return;
    auto widening = [&](V mass, V shift) { return shift == -kInf<R> ? V{} : mass * (into.first.shift - shift); };
    Targets<R>&t = into.targets, &l = lost.targets;
    const Targets<R>& more = tile.targets;
    add_carefully(t.gap, l.gap, more.gap + widening(t.mass, old_shift) + widening(more.mass, tile.first.shift));
    add_carefully(t.mass, l.mass, more.mass);
    add_carefully(t.label_sum, l.label_sum, more.label_sum);
    add_carefully(t.label_weight, l.label_weight, more.label_weight);
  }

 public:
  explicit TiledState(const RowCall& call) : call(call) {}

  static size_t bytes(const RowCall& call) { return (call.outer * call.inner + W - 1) / W * count_vectors(call) * sizeof(V); }

  // Returns where the losses to rounding start.
  XENT_INLINE const V* restore(size_t row, Stats& stats) const {
    const V* from = at(row);
    each_field(call, [&](auto& field) XENT_LAMBDA { memcpy(&field, from++, sizeof(V)); }, stats);
    return from;
  }

  // Adds a reduced tile, or the KL of an emitted one.
  XENT_INLINE void add(size_t row, const Stats& tile, I label) const {
    Stats stats{}, lost{};
    if (call.steps == kReduce && call.start == 0) {
      each_field(call, [](auto& to, auto& from) XENT_LAMBDA { to = from; }, stats, tile);
    } else {
      const V* from = restore(row, stats);
      each_sum(call, [&](V& sum) XENT_LAMBDA { sum = *from++; }, lost);
      if (call.steps == kReduce) merge(stats, lost, tile, label);
      else add_carefully(stats.kl, lost.kl, tile.kl);
    }
    V* to = at(row);
    auto save = [&](auto& field) XENT_LAMBDA { *to++ = (V)field; };
    each_field(call, save, stats);
    each_sum(call, save, lost);
  }
};

}  // namespace
}  // namespace xent
