// Compiled once for each instruction set, with XENT_KERNELS naming that build's table.
#include "update/compensated_sum.h"
#include "update/plain_sum.h"

namespace xent {

static UpdateCounts update(const UpdateCall& call) {
  if (call.compensated) return CompensatedSum(call).run();
  if (is_short_mean(call)) return PlainSum<float>(call).run_short_mean();
  return call.real == Type::float32 ? PlainSum<float>(call).run() : PlainSum<double>(call).run();
}

// The builds of rows/rows.cpp and product/product.cpp for the same instruction set.
extern const RowKernels XENT_FLOAT_ROWS, XENT_DOUBLE_ROWS;
extern const ProductKernels XENT_PRODUCT;

const Kernels XENT_KERNELS = {&XENT_FLOAT_ROWS, &XENT_DOUBLE_ROWS, update, &XENT_PRODUCT};

}  // namespace xent
