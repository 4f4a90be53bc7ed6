// What the Python module hands to the product's kernel.
#pragma once
#include "../calls.h"

namespace xent {

// Some or all rows of a C-contiguous array, or the transpose of those.
struct Matrix {
  Array array;
  size_t stored_rows, stored_columns;
  const int64_t* picks;  // which of the array's rows are meant; null for all
  bool transposed;

  size_t rows() const { return transposed ? stored_columns : stored_rows; }
  size_t columns() const { return transposed ? stored_rows : stored_columns; }
};

// How two factors meet.
enum class Multiplication {
  kWidened,
  // Each 4-byte element is two bfloat16 values of the same sum. Subnormal ones count as 0.
  kPairs,
  // The same without the instruction for it, so that tests can run that path on any processor.
  kPairsInSoftware,
};

// Logits:     out = cap * tanh((bias + left . right) * scale / cap)
// A gradient: out += left . right
struct ProductCall {
  Multiplication multiplication;
  bool is_gradient;
  double scale, cap;  // a cap of 0 is none
  // `out` has the type of the sums, and is not transposed.
  Matrix left, right, out;
  // One row, or absent.
  Matrix bias;
  void* scratch;
};

// Turns a gradient by those logits into one by `left . right`, in place. Both arrays have one type.
struct SlopeCall {
  double scale, cap;
  size_t count;
  Array gradient, logits;  // the logits only under a cap
};

struct ProductKernels {
  void (*multiply)(const ProductCall&);
  void (*apply_slope)(const SlopeCall&);
};

// Terms are summed in runs of this many. Each may add an error of 6e-8 of the sum, and the bound is 1e-5.
constexpr size_t kRunTerms = 128;

// It is fastest if aligned to kAlignment.
constexpr size_t kProductScratchBytes = 512 << 10;
// A transposed left factor, which must have the type of the sums, needs this much more.
constexpr size_t kPackedLeftBytes = 2 << 20;

}  // namespace xent
