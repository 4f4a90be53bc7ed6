// assign, add, sub and lerp on any mix of float types, counting what rounding does to the steps.
#pragma once
#include "convert.h"

namespace xent {
namespace {

template <class R>
Totals update_floats(const UpdateCall& call) {
  using V = Reals<R>;
  constexpr size_t W = kLanes<R>, kSteps = 2048 / sizeof(V);
  const R scale = call.scale;
  Ints<R> overflowed{}, nonzero{}, rounded_away{};
  V old[kSteps] = {}, given[kSteps], result[kSteps];
  for (size_t first = 0; first < call.count; first += kSteps * W) {
    const size_t count = lesser(kSteps * W, call.count - first), steps = (count + W - 1) / W;
    auto stage = [&](const Array& array, V* staged) {
      typed(array, [&](auto* data) {
        for (size_t i = 0; i < steps; i++) {
          __builtin_prefetch(data + first + (kSteps + i) * W);
          staged[i] = read_first<R>(data + first + i * W, count - i * W);
        }
      });
    };
    if (call.params.data) stage(call.params, old);
    stage(call.update, given);
    auto step_at = [&](size_t i) { return scale * (call.op == UpdateOp::lerp ? given[i] - old[i] : given[i]); };
    typed(call.output, [&](auto* data) {
      for (size_t i = 0; i < steps; i++) {
        V step = step_at(i);
        V exact = call.op == UpdateOp::assign ? step : call.op == UpdateOp::sub ? old[i] - step : old[i] + step;
        write_first(data + first + i * W, exact, count - i * W);
        result[i] = read_first<R>(data + first + i * W, count - i * W);
      }
    });
    for (size_t i = 0; i < steps; i++) {
      auto moves = step_at(i) != 0;
      nonzero -= moves;
      rounded_away -= moves & (result[i] == old[i]);
      overflowed -= is_finite(old[i]) & is_finite(given[i]) & (magnitude(result[i]) == kInf<R>);
    }
  }
  Totals totals{};
  totals.overflowed = lane_sum(overflowed), totals.nonzero = lane_sum(nonzero), totals.rounded_away = lane_sum(rounded_away);
  return totals;
}

}  // namespace
}  // namespace xent
