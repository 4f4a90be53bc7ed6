// Compiled once for each instruction set, with XENT_KERNELS naming that build's table.
#include "row_driver.h"
#include "update_kernel.h"

namespace xent {
namespace {

size_t state_bytes(const RowCall& call) {
  return call.real == Type::f32 ? TiledState<float>::bytes(call) : TiledState<double>::bytes(call);
}

size_t scratch_bytes(const RowCall& call) {
  return call.real == Type::f32 ? RowDriver<float>::scratch_bytes(call) : RowDriver<double>::scratch_bytes(call);
}

Totals rows(const RowCall& call, void* scratch) {
  [[maybe_unused]] FlushSubnormals flush;
  return call.real == Type::f32 ? RowDriver<float>(call, scratch).run() : RowDriver<double>(call, scratch).run();
}

}  // namespace

const Kernels XENT_KERNELS = {state_bytes, scratch_bytes, rows, update};

}  // namespace xent
