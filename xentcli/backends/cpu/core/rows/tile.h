// Takes a batch of rows through the passes that its call needs. Start reading the row kernels here.
#pragma once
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

template <class Layout>
XENT_INLINE void run_tile(const Passes& passes, const Batch& batch, Rounding& rounding) {
  const RowCall& call = passes.call;
  const Constants* const k = passes.k;
  const bool reducing = call.steps & kReduce, emitting = call.steps & kEmit && call.output.data;
  const bool summing_kl = reducing && HAS(REFERENCE), logging = emitting && k->log;
  const bool by_heap = reducing && selects_by_heap(call, Layout::kRows == 1);
  const bool staging = Layout::kNeedsStaging || by_heap || passes.transformed || HAS(SOFT) || logging ||
                       (summing_kl && call.logits.type != call.other.type);
  // Exponentials take the place of the logits, unless the KL still needs those.
  const Buffer exps = HAS(REFERENCE) ? kSpare : emitting && !logging ? kLogits : kNoBuffer;
  const Side model{&Row::model, call.logits, staging ? kLogits : kNoBuffer, exps};

  scan<Layout>(passes, batch, model);
  if (reducing && call.top_k)
    passes.each<Layout>(batch, [&](const Layout layout, Row&, auto slot) XENT_LAMBDA {
      if (by_heap) select_by_heap(layout, slot(model.staged), passes.selection());
      else select_top(layout, slot(model.staged), passes.selection());
    });
  if (HAS(RANK)) count_ranks<Layout>(passes, batch, model);
  if (!reducing && !emitting) return;
  transform_side<Layout>(passes, batch, model);
  if (HAS(SOFT)) stage_targets<Layout>(passes, batch);
  if (reducing && HAS(CLASS_SUMS)) exponentiate<Layout, true>(passes, batch, model);
  else if (reducing || !logging) exponentiate<Layout, false>(passes, batch, model);

  if (HAS(KL)) {
    const Side other{&Row::other, HAS(LISTED) ? call.logits : call.other, staging || HAS(LISTED) ? kOthers : kNoBuffer,
                     summing_kl || emitting ? kOtherExps : kNoBuffer};
    if (HAS(LISTED)) scan_unlisted<Layout>(passes, batch, other);
    else scan<Layout>(passes, batch, other);
    transform_side<Layout>(passes, batch, other);
    exponentiate<Layout, false>(passes, batch, other);
    if (summing_kl) sum_kl<Layout>(passes, batch, model, other);
  }

  if (!emitting) return;
  if (HAS(TARGET)) emit_gradient<Layout>(passes, batch, model, rounding);
  else if (logging) emit_log_softmax<Layout>(passes, batch, model, rounding);
  else emit_softmax<Layout>(passes, batch, model);
}

}  // namespace
}  // namespace xent
