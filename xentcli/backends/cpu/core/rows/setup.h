// What the loops over a bundle share: the call, the staging buffers, and the way from a stored value to a logit.
#pragma once
#include "across.h"
#include "along.h"

namespace xent {
namespace {

// Each holds `capacity` vectors for each member of a bundle.
enum Buffer { kLogits, kOthers, kSpare, kOtherExps, kBuffers, kNoBuffer };

struct Setup {
  const RowCall& call;
  reals* const scratch;
  const size_t capacity, bundle_size;

  const Constants constants = constants_of(call);
  const Constants* const k = &constants;
  const bool transformed = HAS(FROM_PROBS) || k->softcap;
  // The stored value of a class that has no probability.
  const real padding = HAS(FROM_PROBS) ? 0 : -kInf<real>;
  const Decay<real> decay{call.constants.inverse_temperature};
  const Softcap<real> softcap{call.constants.softcap};

  // The scratch memory after the buffers, for `select_top`.
  void* selection() const { return scratch + kBuffers * bundle_size * capacity; }

  // Calls `use(layout, row, slot)` for each member of the bundle; `slot(buffer)` is the member's part of that.
  template <class Layout, class Use>
  XENT_INLINE void each(const Bundle& bundle, Use use) const {
    for (size_t i = 0; i < bundle.size; i++) {
      auto slot = [&](Buffer buffer) XENT_LAMBDA {
        return buffer == kNoBuffer ? nullptr : scratch + (buffer * bundle_size + i) * capacity;
      };
      use(Layout{call, bundle.first + i * Layout::kRows}, bundle.members[i], slot);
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
