// Sums of weighted terms in any mix of float types. numpy/update.py states the same steps.
#pragma once
#include "short_mean.h"
#include "strips.h"

namespace xent {
namespace {

template <class R>
class PlainSum {
  using V = Reals<R>;
  using I = Ints<R>;
  static constexpr size_t W = kLanes<R>;
  const UpdateCall& call;
  UpdateCounts counts{};
  V change_by_lane{}, lost_by_lane{};

  static XENT_INLINE V step_from(V base, V value, R weight) {
    return (I)value == (I)base ? -V{} : weight * (value - base);
  }

  // Adds the base and rounds. `given` holds the only term if Lone, and else the sum of all terms.
  template <bool Lone, class In, class Out>
  XENT_APART void finish(const In* bases, const In* given, Out* output, size_t count) {
    const R weight = call.terms[0].weight;
    const bool relative = call.relative;
    V change{}, lost{};
    auto one = [&](size_t at, size_t lanes) XENT_LAMBDA {
      const V base = bases ? read_first<R>(bases + at, lanes) : -V{}, value = read_first<R>(given + at, lanes);
      const V step = !Lone ? value : relative ? step_from(base, value, weight) : weight * value;
      Out rounded[W];
      write(rounded, base + step);
      memcpy(static_cast<void*>(output + at), rounded, lanes * sizeof(Out));
      const V stored = read<R>(rounded);
      V size = magnitude(step);
      if (__builtin_expect(lane_bits(is_finite(stored)) != (1u << W) - 1, 0)) {
        counts.overflowed -= lane_sum(is_finite(base) & is_finite(value) & (magnitude(stored) == kInf<R>));
        counts.nans -= lane_sum(stored != stored);
        size = is_finite(stored) ? size : V{};
      }
      change += size, lost += stored == base ? size : V{};
    };
    size_t at = 0;
    for (; at + W <= count; at += W) {
      if (Lone && bases) __builtin_prefetch(bases + at + kPrefetchBytes / sizeof(In));
      if (Lone) __builtin_prefetch(given + at + kPrefetchBytes / sizeof(In));
      one(at, W);
    }
    if (at < count) one(at, count - at);
    change_by_lane += change, lost_by_lane += lost;
  }

  // Adds terms of type T to `Vectors` vectors of sums, which meanwhile stay in registers.
  template <class T, bool Relative, size_t Vectors>
  static XENT_INLINE void add_to(R* sums, const R* bases, const Term* term, const Term* end, size_t first, size_t lanes) {
    V totals[Vectors];
    for (size_t i = 0; i < Vectors; i++) totals[i] = load<V>(sums + i * W);
    for (; term < end; term++) {
      const T* values = static_cast<const T*>(term->value.data) + first;
      const R weight = term->weight;
      for (size_t at = 0; at < Vectors * W; at += kLineBytes / sizeof(T))
        __builtin_prefetch(values + at + kPrefetchBytes / sizeof(T));
      for (size_t i = 0; i < Vectors; i++) {
        const V value = read_first<R>(values + i * W, lanes);
        totals[i] += Relative ? step_from(load<V>(bases + i * W), value, weight) : weight * value;
      }
    }
    for (size_t i = 0; i < Vectors; i++) store(sums + i * W, totals[i]);
  }

  template <class T, bool Relative>
  XENT_APART static void add_alike(const Term* begin, const Term* end, size_t first, size_t count, const R* bases, R* sums) {
    size_t at = 0;
    for (; at + kSumsHeld * W <= count; at += kSumsHeld * W)
      add_to<T, Relative, kSumsHeld>(sums + at, bases + at, begin, end, first + at, W);
    for (; at < count; at += W) add_to<T, Relative, 1>(sums + at, bases + at, begin, end, first + at, count - at);
  }

  // Neighbouring terms of one type are added in one loop.
  void add_terms(size_t first, size_t count, const R* bases, R* sums) const {
    for (const Term *begin = call.terms, *stop = begin + call.term_count, *end = begin; begin < stop; begin = end) {
      while (end < stop && end->value.type == begin->value.type) end++;
      typed(begin->value, [&](auto* data) {
        using T = std::remove_pointer_t<decltype(data)>;
        (call.relative ? add_alike<T, true> : add_alike<T, false>)(begin, end, first, count, bases, sums);
      });
    }
  }

  template <class Out>
  void run_into(Out* output) {
    const Array &base = call.base, &value = call.terms[0].value;
    const bool lone = call.term_count == 1 && call.divisor == 1 && !call.earlier.data && call.last;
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
      add_terms(first, count, base_strip, strip);
      for (size_t at = 0; call.last && call.divisor != 1 && at < count; at += W)
        store(strip + at, load<V>(strip + at) / R(call.divisor));
      if (call.last) finish<false>(bases, strip, output + first, count);
      else memcpy(static_cast<R*>(call.output.data) + first, strip, count * sizeof(R));
    }
  }

  UpdateCounts counted_so_far() {
    counts.change = lane_sum(change_by_lane), counts.lost_change = lane_sum(lost_by_lane);
    return counts;
  }

 public:
  explicit PlainSum(const UpdateCall& call) : call(call) {}

  UpdateCounts run() {
    typed(call.output, [&](auto* output) { run_into(output); });
    return counted_so_far();
  }

  UpdateCounts run_short_mean() {
    alignas(V) float means[kStrip<float>];
    for (size_t first = 0; first < call.count; first += kStrip<float>) {
      const size_t count = lesser(kStrip<float>, call.count - first);
      short_means(call, first, count, means);
      finish<false, float>(nullptr, means, static_cast<BFloat16*>(call.output.data) + first, count);
    }
    return counted_so_far();
  }
};

}  // namespace
}  // namespace xent
