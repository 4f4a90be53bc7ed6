// Keeps what is known of rows from one tile to the next: a vector for each field that the job needs.
#pragma once
#include "setup.h"

namespace xent {
namespace {

class TiledState {
  const RowCall& call;
  const Constants constants;
  const size_t fields = field_count(&constants);

  static size_t field_count(const Constants* k) {
#define COUNT(type, field, needs) +HAS_ALL(needs)
    return 0 EACH_KEPT(COUNT);
#undef COUNT
  }

  XENT_INLINE reals* at(size_t first) const {
    reals* kept = static_cast<reals*>(call.state) + first / W * fields;
    for (size_t field = 0; field < fields; field++) __builtin_prefetch(kept + 8 * fields + field);
    return kept;
  }

  static XENT_INLINE void restore(const Constants* k, const reals* kept, Row* row, Carry* carry) {
#define RESTORE(type, field, needs) \
  if (HAS_ALL(needs)) field = (type)*kept++;
    EACH_KEPT(RESTORE)
#undef RESTORE
  }

  static XENT_INLINE void save(const Constants* k, reals* kept, const Row* row, const Carry* carry) {
#define SAVE(type, field, needs) \
  if (HAS_ALL(needs)) *kept++ = (reals)field;
    EACH_KEPT(SAVE)
#undef SAVE
  }

  Row merged{};
  Carry carry{};

 public:
  explicit TiledState(const RowCall& call) : call(call), constants(constants_of(call)) {}

  static size_t bytes(const RowCall& call) {
    const Constants constants = constants_of(call);
    return (call.outer * call.inner + W - 1) / W * field_count(&constants) * sizeof(reals);
  }

  XENT_APART void add_tile(const Bundle& bundle) {
    const Constants local = constants, *const k = &local;
    for (size_t i = 0; i < bundle.size; i++) {
      reals* const kept = at(bundle.first + i * W);
      const Row* const tile = bundle.members + i;
      if (call.start == 0) {
        start_merging(k, tile, &carry);
        save(k, kept, tile, &carry);
      } else {
        restore(k, kept, &merged, &carry);
        merge_tile(k, &merged, &carry, tile, call.start);
        save(k, kept, &merged, &carry);
      }
    }
  }

  // Loads the rows' state, merged over all their tiles.
  XENT_APART void recall(const Bundle& bundle) {
    const Constants local = constants, *const k = &local;
    for (size_t i = 0; i < bundle.size; i++) {
      restore(k, at(bundle.first + i * W), bundle.members + i, &carry);
      settle(k, bundle.members + i, &carry);
    }
  }

  // Adds what a tile gives after all tiles are reduced: a divergence's terms, or its count for the label's rank.
  XENT_APART void add_later_sums(const Bundle& bundle) {
    for (size_t i = 0; i < bundle.size; i++) {
      reals* const kept = at(bundle.first + i * W);
      restore(&constants, kept, &merged, &carry);
      if (call.phases & kCompare) add_compared(&constants, &merged, &carry, bundle.members[i].compared);
      else merged.rank = bundle.members[i].rank;
      save(&constants, kept, &merged, &carry);
    }
  }
};

}  // namespace
}  // namespace xent
