// Walks a band's rows in batches: read their inputs, run the tile, then keep or finish what is known.
#pragma once
#include "inputs.h"
#include "results.h"
#include "state.h"
#include "tile.h"

namespace xent {
namespace {

class Driver {
  // Narrower contiguous rows are faster transposed, one to a lane.
  static constexpr size_t kWideRow = 8 * W;
  static constexpr size_t kLargestBatch = 8;

  static bool runs_along(const RowCall& call) { return !call.constants.strided && call.width >= kWideRow; }
  // Vectors in a staging buffer; a transposition fills a multiple of W / 4.
  static size_t capacity(const RowCall& call) { return runs_along(call) ? call.width / W + 1 : call.width + W / 4 + 1; }
  // In rows when running along them, else in vectors of rows.
  static size_t batch_size(const RowCall& call) {
    return lesser(kLargestBatch, greater<size_t>(1, kBatchBytes / (capacity(call) * sizeof(reals))));
  }

  const RowCall& call;
  const Passes passes;
  const Constants* const k = passes.k;
  TiledState state{call};
  Results results{passes};
  Rounding rounding{call.output.type, HAS(TARGET)};
  // Vectors of rows, and the single rows that are taken from them to run along.
  Row vectors[kLargestBatch], singles[kLargestBatch];

  XENT_APART void run_along(size_t first_row, Row& all) {
    for (size_t first = 0, count = Across{call, first_row}.count(); first < count; first += passes.batch_size) {
      const size_t size = lesser(passes.batch_size, count - first);
      for (size_t i = 0; i < size; i++) {
#define SPREAD(field) singles[i].field = splat<decltype(all.field)>(all.field[first + i]);
#define SPREAD_IF(field, needs) \
  if (HAS_ALL(needs)) SPREAD(field)
        SPREAD(label)
        if (call.output.data) { EACH_ROW_INPUT(SPREAD) }
        if (!(call.steps & kReduce)) { EACH_REDUCED(SPREAD_IF) }
#undef SPREAD
#undef SPREAD_IF
      }
      run_tile<Along>(passes, {first_row + first, size, singles}, rounding);
      const Constants constants = passes.constants, *const k = &constants;
      for (size_t i = 0; i < size; i++) {
#define COLLECT(field, needs) \
  if (HAS_ALL(needs)) all.field[first + i] = singles[i].field[0];
        EACH_REDUCED(COLLECT)
#undef COLLECT
      }
    }
  }

 public:
  static size_t scratch_bytes(const RowCall& call) {
    return kBuffers * batch_size(call) * capacity(call) * sizeof(reals) + selection_bytes(call, runs_along(call));
  }

  Driver(const RowCall& call, void* scratch)
      : call(call), passes{call, static_cast<reals*>(scratch), capacity(call), batch_size(call)} {
    for (size_t i = 0; i < kLargestBatch; i++) vectors[i] = singles[i] = row_without_inputs();
  }

  Totals run() {
    const bool along = runs_along(call);
    const size_t rows = call.outer * call.inner, most = along ? 1 : passes.batch_size;
    for (size_t first = 0; first < rows; first += most * W) {
      const Batch batch{first, lesser(most, (rows - first + W - 1) / W), vectors};
      read_inputs(passes, batch);
      if (!(call.steps & kReduce)) state.recall(batch);
      if (call.logits.data) {
        if (along) run_along(first, vectors[0]);
        else run_tile<Across>(passes, batch, rounding);
      }
      if (call.steps & kCompare && HAS(LISTED))
        for (size_t i = 0; i < batch.size; i++) compare_listed(passes, first + i * W, false, vectors[i]);
      if (call.steps & kFinish) results.finish(batch);
      else if (call.steps & kReduce) state.add_tile(batch);
      else if (call.steps & kCompare || HAS(RANK)) state.add_later_sums(batch);
    }
    Totals totals{};
    results.report(totals);
    rounding.report(totals);
    return totals;
  }
};

}  // namespace
}  // namespace xent
