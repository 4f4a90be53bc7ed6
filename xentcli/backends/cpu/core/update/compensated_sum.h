// Sums of weighted terms that carry their rounding errors. numpy/update.py states the same steps.
#pragma once
#include "strips.h"

namespace xent {
namespace {

class CompensatedSum {
  using V = Reals<double>;
  using I = Ints<double>;
  static constexpr size_t W = kLanes<double>, kLength = kStrip<double>;
  // backends/terms.py explains these.
  static constexpr double kTiny = 0x1p-400, kMagnified = 0x1p600, kShrunk = 0x1p-128;
  static constexpr int64_t kLeadingMask = -(int64_t{1} << 27);

  const UpdateCall& call;
  UpdateCounts counts{};
  alignas(V) double bases[kLength], totals[kLength], errors[kLength], scales[kLength];

  // Returns the rounded sum, and puts its exact rounding error in `lost`.
  static XENT_INLINE V two_sum(V a, V b, V& lost) {
    const V sum = a + b, share = sum - a;
    lost = (a - (sum - share)) + (b - share);
    return sum;
  }

  void start(size_t count) {
    for (size_t at = 0; at < count; at += W) {
      const V base = load<V>(bases + at), scale = magnitude(base) < kTiny ? splat<V>(kMagnified) : splat<V>(kShrunk);
      store(totals + at, base * scale), store(errors + at, V{}), store(scales + at, scale);
    }
  }

  XENT_APART void add(const Term& term, size_t first, size_t count) {
    const double weight = term.weight, rest_of_weight = term.rest_of_weight;
    const bool relative = call.relative;
    each_vector<double>(term.value, first, count, [&](size_t at, V value) XENT_LAMBDA {
      const V base = load<V>(bases + at), old_scale = load<V>(scales + at);
      const V change = (old_scale == kShrunk) | (magnitude(value) < kTiny) ? splat<V>(1) : splat<V>(kShrunk / kMagnified);
      const V scale = old_scale * change;
      V lost{};
      const V factor = relative ? two_sum(value * scale, -base * scale, lost) : value * scale;
      const V leading = (V)((I)factor & kLeadingMask);
      const I adds_nothing = relative ? (I)value == (I)base : I{};
      const V exact = adds_nothing ? -V{} : weight * leading;
      const V rest = adds_nothing ? V{} : weight * ((factor - leading) + lost) + rest_of_weight * factor;
      store(totals + at, two_sum(load<V>(totals + at) * change, exact, lost));
      store(errors + at, load<V>(errors + at) * change + (lost + rest));
      store(scales + at, scale);
    });
  }

  template <class Out>
  void finish(Out* output, size_t count) {
    I overflowed{}, nans{};
    for (size_t at = 0; at < count; at += W) {
      const V total = load<V>(totals + at), error = load<V>(errors + at);
      Out rounded[W];
      write(rounded, (is_finite(total) & (error != 0) ? total + error : total) / load<V>(scales + at));
      memcpy(static_cast<void*>(output + at), rounded, lesser(W, count - at) * sizeof(Out));
      const V stored = read<double>(rounded);
      const I inside = iota<I>() < int64_t(count - at);
      overflowed -= inside & is_finite(total) & (magnitude(stored) == kInf<double>);
      nans -= inside & (stored != stored);
    }
    counts.overflowed += lane_sum(overflowed);
    counts.nans += lane_sum(nans);
  }

 public:
  explicit CompensatedSum(const UpdateCall& call) : call(call) {}

  UpdateCounts run() {
    double* const sums[] = {totals, errors, scales};
    for (size_t first = 0; first < call.count; first += kLength) {
      const size_t count = lesser(kLength, call.count - first);
      read_strip(call.base, first, count, bases);
      if (!call.earlier.data) start(count);
      else for (size_t row = 0; row < 3; row++) read_strip(call.earlier, row * call.count + first, count, sums[row]);
      for (size_t i = 0; i < call.term_count; i++) add(call.terms[i], first, count);
      if (call.last) typed(call.output, [&](auto* output) { finish(output + first, count); });
      else for (size_t row = 0; row < 3; row++)
        memcpy(static_cast<double*>(call.output.data) + row * call.count + first, sums[row], count * sizeof(double));
    }
    return counts;
  }
};

}  // namespace
}  // namespace xent
