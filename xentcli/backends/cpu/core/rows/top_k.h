// Keeps each row's K largest logits in order, tile after tile.
#pragma once
#include <algorithm>
#include <cmath>

#include "across.h"
#include "along.h"

namespace xent {
namespace {

struct Candidate {
  real value;
  int32_t index;
  // Whether it comes earlier in the list.
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
};

// Up to so many values are ranked by comparing all pairs, which has no branch to mispredict.
constexpr size_t kRanked = 128;

// Finds a threshold that at least K of the row's values reach, and not many more: the K-th largest of the maxima of 2K
// or more parts of the row. It is -inf where that would not pay.
template <class T>
XENT_INLINE real first_bar(const T* x, size_t whole, size_t k) {
  const size_t parts = (2 * k + 4 * W - 1) / (4 * W) * 4;  // counted in vectors
  if (parts > whole || parts * W > kRanked) return -kInf<real>;
  reals maxima[kRanked / W], bar = all_reals(-kInf<real>);
  for (size_t part = 0; part < parts; part += 4) {
    reals best[4] = {bar, bar, bar, bar};
    for (size_t step = part; step + 4 <= whole; step += parts)
      for (size_t j = 0; j < 4; j++) best[j] = greater(read<real>(x + (step + j) * W), best[j]);
    for (size_t j = 0; j < 4; j++) maxima[part + j] = best[j];
  }
  for (size_t part = 0; part < parts; part += 4) {
    ints reached[4] = {};
    for (size_t i = 0; i < parts * W; i++) {
      const reals other = all_reals(load<real>(reinterpret_cast<real*>(maxima) + i));
      for (size_t j = 0; j < 4; j++) reached[j] = counted(reached[j], other >= maxima[part + j]);
    }
    for (size_t j = 0; j < 4; j++) bar = reached[j] >= IntOf<real>(k) ? greater(maxima[part + j], bar) : bar;
  }
  return fold(bar, [](reals a, reals b) { return greater(a, b); })[0];
}

void write_in_order(Candidate* kept, size_t count, size_t k, real* values, int32_t* indices) {
  if (count > kRanked) {
    std::sort(kept, kept + count);
    for (size_t j = 0; j < lesser(count, k); j++) values[j] = kept[j].value, indices[j] = kept[j].index;
    return;
  }
  for (size_t first = 0; first < count; first += W) {
    const size_t lanes = lesser(W, count - first);
    reals value{};
    ints index{}, rank{};
    for (size_t j = 0; j < lanes; j++) value[j] = kept[first + j].value, index[j] = kept[first + j].index;
    for (size_t j = 0; j < count; j++)
      rank -= (kept[j].value > value) | ((kept[j].value == value) & (IntOf<real>(kept[j].index) < index));
    for (size_t j = 0; j < lanes; j++)
      if (size_t(rank[j]) < k) values[rank[j]] = value[j], indices[rank[j]] = index[j];
  }
}

// Gathers what beats the K-th best so far, and thins it out whenever there are 2K.
XENT_APART void select_top(Along layout, reals* staged, void* scratch) {
  constexpr unsigned kAll = (1u << W) - 1;
  const RowCall& call = layout.call;
  const size_t k = call.top_k, start = call.start, whole = layout.whole;
  real* values = static_cast<real*>(call.top_logits.data) + layout.row * k;
  int32_t* indices = static_cast<int32_t*>(call.top_indices.data) + layout.row * k;
  auto* kept = static_cast<Candidate*>(scratch);
  size_t count = lesser(start, k);
  for (size_t j = 0; j < count; j++) kept[j] = {values[j], indices[j]};

  layout.with_row(call.logits, staged, [&](auto* x) XENT_LAMBDA {
    // A value is taken unless it is below the bar, so -inf and NaN can fill a row that has nothing else.
    auto above = [](real value) { return all_reals(std::nextafter(value, kInf<real>)); };
    reals bar = count == k ? above(values[k - 1]) : all_reals(first_bar(x, whole, k));
    auto take = [&](reals v, size_t step, unsigned valid) XENT_LAMBDA {
      unsigned lanes = ~lane_bits(v < bar) & valid;
      v = greater(v, all_reals(-kInf<real>));  // a sort cannot order NaN
      for (; lanes; lanes &= lanes - 1)
        kept[count++] = {v[__builtin_ctz(lanes)], int32_t(start + step * W + __builtin_ctz(lanes))};
      if (count < 2 * k) return;
      std::nth_element(kept, kept + k - 1, kept + count);
      bar = greater(above(kept[k - 1].value), bar);
      count = k;
    };
    const auto later = layout.ahead(call.logits, 1, 1);
    for (size_t first = 0; first < whole; first += 64) {
      // Collecting the passing vectors in a mask first saves a mispredicted branch on each.
      uint64_t passing = 0;
      for (size_t j = 0, end = lesser<size_t>(64, whole - first); j < end; j++) {
        later.fetch(first + j);
        passing |= uint64_t(lane_bits(read<real>(x + (first + j) * W) < bar) != kAll) << j;
      }
      for (; passing; passing &= passing - 1) {
        const size_t step = first + __builtin_ctzll(passing);
        take(read<real>(x + step * W), step, kAll);
      }
    }
    if (whole < layout.steps) take(layout.tail(x), whole, (1u << layout.width % W) - 1);
  });
  write_in_order(kept, count, k, values, indices);
}

// An insertion sort in every lane at once.
XENT_APART void select_top(Across layout, const reals* staged, void* scratch) {
  const RowCall& call = layout.call;
  const size_t k = call.top_k;
  auto* values = static_cast<reals*>(scratch);
  auto* indices = reinterpret_cast<ints*>(values + k);
  size_t count = lesser(call.start, k);
  auto each_entry = [&](auto use) {
    for (size_t lane = 0; lane < layout.count(); lane++)
      for (size_t j = 0, at = layout.offset(lane, k); j < count; j++, at += call.inner)
        use(j, lane, static_cast<real*>(call.top_logits.data)[at], static_cast<int32_t*>(call.top_indices.data)[at]);
  };
  each_entry([&](size_t j, size_t lane, real value, int32_t index) { values[j][lane] = value, indices[j][lane] = index; });

  ints here = layout.first_classes();
  for (size_t step = 0; step < layout.steps; step++, here += 1) {
    reals v = staged[step];
    if (count < k) {
      values[count] = v, indices[count++] = here;
    } else {
      auto enters = v > values[k - 1];
      if (!lane_bits(enters)) continue;
      values[k - 1] = enters ? v : values[k - 1], indices[k - 1] = enters ? here : indices[k - 1];
    }
    for (size_t j = count - 1; j > 0; j--) {
      auto rises = v > values[j - 1];
      values[j] = rises ? values[j - 1] : values[j], indices[j] = rises ? indices[j - 1] : indices[j];
      values[j - 1] = rises ? v : values[j - 1], indices[j - 1] = rises ? here : indices[j - 1];
    }
  }
  each_entry(
      [&](size_t j, size_t lane, real& value, int32_t& index) { value = values[j][lane], index = indices[j][lane]; });
}

// ---- Where K is large, sorting after each tile would take too long. So until the last tile, a row's list
// is a heap whose root is the entry that would leave first.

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
    const reals v = greater(staged[step], all_reals(-kInf<real>));  // a sort cannot order NaN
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
