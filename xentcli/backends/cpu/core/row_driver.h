// Walks a block's rows, one vector of them at a time, and moves their inputs, state and results.
#pragma once
#include "row_kernel.h"

namespace xent {
namespace {

// Narrower contiguous rows are faster transposed, one to a lane.
constexpr size_t kWideRow = 64;

inline bool runs_along(const RowCall& call) { return !call.strided && call.width >= kWideRow; }

template <class R>
class RowDriver {
  using V = Reals<R>;
  using I = Ints<R>;
  using Kernel = RowKernel<R>;
  using Stats = typename Kernel::Stats;
  using Inputs = typename Kernel::Inputs;
  static constexpr size_t W = kLanes<R>;

  const RowCall& call;
  Kernel kernel;

  // Vectors in a staging buffer; a transposition fills whole squares.
  static size_t capacity(const RowCall& call) { return (runs_along(call) ? call.width / W : call.width) + W; }

  XENT_INLINE Inputs inputs(size_t row, size_t count, I valid) const {
    Inputs in{splat<I>(-1), valid, splat<V>(1), splat<V>(1)};
    if (call.labels) {
      Vec<int64_t, W> wide{};
      if (count == W) wide = load<Vec<int64_t, W>>(call.labels + row);
      else memcpy(&wide, call.labels + row, count * sizeof(int64_t));
      in.label = cast<I>(wide);
      in.live &= in.label >= 0;
    }
    if (call.weights) {
      in.weight = read_first<R>(call.weights + row, count);
      in.live &= in.weight != 0;
    }
    if (call.labels && call.class_weights)
      for (size_t lane = 0; lane < count; lane++)
        if (in.live[lane]) in.class_weight[lane] = static_cast<const R*>(call.class_weights)[in.label[lane]];
    return in;
  }

  void run_along(size_t row, size_t count, const Inputs& in, Stats& stats) {
    for (size_t lane = 0; lane < count; lane++) {
      Inputs one{splat<I>(in.label[lane]), splat<I>(in.live[lane]), splat<V>(in.weight[lane]), splat<V>(in.class_weight[lane])};
      Stats found;
      found.kl = V{};
      if (!(call.steps & kReduce))
        each_field(call, found, stats, [&](auto& to, auto& from) { to = splat<std::decay_t<decltype(to)>>(from[lane]); });
      kernel.run(Along<R>{call, row + lane}, one, found);
      each_field(call, stats, found, [&](auto& to, auto& from) { to[lane] = from[0]; });
    }
  }

  Saved saved(size_t row) const {
    Saved state;
    memcpy(&state, call.state + row * call.state_stride, call.state_stride);
    return state;
  }

  void restore(size_t row, size_t count, Stats& stats) const {
    for (size_t lane = 0; lane < count; lane++) {
      Saved state = saved(row + lane);
      each_field(call, stats, state, [&](auto& to, auto from) { to[lane] = from; });
    }
  }

  void save(size_t row, size_t count, const Stats& stats) const {
    for (size_t lane = 0; lane < count; lane++) {
      Saved tile{}, state = saved(row + lane);
      each_field(call, tile, stats, [&](auto& to, auto& from) { to = from[lane]; });
      if (call.steps == kEmit) state.kl += tile.kl;
      else if (call.start) merge(state, tile, call);
      else state = tile;
      memcpy(call.state + (row + lane) * call.state_stride, &state, call.state_stride);
    }
  }

  XENT_INLINE void finish(size_t row, size_t count, const Inputs& in, const Stats& stats, I valid) {
    V values = kernel.finish(in, stats, valid);
    if (call.values) write_first(static_cast<R*>(call.values) + row, values, count);
    if (call.predicted) write_first(call.predicted + row, Kernel::predicted(stats.first), count);
    if (call.other_predicted) write_first(call.other_predicted + row, Kernel::predicted(stats.second), count);
    if (call.top_k)
      for (unsigned lanes = lane_bits(valid & (Kernel::predicted(stats.first) < 0)); lanes; lanes &= lanes - 1) {
        size_t at = Across<R>{call, row, count}.offset(__builtin_ctz(lanes), call.top_k);
        for (size_t j = 0; j < call.top_k; j++) call.top_indices[at + j * call.inner] = -1;
      }
  }

 public:
  static size_t scratch_bytes(const RowCall& call) {
    size_t selection = runs_along(call) ? (2 * call.top_k + W) * sizeof(Candidate<R>) : 2 * call.top_k * sizeof(V);
    return Kernel::kBuffers * capacity(call) * sizeof(V) + selection;
  }

  RowDriver(const RowCall& call, void* scratch) : call(call), kernel(call, static_cast<V*>(scratch), capacity(call)) {}

  Totals run() {
    const size_t rows = call.outer * call.inner;
    Stats stats{};
    for (size_t row = 0; row < rows; row += W) {
      const size_t count = lesser(W, rows - row);
      const I valid = iota<I>() < IntOf<R>(count);
      const Inputs in = inputs(row, count, valid);
      if (!(call.steps & kReduce)) restore(row, count, stats);
      if (call.steps != kFinish) {
        if (runs_along(call)) run_along(row, count, in, stats);
        else kernel.run(Across<R>{call, row, count}, in, stats);
      }
      if (call.steps & kFinish) finish(row, count, in, stats, valid);
      else if (call.steps == kReduce || call.op == RowOp::compare) save(row, count, stats);
    }
    return kernel.totals();
  }
};

}  // namespace
}  // namespace xent
