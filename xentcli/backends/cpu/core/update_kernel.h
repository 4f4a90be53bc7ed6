// assign, add, sub and lerp on any mix of float types, counting what rounding does to the steps.
#pragma once
#include "convert.h"

namespace xent {
namespace {

template <class R>
class Updater {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>, kAheadBytes = 2048, kStaged = kAheadBytes / sizeof(R);
  const UpdateCall& call;
  Totals totals{};

  // `params` is null for assign.
  template <class In, class Out>
  XENT_APART void apply(const In* params, const In* update, Out* output, size_t count) {
    const R scale = call.scale;
    const UpdateOp op = call.op;
    I overflowed{}, nonzero{}, rounded_away{};
    auto one = [&](size_t at, size_t lanes) XENT_LAMBDA {
      const V old = params ? read_first<R>(params + at, lanes) : V{}, given = read_first<R>(update + at, lanes);
      const V step = scale * (op == UpdateOp::lerp ? given - old : given);
      Out rounded[W];
      write(rounded, op == UpdateOp::assign ? step : op == UpdateOp::sub ? old - step : old + step);
      memcpy(static_cast<void*>(output + at), rounded, lanes * sizeof(Out));
      const V result = read<R>(rounded);
      const I moves = step != 0;
      nonzero -= moves;
      rounded_away -= result == old ? moves : I{};
      const I infinite = magnitude(result) == kInf<R>;
      if (__builtin_expect(lane_bits(infinite), 0)) overflowed -= is_finite(old) & is_finite(given) & infinite;
    };
    size_t at = 0;
    for (; at + W <= count; at += W) {
      if (params) __builtin_prefetch(params + at + kAheadBytes / sizeof(In));
      __builtin_prefetch(update + at + kAheadBytes / sizeof(In));
      one(at, W);
    }
    if (at < count) one(at, count - at);
    totals.overflowed += lane_sum(overflowed);
    totals.nonzero += lane_sum(nonzero);
    totals.rounded_away += lane_sum(rounded_away);
  }

  static const R* stage(const Array& array, size_t first, size_t count, R* staged) {
    if (!array.data) return nullptr;
    typed(array, [&](auto* data) {
      for (size_t at = 0; at < count; at += W) {
        __builtin_prefetch(data + first + kStaged + at);
        store(staged + at, read_first<R>(data + first + at, count - at));
      }
    });
    return staged;
  }

 public:
  explicit Updater(const UpdateCall& call) : call(call) {}

  Totals run() {
    const Type type = call.output.type;
    const bool alike = call.update.type == type && (!call.params.data || call.params.type == type);
    typed(call.output, [&](auto* output) {
      using T = std::remove_pointer_t<decltype(output)>;
      if (alike)
        return apply(static_cast<const T*>(call.params.data), static_cast<const T*>(call.update.data), output,
                     call.count);
      // Staging the inputs saves compiling a loop for each of 64 mixes.
      alignas(V) R old[kStaged], given[kStaged];
      for (size_t first = 0; first < call.count; first += kStaged) {
        const size_t count = lesser(kStaged, call.count - first);
        apply(stage(call.params, first, count, old), stage(call.update, first, count, given), output + first, count);
      }
    });
    return totals;
  }
};

}  // namespace
}  // namespace xent
