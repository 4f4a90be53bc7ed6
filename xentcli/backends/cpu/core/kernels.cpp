// Compiled once for each instruction set, with XENT_KERNELS naming that build's table.
#include "update/kernel.h"

namespace xent {

// The builds of rows/rows.cpp and product/product.cpp for the same instruction set.
extern const RowKernels XENT_FLOAT_ROWS, XENT_DOUBLE_ROWS;
extern const ProductKernels XENT_PRODUCT;

const Kernels XENT_KERNELS = {&XENT_FLOAT_ROWS, &XENT_DOUBLE_ROWS, update, &XENT_PRODUCT};

}  // namespace xent
