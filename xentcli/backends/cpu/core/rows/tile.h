// Takes a batch of rows through the passes that its call needs. Start reading the row kernels here.
#pragma once
#include "compare.h"
#include "emit.h"
#include "top_heap.h"

namespace xent {
namespace {

template <class Layout>
XENT_INLINE void transform_side(const Passes& passes, const Batch& batch, const Side& side) {
  if (!passes.transformed) return;
  passes.each<Layout>(batch, [&](const Layout layout, Row& row, auto slot) XENT_LAMBDA {
    transform(passes, layout, slot(side.staged), row.*side.distribution);
  });
}

// With a divergence: the reference or the unlisted classes, the sums, and the gradient if the tile is emitted.
template <class Layout>
XENT_INLINE void run_other_side(const Passes& passes, const Batch& batch, const Side& model, bool comparing, bool emitting) {
  const RowCall& call = passes.call;
  const Constants* const k = passes.k;
  const Side other{&Row::other, HAS(LISTED) ? call.logits : call.other, HAS(LISTED) || model.staged != kNoBuffer ? kOthers : kNoBuffer,
                   comparing || emitting ? kOtherExps : kNoBuffer};
  if (HAS(LISTED)) scan_unlisted<Layout>(passes, batch, other);
  else scan<Layout>(passes, batch, other);
  transform_side<Layout>(passes, batch, other);
  exponentiate<Layout, false>(passes, batch, other);
  if (emitting && call.steps & kReduce && HAS(LISTED) && HAS(SUMMED_GRADIENT))
    passes.each<Layout>(batch, [&](const Layout layout, Row& row, auto) XENT_LAMBDA {
      compare_listed(passes, layout.row, Layout::kRows == 1, row);
    });
  with_divergence(k, [&](auto known) XENT_LAMBDA {
    if (comparing) compare_tile<Layout, decltype(known)>(passes, batch, model, other);
    if (emitting) stage_gradient<Layout, decltype(known)>(passes, batch, model, other);
  });
}

template <class Layout>
XENT_INLINE void run_tile(const Passes& passes, const Batch& batch, Rounding& rounding) {
  const RowCall& call = passes.call;
  const Constants* const k = passes.k;
  const bool reducing = call.steps & kReduce, emitting = call.steps & kEmit && call.output.data;
  const bool comparing = call.steps & kCompare && HAS(REFERENCE), logging = emitting && k->log;
  const bool by_heap = reducing && selects_by_heap(call, Layout::kRows == 1);
  const bool staging = Layout::kNeedsStaging || by_heap || passes.transformed || HAS(SOFT) || logging ||
                       (comparing && (HAS(PULLS) || call.logits.type != call.other.type)) || (emitting && HAS(SUMMED_GRADIENT));
  // Exponentials take the place of the logits, unless a divergence still needs those.
  const Buffer exps = comparing || (emitting && HAS(DIVERGENCE)) ? kSpare : emitting && !logging ? kLogits : kNoBuffer;
  const Side model{&Row::model, call.logits, staging ? kLogits : kNoBuffer, exps};

  scan<Layout>(passes, batch, model);
  if (reducing && call.top_k)
    passes.each<Layout>(batch, [&](const Layout layout, Row&, auto slot) XENT_LAMBDA {
      if (by_heap) select_by_heap(layout, slot(model.staged), passes.selection());
      else select_top(layout, slot(model.staged), passes.selection());
    });
  if (HAS(RANK)) count_ranks<Layout>(passes, batch, model);
  if (!reducing && !comparing && !emitting) return;
  transform_side<Layout>(passes, batch, model);
  if (HAS(SOFT)) stage_targets<Layout>(passes, batch);
  if (reducing && HAS(CLASS_SUMS)) exponentiate<Layout, true>(passes, batch, model);
  else if (reducing || !logging) exponentiate<Layout, false>(passes, batch, model);

  if (HAS(DIVERGENCE)) run_other_side<Layout>(passes, batch, model, comparing, emitting);

  if (!emitting) return;
  if (HAS(TARGET)) emit_gradient<Layout>(passes, batch, model, rounding);
  else if (logging) emit_log_softmax<Layout>(passes, batch, model, rounding);
  else emit_softmax<Layout>(passes, batch, model);
}

}  // namespace
}  // namespace xent
