// Reads the labels and weights of vectors of rows.
#pragma once
#include "listed.h"

namespace xent {
namespace {

// An integer of any type, split over two lanes.
struct WideInts {
  ints low, high;
};

template <size_t Which>
struct EverySecondLane {
  static constexpr size_t from(size_t j) { return 2 * j + (Which ^ (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)); }
};

template <class T>
XENT_INLINE WideInts read_wide(const T* from, size_t count) {
  T some[W];
  if (count < W) from = static_cast<T*>(memcpy(memset(some, 0, sizeof some), static_cast<const void*>(from), count * sizeof(T)));
  if constexpr (sizeof(T) > sizeof(real)) {
    const ints first = load<ints>(from), second = load<ints>(from + W / 2);
    return {shuffle<EverySecondLane<0>>(first, second), shuffle<EverySecondLane<1>>(first, second)};
  } else {
    const ints low = read_integers<ints>(from);
    return {low, std::is_signed_v<T> || sizeof(T) == 8 ? low < 0 : ints{}};
  }
}

template <class T>
XENT_INLINE void read_labels(const Setup& setup, const Bundle& bundle, const T* labels) {
  const RowCall& call = setup.call;
  const int64_t ignored = call.ignore_index;
  const WideInts ignore{all_ints(ignored), all_ints(ignored >> (sizeof(real) == 4 ? 32 : 63))};
  const flags ignores = all_ints(-call.has_ignore_index);
  const ints classes = all_ints(setup.k->classes);
  for (size_t i = 0; i < bundle.size; i++) {
    Row& row = bundle.members[i];
    const size_t first = bundle.first + i * W;
    __builtin_prefetch(labels + first + kBundleBytes / sizeof(T), 0, 2);
    __builtin_prefetch(labels + first + kBundleBytes / sizeof(T) + W / 2, 0, 2);
    const WideInts label = read_wide(labels + first, Across{call, first}.count());
    const flags wanted = row.live & ~(((label.low ^ ignore.low) | (label.high ^ ignore.high)) == 0 ? ignores : ints{});
    const flags is_class = (label.high | (label.low < 0)) == 0 ? label.low < classes : ints{};
    row.live = wanted & is_class, row.stray = wanted & ~is_class;
    row.label = label.low | ~row.live;
  }
}

XENT_APART void read_inputs(const Setup& setup, const Bundle& bundle) {
  const RowCall& call = setup.call;
  const Constants* const k = setup.k;
  for (size_t i = 0; i < bundle.size; i++) {
    Row& row = bundle.members[i];
    row.live = iota<ints>() < IntOf<real>(Across{call, bundle.first + i * W}.count());
  }
  if (HAS(LABELS)) typed_integers(call.labels, [&](auto* labels) XENT_LAMBDA { read_labels(setup, bundle, labels); });
  if (!call.weights.data && !call.class_weights.data && !HAS(LISTED)) return;
  for (size_t i = 0; i < bundle.size; i++) {
    Row& row = bundle.members[i];
    const size_t first = bundle.first + i * W, count = Across{call, first}.count();
    if (call.weights.data) {
      row.weight = read_first<real>(static_cast<const double*>(call.weights.data) + first, count);
      // Test the upper half of the weight's bits, since a weight that is not 0 may round to 0 in float32.
      const ints upper = read_wide(static_cast<const int64_t*>(call.weights.data) + first, count).high;
      row.live &= sizeof(real) == 4 ? (upper & INT32_MAX) != 0 : row.weight != 0;
    }
    if (HAS(LABELS) && call.class_weights.data)
      for (size_t lane = 0; lane < count; lane++)
        row.class_weight[lane] = static_cast<const real*>(call.class_weights.data)[row.live[lane] ? row.label[lane] : 0];
    if (HAS(LISTED)) {
      read_tail(call, first, row);
      row.reference_top = read_wide(static_cast<const int32_t*>(call.reference_top.data) + first, count).low;
    }
  }
}

// The defaults, which `read_inputs` keeps where the call has no such input.
inline Row row_without_inputs() {
  Row row{};
  row.label = all_ints(-1), row.weight = row.class_weight = all_reals(1);
  return row;
}

}  // namespace
}  // namespace xent
