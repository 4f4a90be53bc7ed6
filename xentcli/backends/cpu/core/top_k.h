// Keeps each row's K largest logits in order, tile after tile.
#pragma once
#include <algorithm>

#include "layouts.h"

namespace xent {
namespace {

template <class R>
struct Candidate {
  R value;
  int32_t index;
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
};

// Gathers what beats the K-th best so far, and thins it out whenever there are 2K.
template <class R>
void select_top(const Along<R>& layout, const Reals<R>* staged, void* scratch) {
  using V = Reals<R>;
  constexpr size_t W = kLanes<R>;
  const RowCall& call = layout.call;
  const size_t k = call.top_k;
  R* values = static_cast<R*>(call.top_logits) + layout.row * k;
  int32_t* indices = call.top_indices + layout.row * k;
  auto* kept = static_cast<Candidate<R>*>(scratch);
  size_t count = lesser(call.start, k);
  for (size_t j = 0; j < count; j++) kept[j] = {values[j], indices[j]};

  V bar = splat<V>(count == k ? values[k - 1] : -kInf<R>);
  for (size_t step = 0; step < layout.steps; step++) {
    // Until there are K, everything is taken: -inf too.
    unsigned lanes = count < k ? (1u << lesser(W, call.width - step * W)) - 1 : lane_bits(staged[step] > bar);
    if (__builtin_expect(!lanes, 1)) continue;
    V ordered = greater(staged[step], splat<V>(-kInf<R>));  // NaN has no place in a sort
    for (; lanes; lanes &= lanes - 1) {
      size_t lane = __builtin_ctz(lanes);
      if (step * W + lane < call.width) kept[count++] = {ordered[lane], int32_t(call.start + step * W + lane)};
    }
    if (count >= 2 * k) {
      std::nth_element(kept, kept + k - 1, kept + count);
      bar = splat<V>(kept[k - 1].value);
      count = k;
    }
  }
  std::sort(kept, kept + count);
  for (size_t j = 0; j < lesser(count, k); j++) values[j] = kept[j].value, indices[j] = kept[j].index;
}

// An insertion sort in every lane at once.
template <class R>
void select_top(const Across<R>& layout, const Reals<R>* staged, void* scratch) {
  const RowCall& call = layout.call;
  const size_t k = call.top_k;
  auto* values = static_cast<Reals<R>*>(scratch);
  auto* indices = reinterpret_cast<Ints<R>*>(values + k);
  size_t count = lesser(call.start, k);
  auto each_entry = [&](auto use) {
    for (size_t lane = 0; lane < layout.count; lane++)
      for (size_t j = 0, at = layout.offset(lane, k); j < count; j++, at += call.inner)
        use(j, lane, static_cast<R*>(call.top_logits)[at], call.top_indices[at]);
  };
  each_entry([&](size_t j, size_t lane, R value, int32_t index) { values[j][lane] = value, indices[j][lane] = index; });

  Ints<R> here = layout.first_classes();
  for (size_t step = 0; step < layout.steps; step++, here += 1) {
    Reals<R> v = staged[step];
    if (count < k) {
      values[count] = v, indices[count++] = here;
    } else {
      auto enters = v > values[k - 1];
      if (!lane_bits(enters)) continue;
      values[k - 1] = enters ? v : values[k - 1], indices[k - 1] = enters ? here : indices[k - 1];
    }
    for (size_t j = count - 1; j > 0; j--) {
      auto passes = v > values[j - 1];
      values[j] = passes ? values[j - 1] : values[j], indices[j] = passes ? indices[j - 1] : indices[j];
      values[j - 1] = passes ? v : values[j - 1], indices[j - 1] = passes ? here : indices[j - 1];
    }
  }
  each_entry([&](size_t j, size_t lane, R& value, int32_t& index) { value = values[j][lane], index = indices[j][lane]; });
}

}  // namespace
}  // namespace xent
