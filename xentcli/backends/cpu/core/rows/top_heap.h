// Keeps each row's K largest logits where K is large, and sorting them after each tile would take too long.
//
// Until the last tile, a row's list is a heap whose root is the entry that would leave first.
#pragma once
#include "top_k.h"

namespace xent {
namespace {

inline bool selects_by_heap(const RowCall& call, bool along) {
  return call.top_k > kRanked && !(along && call.width == call.constants.classes);
}

class TopHeap {
  real* values;
  int32_t* indices;
  size_t stride, k;

  Candidate at(size_t place) const { return {values[place * stride], indices[place * stride]}; }
  void put(size_t place, Candidate entry) const { values[place * stride] = entry.value, indices[place * stride] = entry.index; }

  void sift_down(size_t place, Candidate entry) const {
    for (size_t child; (child = 2 * place + 1) < k; place = child) {
      child += child + 1 < k && at(child) < at(child + 1);
      if (!(entry < at(child))) break;
      put(place, at(child));
    }
    put(place, entry);
  }

 public:
  TopHeap(const RowCall& call, size_t row) : stride(call.inner), k(call.top_k) {
    const size_t offset = Across{call, row}.offset(0, k);
    values = static_cast<real*>(call.top_logits.data) + offset, indices = static_cast<int32_t*>(call.top_indices.data) + offset;
  }

  // What a later class must exceed, once the first K have been offered.
  real bar() const { return values[0]; }

  // Classes are offered in order, and the first K without exception.
  void offer(Candidate entry) const {
    const size_t place = entry.index;
    if (place >= k) return entry < at(0) ? sift_down(0, entry) : void();
    put(place, entry);
    if (place + 1 == k)
      for (size_t parent = k / 2; parent-- > 0;) sift_down(parent, at(parent));
  }

  void sort(Candidate* scratch) const {
    for (size_t place = 0; place < k; place++) scratch[place] = at(place);
    std::sort(scratch, scratch + k);
    for (size_t place = 0; place < k; place++) put(place, scratch[place]);
  }
};

template <class Layout>
XENT_APART void select_by_heap(const Layout layout, const reals* staged, void* scratch) {
  const RowCall& call = layout.call;
  const ints end = all_ints(call.start + call.width), k = all_ints(call.top_k);
  const flags present = Layout::kRows == 1 ? all_ints(-1) : iota<ints>() < IntOf<real>(layout.count());
  // This may lag behind the heaps' own bars.
  reals bars = all_reals(-kInf<real>);
  ints here = layout.first_classes();
  for (size_t step = 0; step < layout.steps; step++, here += Layout::kClassesPerStep) {
    const reals v = greater(staged[step], all_reals(-kInf<real>));  // NaN has no place in a sort
    for (unsigned lanes = lane_bits(present & (here < end) & ((here < k) | (v > bars))); lanes; lanes &= lanes - 1) {
      const size_t lane = __builtin_ctz(lanes);
      const TopHeap heap(call, layout.row + lane % Layout::kRows);
      heap.offer({v[lane], int32_t(here[lane])});
      if (here[lane] >= k[lane]) bars[lane] = heap.bar();
    }
  }
  if (call.start + call.width < call.constants.classes) return;
  for (size_t lane = 0; lane < layout.count(); lane++) TopHeap(call, layout.row + lane).sort(static_cast<Candidate*>(scratch));
}

inline size_t selection_bytes(const RowCall& call, bool along) {
  return along || selects_by_heap(call, along) ? (2 * call.top_k + W) * sizeof(Candidate) : 2 * call.top_k * sizeof(reals);
}

}  // namespace
}  // namespace xent
