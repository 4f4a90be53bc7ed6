// Reading the arrays of a sum, a strip at a time.
#pragma once
#include "../convert.h"
#include "call.h"

namespace xent {
namespace {

constexpr size_t kPrefetchBytes = 2048, kLineBytes = 64, kSumsHeld = 8;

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

}  // namespace
}  // namespace xent
