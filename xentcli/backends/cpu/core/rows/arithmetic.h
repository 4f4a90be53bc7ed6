// Brings in the formulas that the devices share, on vectors of this build's arithmetic type.
#pragma once
#include <cmath>

#include "../convert.h"
#include "../elementary.h"
#include "call.h"

namespace xent {
namespace {

using real = XENT_REAL;
using reals = Reals<real>;
using ints = Ints<real>;
using flags = ints;
constexpr size_t W = kLanes<real>;

#define FORMULA XENT_INLINE
FORMULA reals all_reals(real value) { return splat<reals>(value); }
FORMULA ints all_ints(IntOf<real> value) { return splat<ints>(value); }
FORMULA reals exponential(reals x) { return Decay<real>(1)(x); }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "schema_structs.h"
// In this order.
#include "formulas.h"
#include "divergences.h"
#include "merging.h"
#pragma GCC diagnostic pop

inline Constants constants_of(const RowCall& call) {
#define CONVERT(type, name) type(call.constants.name),
  return {EACH_CONSTANT(CONVERT)};
#undef CONVERT
}

// Rows go through each pass in batches of about this size, which stay in the first cache. One row's
// passes form a single chain of dependencies; a batch lets the processor overlap several.
constexpr size_t kBatchBytes = 4096;

// Consecutive rows from number `first`, or consecutive vectors of them.
struct Batch {
  size_t first, size;
  Row* rows;
};

// What one look at the stored values finds.
struct Scanned {
  reals peak;
  ints top;     // the lowest of ties; -1 if nothing is above -inf
  reals label;  // 0 if the sparse label is in another tile
};

}  // namespace
}  // namespace xent
