// The statistics of rows whose classes come in tiles: how they are kept, and how tiles merge.
#pragma once
#include "elementary.h"
#include "statistics.h"
#include "sum.h"

namespace xent {
namespace {

template <class R>
class TiledState {
  using V = Reals<R>;
  using I = Ints<R>;
  using Stats = Statistics<R>;
  static constexpr size_t W = kLanes<R>;

  // Beside each sum is what rounding took from it.
  struct Running {
    Distribution<R> all;
    V lost;
  };
  // A vector of rows takes up only as much of this as its operation uses.
  struct Kept {
    Running first;
    union {
      struct {
        Running second;
        V kl, lost;
      } compare;
      struct {
        Targets<R> all, lost;
      } targets;
    };
  };
  static size_t kept_bytes(const RowCall& call) {
    return sizeof(Running) + (call.op == RowOp::compare ? sizeof(Kept::compare)
                              : has_targets(call)       ? sizeof(Kept::targets)
                                                        : 0);
  }

  const RowCall& call;
  const size_t stride = kept_bytes(call);
  const Decay<R> decay{1 / call.temperature};

  XENT_INLINE Kept& at(size_t row) const {
    char* kept = static_cast<char*>(call.state) + row / W * stride;
    for (size_t byte = 0; byte < sizeof(Running); byte += 64) __builtin_prefetch(kept + 8 * stride + byte);
    return *reinterpret_cast<Kept*>(kept);
  }

  // A tile of nothing but -inf has no maximum to add; its rest is 0, or NaN.
  XENT_INLINE void merge(Running& running, const Distribution<R>& tile, I label) const {
    Distribution<R>& all = running.all;
    if (call.start == 0) {
      all = tile, running.lost = V{};
      return;
    }
    const I rises = tile.peak > all.peak;
    const V lower = rises ? all.shift : tile.shift, lower_rest = rises ? all.rest : tile.rest;
    const V shift = rises ? tile.shift : all.shift, drop = lower == -kInf<R> ? lower : lower - shift;
    // Scaling the sum at each of many small rises would compound the rounding; adding the change does not.
    const I creeps = rises & (drop > R(-0.25 * call.temperature)), restarts = rises & ~creeps;
    const V term =
        creeps ? mul_add(lower_rest + 1, decay.minus_one(drop), tile.rest + 1) : (lower_rest + 1) * decay(drop);
    V rest = restarts ? tile.rest : all.rest, lost = restarts ? V{} : running.lost;
    add_carefully(rest, lost, term);
    all.peak = rises ? tile.peak : all.peak, all.top = rises ? tile.top : all.top;
    all.shift = shift, all.rest = rest, running.lost = lost;
    if (!call.dense) all.label = label >= IntOf<R>(call.start) ? tile.label : all.label;
  }

  // This comes before the distributions merge.
  XENT_INLINE void merge_targets(Kept& kept, const Stats& tile) const {
    Targets<R>&all = kept.targets.all, &lost = kept.targets.lost;
    const Targets<R>& more = tile.targets;
    if (call.start == 0) {
      all = more, lost = Targets<R>{};
      return;
    }
    const Distribution<R>& earlier = kept.first.all;
    const V shift = tile.first.peak > earlier.peak ? tile.first.shift : earlier.shift;
    auto widening = [&](V mass, V from) { return from == -kInf<R> ? V{} : mass * (shift - from); };
    add_carefully(all.gap, lost.gap,
                  more.gap + widening(all.mass, earlier.shift) + widening(more.mass, tile.first.shift));
    add_carefully(all.mass, lost.mass, more.mass);
    add_carefully(all.label_sum, lost.label_sum, more.label_sum);
    add_carefully(all.label_weight, lost.label_weight, more.label_weight);
  }

 public:
  explicit TiledState(const RowCall& call) : call(call) {}

  static size_t bytes(const RowCall& call) { return (call.outer * call.inner + W - 1) / W * kept_bytes(call); }

  XENT_APART void restore(Batch<R> batch) const {
    for (size_t i = 0; i < batch.size; i++) {
      const Kept& kept = at(batch.row + i * W);
      Stats& stats = batch.stats[i];
      stats.first = kept.first.all;
      if (call.op == RowOp::compare) stats.second = kept.compare.second.all, stats.kl = kept.compare.kl;
      else if (has_targets(call)) stats.targets = kept.targets.all;
    }
  }

  XENT_APART void add_reduced(Batch<R> batch) const {
    for (size_t i = 0; i < batch.size; i++) {
      Kept& kept = at(batch.row + i * W);
      const Stats& tile = batch.stats[i];
      if (has_targets(call)) merge_targets(kept, tile);
      merge(kept.first, tile.first, batch.inputs[i].label);
      if (call.op != RowOp::compare) continue;
      merge(kept.compare.second, tile.second, batch.inputs[i].label);
      kept.compare.kl = kept.compare.lost = V{};
    }
  }

  void add_divergence(Batch<R> batch) const {
    for (size_t i = 0; i < batch.size; i++) {
      auto& compare = at(batch.row + i * W).compare;
      add_carefully(compare.kl, compare.lost, batch.stats[i].kl);
    }
  }
};

}  // namespace
}  // namespace xent
