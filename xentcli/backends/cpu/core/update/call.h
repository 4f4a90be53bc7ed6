// What the Python module hands to the kernel of update and merge. backends/terms.py defines each field.
#pragma once
#include "../calls.h"

namespace xent {

constexpr size_t kMostTerms = 8;

struct Term {
  Array value;
  double weight, rest_of_weight;
};

struct UpdateCall {
  Type real;
  bool relative, compensated, last;
  double divisor;
  size_t count, term_count;
  Term terms[kMostTerms];
  Array base, earlier, output;
};

struct UpdateCounts {
  long long overflowed, nans;
  double change, lost_change;
};

}  // namespace xent
