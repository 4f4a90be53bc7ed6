// The row kernels. Start reading here: `Driver` walks a band's rows in bundles, reads their inputs, has
// `run_tile` take them through the loops that the call needs, and then keeps or finishes what is known.
//
// This is compiled for each instruction set and each arithmetic type XENT_REAL, and XENT_ROWS names the result.
#include "compare.h"
#include "emit.h"
#include "inputs.h"
#include "results.h"
#include "state.h"
#include "top_k.h"

namespace xent {
namespace {

template <class Layout>
XENT_INLINE void transform_side(const Setup& setup, const Bundle& bundle, const Side& side) {
  if (!setup.transformed) return;
  setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    transform(setup, layout, slot(side.staged), row.*side.distribution);
  });
}

// Runs a divergence's loops: over the reference or the unlisted classes, then for its sums and its gradient.
template <class Layout>
XENT_INLINE void run_other_side(const Setup& setup, const Bundle& bundle, const Side& model, bool comparing, bool emitting) {
  const RowCall& call = setup.call;
  const Constants* const k = setup.k;
  const Side other{&Row::other, HAS(LISTED) ? call.logits : call.other, HAS(LISTED) || model.staged != kNoBuffer ? kOthers : kNoBuffer,
                   comparing || emitting ? kOtherExps : kNoBuffer};
  if (HAS(LISTED)) scan_unlisted<Layout>(setup, bundle, other);
  else scan<Layout>(setup, bundle, other);
  transform_side<Layout>(setup, bundle, other);
  exponentiate<Layout, false>(setup, bundle, other);
  if (emitting && call.phases & kReduce && HAS(LISTED) && HAS(SUMMED_GRADIENT))
    setup.each<Layout>(bundle, [&](const Layout layout, Row& row, auto) XENT_LAMBDA {
      compare_listed(setup, layout.row, Layout::kRows == 1, row);
    });
  with_divergence(k, [&](auto known) XENT_LAMBDA {
    if (comparing) compare_tile<Layout, decltype(known)>(setup, bundle, model, other);
    if (emitting) stage_gradient<Layout, decltype(known)>(setup, bundle, model, other);
  });
}

template <class Layout>
XENT_INLINE void run_tile(const Setup& setup, const Bundle& bundle, Rounding& rounding) {
  const RowCall& call = setup.call;
  const Constants* const k = setup.k;
  const bool reducing = call.phases & kReduce, emitting = call.phases & kEmit && call.output.data;
  const bool comparing = call.phases & kCompare && HAS(REFERENCE), logging = emitting && k->log;
  const bool by_heap = reducing && selects_by_heap(call, Layout::kRows == 1);
  const bool staging = Layout::kNeedsStaging || by_heap || setup.transformed || HAS(SOFT) || logging ||
                       (comparing && (HAS(PULLS) || call.logits.type != call.other.type)) || (emitting && HAS(SUMMED_GRADIENT));
  // Exponentials take the place of the logits, unless a divergence still needs those.
  const Buffer exps = comparing || (emitting && HAS(DIVERGENCE)) ? kSpare : emitting && !logging ? kLogits : kNoBuffer;
  const Side model{&Row::model, call.logits, staging ? kLogits : kNoBuffer, exps};

  scan<Layout>(setup, bundle, model);
  if (reducing && call.top_k)
    setup.each<Layout>(bundle, [&](const Layout layout, Row&, auto slot) XENT_LAMBDA {
      if (by_heap) select_by_heap(layout, slot(model.staged), setup.selection());
      else select_top(layout, slot(model.staged), setup.selection());
    });
  if (HAS(RANK)) count_ranks<Layout>(setup, bundle, model);
  if (!reducing && !comparing && !emitting) return;
  transform_side<Layout>(setup, bundle, model);
  if (HAS(SOFT)) stage_targets<Layout>(setup, bundle);
  if (reducing && HAS(CLASS_SUMS)) exponentiate<Layout, true>(setup, bundle, model);
  else if (reducing || !logging) exponentiate<Layout, false>(setup, bundle, model);

  if (HAS(DIVERGENCE)) run_other_side<Layout>(setup, bundle, model, comparing, emitting);

  if (!emitting) return;
  if (HAS(TARGET)) emit_gradient<Layout>(setup, bundle, model, rounding);
  else if (logging) emit_log_softmax<Layout>(setup, bundle, model, rounding);
  else emit_softmax<Layout>(setup, bundle, model);
}

