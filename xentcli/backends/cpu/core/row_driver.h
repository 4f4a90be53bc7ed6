// Walks a block's rows in batches, and moves their inputs, state and results.
#pragma once
#include "row_kernel.h"
#include "row_results.h"
#include "tiled_state.h"

namespace xent {
namespace {

template <class R>
class RowDriver {
  using V = Reals<R>;
  using I = Ints<R>;
  using Stats = Statistics<R>;
  using Inputs = RowInputs<R>;
  static constexpr size_t W = kLanes<R>;
  // Narrower contiguous rows are faster transposed, one to a lane.
  static constexpr size_t kWideRow = 8 * W;
  static constexpr size_t kLargestBatch = 8;

  static bool runs_along(const RowCall& call) { return !call.strided && call.width >= kWideRow; }
  // Vectors in a staging buffer; a transposition fills a multiple of W / 4.
  static size_t capacity(const RowCall& call) { return runs_along(call) ? call.width / W + 1 : call.width + W / 4 + 1; }
  // In rows when running along them, else in vectors of rows.
  static size_t batch_size(const RowCall& call) {
    return lesser(kLargestBatch, greater<size_t>(1, kBatchBytes / (capacity(call) * sizeof(V))));
  }

  const RowCall& call;
  const size_t rows = call.outer * call.inner, batch = batch_size(call);
  RowKernel<R> kernel;
  RowResults<R> results{call};
  const TiledState<R> state{call};
  // Vectors of rows, and the single rows that are taken from them to run along.
  Inputs inputs[kLargestBatch], row_inputs[kLargestBatch];
  Stats stats[kLargestBatch] = {}, row_stats[kLargestBatch] = {};

  XENT_INLINE void read_inputs(size_t row, Inputs& into) const {
    const size_t count = lesser(W, rows - row);
    const I valid = iota<I>() < IntOf<R>(count);
    Inputs in{splat<I>(-1), valid, valid, splat<V>(1), splat<V>(1)};
    if (call.labels) {
      in.label = read_labels<R>(call.labels + row, count);
      in.live &= in.label >= 0;
    }
    if (call.weights) {
      in.weight = read_first<R>(call.weights + row, count);
      in.live &= in.weight != 0;
    }
    into = in;
    if (call.labels && call.class_weights)
      for (size_t lane = 0; lane < count; lane++)
        if (into.live[lane]) into.class_weight[lane] = static_cast<const R*>(call.class_weights)[into.label[lane]];
  }

  XENT_APART void run_along(size_t row, const Inputs& in, Stats& all) {
    for (size_t first = 0, count = lesser(W, rows - row); first < count; first += batch) {
      const size_t size = lesser(batch, count - first);
      for (size_t i = 0, lane = first; i < size; i++, lane++) {
        auto spread = [&](auto& to, auto& from) XENT_LAMBDA { to = splat<std::decay_t<decltype(to)>>(from[lane]); };
        Inputs& one = row_inputs[i];
        spread(one.label, in.label), spread(one.live, in.live);
        spread(one.weight, in.weight), spread(one.class_weight, in.class_weight);
        if (!(call.steps & kReduce)) each_field(call, row_stats[i], all, spread);
      }
      kernel.template run<Along<R>>({row + first, size, row_inputs, row_stats});
      for (size_t i = 0; i < size; i++)
        each_field(call, all, row_stats[i], [&](auto& to, auto& from) XENT_LAMBDA { to[first + i] = from[0]; });
    }
  }

 public:
  static size_t scratch_bytes(const RowCall& call) {
    size_t selection = runs_along(call) ? (2 * call.top_k + W) * sizeof(Candidate<R>) : 2 * call.top_k * sizeof(V);
    return RowKernel<R>::kBuffers * batch_size(call) * capacity(call) * sizeof(V) + selection;
  }

  RowDriver(const RowCall& call, void* scratch)
      : call(call), kernel(call, static_cast<V*>(scratch), capacity(call), batch) {}

  Totals run() {
    const bool along = runs_along(call);
    const size_t most = along ? 1 : batch;
    for (size_t row = 0; row < rows; row += most * W) {
      const size_t size = lesser(most, (rows - row + W - 1) / W);
      const Batch<R> vectors{row, size, inputs, stats};
      for (size_t i = 0; i < size; i++) read_inputs(row + i * W, inputs[i]);
      if (!(call.steps & kReduce)) state.restore(vectors);
      if (call.steps != kFinish) {
        if (along) run_along(row, inputs[0], stats[0]);
        else kernel.template run<Across<R>>(vectors);
      }
      if (call.steps & kFinish) results.finish(vectors);
      else if (call.steps == kReduce) state.add_reduced(vectors);
      else if (call.op == RowOp::compare) state.add_divergence(vectors);
    }
    Totals totals = results.totals();
    kernel.rounding.report(totals);
    return totals;
  }
};

}  // namespace
}  // namespace xent
