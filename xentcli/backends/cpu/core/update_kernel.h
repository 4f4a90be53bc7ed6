// Sums of weighted terms in any mix of float types. numpy/update.py states the same steps.
#pragma once
#include "convert.h"
#include "update_call.h"

namespace xent {
namespace {

constexpr size_t kPrefetchBytes = 2048;

// Values are summed a strip at a time: the sums stay in the first cache while each term is added in a
// loop of its own type, so no loop is compiled for a mix of types.
template <class R>
constexpr size_t kStrip = 2048 / sizeof(R);

// Calls `use(at, vector)` along `count` values from `first`. Lanes past the end read as 0.
template <class R, class Use>
XENT_INLINE void each_vector(const Array& array, size_t first, size_t count, Use use) {
  typed(array, [&](auto* data) XENT_LAMBDA {
    data += first;
    size_t at = 0;
    for (; at + kLanes<R> <= count; at += kLanes<R>) {
      __builtin_prefetch(data + at + kPrefetchBytes / sizeof *data);
      use(at, read<R>(data + at));
    }
    if (at < count) use(at, read_first<R>(data + at, count - at));
  });
}

// An absent array reads as -0.0, which changes nothing that it is added to, not even a zero's sign.
template <class R>
XENT_APART void read_strip(const Array& array, size_t first, size_t count, R* strip) {
  if (array.data) return each_vector<R>(array, first, count, [&](size_t at, Reals<R> v) { store(strip + at, v); });
  for (size_t at = 0; at < count; at += kLanes<R>) store(strip + at, -Reals<R>{});
}

template <class R>
class PlainSum {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  const UpdateCall& call;
  UpdateCounts counts{};

  static XENT_INLINE V step_from(V base, V value, R weight) {
    return (I)value == (I)base ? -V{} : weight * (value - base);
  }

  // Adds the base and rounds. `given` holds the only term if Lone, and else the sum of all terms.
  template <bool Lone, class In, class Out>
  XENT_APART void finish(const In* bases, const In* given, Out* output, size_t count) {
    const R weight = call.terms[0].weight;
    const bool relative = call.relative;
    I overflowed{}, nonzero{}, rounded_away{}, nans{};
    auto one = [&](size_t at, size_t lanes) XENT_LAMBDA {
      const V base = bases ? read_first<R>(bases + at, lanes) : -V{}, value = read_first<R>(given + at, lanes);
      const V step = !Lone ? value : relative ? step_from(base, value, weight) : weight * value;
      Out rounded[W];
      write(rounded, base + step);
      memcpy(static_cast<void*>(output + at), rounded, lanes * sizeof(Out));
      const V stored = read<R>(rounded);
      const I moves = step != 0;
      nonzero -= moves;
      rounded_away -= stored == base ? moves : I{};
      if (__builtin_expect(lane_bits(~is_finite(stored)), 0)) {
        overflowed -= is_finite(base) & is_finite(value) & (magnitude(stored) == kInf<R>);
        nans -= stored != stored;
      }
    };
    size_t at = 0;
    for (; at + W <= count; at += W) {
      if (Lone && bases) __builtin_prefetch(bases + at + kPrefetchBytes / sizeof(In));
      if (Lone) __builtin_prefetch(given + at + kPrefetchBytes / sizeof(In));
      one(at, W);
    }
    if (at < count) one(at, count - at);
    counts.overflowed += lane_sum(overflowed);
    counts.nonzero += lane_sum(nonzero);
    counts.rounded_away += lane_sum(rounded_away);
    counts.nans += lane_sum(nans);
  }

  XENT_APART void add(const Term& term, size_t first, size_t count, const R* bases, R* sums) const {
    const R weight = term.weight;
    if (call.relative)
      return each_vector<R>(term.value, first, count, [&](size_t at, V value) XENT_LAMBDA {
        store(sums + at, load<V>(sums + at) + step_from(load<V>(bases + at), value, weight));
      });
    each_vector<R>(term.value, first, count,
                   [&](size_t at, V value) XENT_LAMBDA { store(sums + at, load<V>(sums + at) + weight * value); });
  }

  template <class Out>
  void run_into(Out* output) {
    const Array &base = call.base, &value = call.terms[0].value;
    const bool lone = call.term_count == 1 && !call.earlier.data && call.last;
    if (lone && value.type == call.output.type && (!base.data || base.type == value.type))
      return finish<true>(static_cast<const Out*>(base.data), static_cast<const Out*>(value.data), output, call.count);
    alignas(V) R base_strip[kStrip<R>], strip[kStrip<R>];
    const R* bases = base.data ? base_strip : nullptr;
    for (size_t first = 0; first < call.count; first += kStrip<R>) {
      const size_t count = lesser(kStrip<R>, call.count - first);
      if (bases) read_strip(base, first, count, base_strip);
      read_strip(lone ? value : call.earlier, first, count, strip);
      if (lone) {
        finish<true>(bases, strip, output + first, count);
        continue;
      }
      for (size_t i = 0; i < call.term_count; i++) add(call.terms[i], first, count, bases, strip);
      if (call.last) finish<false>(bases, strip, output + first, count);
      else memcpy(static_cast<R*>(call.output.data) + first, strip, count * sizeof(R));
    }
  }

 public:
  explicit PlainSum(const UpdateCall& call) : call(call) {}

  UpdateCounts run() {
    typed(call.output, [&](auto* output) { run_into(output); });
    return counts;
  }
};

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

  // The rounded sum, and exactly what the rounding lost.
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

UpdateCounts update(const UpdateCall& call) {
  if (call.compensated) return CompensatedSum(call).run();
  return call.real == Type::float32 ? PlainSum<float>(call).run() : PlainSum<double>(call).run();
}

}  // namespace
}  // namespace xent