class Driver {
  // Narrower contiguous rows are faster transposed, one to a lane.
  static constexpr size_t kWideRow = 8 * W;
  static constexpr size_t kLargestBundle = 8;

  static bool goes_along(const RowCall& call) { return !call.constants.strided && call.width >= kWideRow; }
  // The number of vectors in a staging buffer. A transposition fills a multiple of W / 4.
  static size_t capacity(const RowCall& call) { return goes_along(call) ? call.width / W + 1 : call.width + W / 4 + 1; }
  // This counts rows in the Along layout, and vectors of rows in the Across layout.
  static size_t bundle_size(const RowCall& call) {
    return lesser(kLargestBundle, greater<size_t>(1, kBundleBytes / (capacity(call) * sizeof(reals))));
  }

  const RowCall& call;
  const Setup setup;
  const Constants* const k = setup.k;
  TiledState state{call};
  Results results{setup};
  Rounding rounding{call.output.type, HAS(TARGET)};
  // `vectors` hold a row in each lane. For the Along layout, each row is spread over one of `singles`.
  Row vectors[kLargestBundle], singles[kLargestBundle];

  XENT_APART void run_along(size_t first_row, Row& all) {
    for (size_t first = 0, count = Across{call, first_row}.count(); first < count; first += setup.bundle_size) {
      const size_t size = lesser(setup.bundle_size, count - first);
      for (size_t i = 0; i < size; i++) {
#define SPREAD(field) singles[i].field = splat<decltype(all.field)>(all.field[first + i]);
#define SPREAD_IF(field, needs) \
  if (HAS_ALL(needs)) SPREAD(field)
        SPREAD(label)
        if (call.output.data) { EACH_ROW_INPUT(SPREAD) }
        if (!(call.phases & kReduce)) { EACH_REDUCED(SPREAD_IF) }
#undef SPREAD
#undef SPREAD_IF
      }
      run_tile<Along>(setup, {first_row + first, size, singles}, rounding);
      const Constants constants = setup.constants, *const k = &constants;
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
    return kBuffers * bundle_size(call) * capacity(call) * sizeof(reals) + selection_bytes(call, goes_along(call));
  }

  Driver(const RowCall& call, void* scratch)
      : call(call), setup{call, static_cast<reals*>(scratch), capacity(call), bundle_size(call)} {
    for (size_t i = 0; i < kLargestBundle; i++) vectors[i] = singles[i] = row_without_inputs();
  }

  Totals run() {
    const bool along = goes_along(call);
    const size_t rows = call.outer * call.inner, most = along ? 1 : setup.bundle_size;
    for (size_t first = 0; first < rows; first += most * W) {
      const Bundle bundle{first, lesser(most, (rows - first + W - 1) / W), vectors};
      read_inputs(setup, bundle);
      if (!(call.phases & kReduce)) state.recall(bundle);
      if (call.logits.data) {
        if (along) run_along(first, vectors[0]);
        else run_tile<Across>(setup, bundle, rounding);
      }
      if (call.phases & kCompare && HAS(LISTED))
        for (size_t i = 0; i < bundle.size; i++) compare_listed(setup, first + i * W, false, vectors[i]);
      if (call.phases & kFinish) results.finish(bundle);
      else if (call.phases & kReduce) state.add_tile(bundle);
      else if (call.phases & kCompare || HAS(RANK)) state.add_later_sums(bundle);
    }
    Totals totals{};
    results.report(totals);
    rounding.report(totals);
    return totals;
  }
};

Totals run(const RowCall& call, void* scratch) {
  [[maybe_unused]] FlushSubnormals flush;
  return Driver(call, scratch).run();
}

}  // namespace

extern const RowKernels XENT_ROWS = {W, TiledState::bytes, Driver::scratch_bytes, run};

}  // namespace xent
