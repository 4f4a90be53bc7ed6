// What the passes over a batch share: the call, the staging buffers, and the way from a stored value to a logit.
#pragma once
#include "across.h"
#include "along.h"

namespace xent {
namespace {

// Each holds `capacity` vectors for each member of a batch.
enum Buffer { kLogits, kOthers, kSpare, kOtherExps, kBuffers, kNoBuffer };

struct Passes {
  const RowCall& call;
  reals* const scratch;
  const size_t capacity, batch_size;

  const Constants constants = constants_of(call);
  const Constants* const k = &constants;
  const bool transformed = HAS(FROM_PROBS) || k->softcap;
  // The stored value of a class that has no probability.
  const real padding = HAS(FROM_PROBS) ? 0 : -kInf<real>;
  const Decay<real> decay{call.constants.inverse_temperature};
  const Softcap<real> softcap{call.constants.softcap};

  // What follows the buffers is for select_top.
  void* selection() const { return scratch + kBuffers * batch_size * capacity; }

  // Calls `use(layout, row, slot)` for each member of the batch; `slot(buffer)` is the member's part of that.
  template <class Layout, class Use>
  XENT_INLINE void each(const Batch& batch, Use use) const {
    for (size_t i = 0; i < batch.size; i++) {
      auto slot = [&](Buffer buffer) XENT_LAMBDA {
        return buffer == kNoBuffer ? nullptr : scratch + (buffer * batch_size + i) * capacity;
      };
      use(Layout{call, batch.first + i * Layout::kRows}, batch.rows[i], slot);
    }
  }

  XENT_INLINE reals to_logit(reals stored) const {
    if (HAS(FROM_PROBS)) stored = logarithm(stored);
    return k->softcap ? softcap(stored) : stored;
  }

  // Rounding must not lift a logit above the largest one.
  XENT_INLINE reals to_logit(reals stored, reals shift) const { return lesser(shift, to_logit(stored)); }
};

}  // namespace
}  // namespace xent
