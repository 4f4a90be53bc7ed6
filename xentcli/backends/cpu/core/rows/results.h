// Finishes vectors of rows: their columns, and their part in the band's totals.
#pragma once
#include "passes.h"
#include "runs.h"

namespace xent {
namespace {

// A formula as an argument that the compiler can see through.
#define INLINED(formula) [](const Constants* k, const Row* row) XENT_LAMBDA { return formula(k, row); }

class Results {
  const Passes& passes;
  const RowCall& call = passes.call;

#define DECLARE_SUM(name, needs) WideSum<real> name;
#define DECLARE_COUNT(name, needs) ints name{};
  struct {
    EACH_ROW_SUM(DECLARE_SUM) EACH_ROW_COUNT(DECLARE_COUNT)
  } gathered;
#undef DECLARE_SUM
#undef DECLARE_COUNT

  size_t terms_before = 0;
  size_t next_term(int needs) { return (passes.constants.has & needs) == needs ? terms_before++ : 0; }
#define DECLARE_RUN_SUM(name, needs) RunSum name##_runs{call, next_term(needs)};
  EACH_RUN_SUM(DECLARE_RUN_SUM)
#undef DECLARE_RUN_SUM
  // Then the runs add up the same terms as `nll_sum`, and short rows would feel a second loop over them.
  const bool runs_sum_nll = call.runs && (passes.constants.has & (HAS_LOSS | HAS_DENSE)) == HAS_LOSS;

#define IS_WANTED(name) || call.columns.name.data
  const bool wants_reals = false EACH_REAL_COLUMN(IS_WANTED), wants_ints = false EACH_INT_COLUMN(IS_WANTED);
#undef IS_WANTED

  template <class Formula>
  XENT_APART void put_reals(const Batch& batch, const Array& column, Formula formula) const {
    const Constants constants = passes.constants;
    for (size_t i = 0, first = batch.first; i < batch.size; i++, first += W) {
      const Row* row = batch.rows + i;
      write_first(static_cast<real*>(column.data) + first, if_live(row, formula(&constants, row)), Across{call, first}.count());
    }
  }

  template <class Formula>
  XENT_APART void put_ints(const Batch& batch, const Array& column, Formula formula) const {
    const Constants constants = passes.constants;
    typed_classes(column, [&](auto* data) XENT_LAMBDA {
      for (size_t i = 0, first = batch.first; i < batch.size; i++, first += W) {
        const Row* row = batch.rows + i;
        write_first(data + first, formula(&constants, row) | ~row->live, Across{call, first}.count());
      }
    });
  }

  void erase_top_indices(const Batch& batch) const {
    for (size_t i = 0; i < batch.size; i++) {
      const Across rows{call, batch.first + i * W};
      const flags kept = batch.rows[i].live & is_valid(&batch.rows[i].model);
      for (size_t lane = 0; lane < rows.count(); lane++)
        for (size_t j = 0; !kept[lane] && j < call.top_k; j++)
          static_cast<int32_t*>(call.top_indices.data)[rows.offset(lane, call.top_k) + j * call.inner] = -1;
    }
  }

  // A loop for each step, not one for all: the processor overlaps the rows of a short loop.
  XENT_APART void gather(const Batch& batch) {
    const Constants constants = passes.constants, *const k = &constants;
    Row *const rows = batch.rows, *const last = rows + batch.size - 1;
    // A plain softmax has no use for the logarithm, which would be a large part of a short row's cost.
    if (HAS(TARGET) || wants_reals)
      for (Row* row = rows; row <= last; row++) take_logs(k, row);
    for (Row* row = rows; row <= last; row++) take_value(k, row);

    auto add_sum = [&](WideSum<real>& total, auto term) XENT_LAMBDA {
      WideSum<real> sum = total;
      for (const Row* row = rows; row <= last; row++) sum.add(term(k, row));
      total = sum;
    };
    // Lanes past the band's last row are not live, but they are not ignored rows either.
    const flags present = iota<ints>() < IntOf<real>(Across{call, batch.first + (batch.size - 1) * W}.count());
    auto add_count = [&](ints& total, auto term) XENT_LAMBDA {
      ints count = total - (term(k, last) & present);
      for (const Row* row = rows; row < last; row++) count -= term(k, row);
      total = count;
    };
#define ADD_SUM(name, needs) \
  if (HAS_ALL(needs) && !(runs_sum_nll && &gathered.name == &gathered.nll_sum)) add_sum(gathered.name, INLINED(name##_term));
#define ADD_COUNT(name, needs) \
  if (HAS_ALL(needs)) add_count(gathered.name, INLINED(name##_term));
    EACH_ROW_SUM(ADD_SUM) EACH_ROW_COUNT(ADD_COUNT)
#define ADD_TO_RUNS(name, needs) \
  if (HAS_ALL(needs) && call.runs) name##_runs.add(k, batch, INLINED(name##_term));
    EACH_RUN_SUM(ADD_TO_RUNS)
#undef ADD_TO_RUNS
#undef ADD_SUM
#undef ADD_COUNT
  }

 public:
  explicit Results(const Passes& passes) : passes(passes) {}

  XENT_INLINE void finish(const Batch& batch) {
    gather(batch);
#define PUT_REALS(name) \
  if (call.columns.name.data) put_reals(batch, call.columns.name, INLINED(name##_of));
#define PUT_INTS(name) \
  if (call.columns.name.data) put_ints(batch, call.columns.name, INLINED(name##_of));
    if (wants_reals) { EACH_REAL_COLUMN(PUT_REALS) }
    if (wants_ints) { EACH_INT_COLUMN(PUT_INTS) }
#undef PUT_REALS
#undef PUT_INTS
    if (call.top_k) erase_top_indices(batch);
  }

  void report(Totals& totals) const {
#define REPORT_SUM(name, needs) totals.name = gathered.name.total();
#define REPORT_COUNT(name, needs) totals.name = lane_sum(gathered.name);
    EACH_ROW_SUM(REPORT_SUM) EACH_ROW_COUNT(REPORT_COUNT)
#undef REPORT_SUM
#undef REPORT_COUNT
    if (runs_sum_nll) totals.nll_sum = unweighted_loss_runs.total;
  }
};

}  // namespace
}  // namespace xent
