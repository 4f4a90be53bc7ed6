// Compiled for each instruction set and each arithmetic type XENT_REAL, with XENT_ROWS naming the result.
#include "driver.h"

namespace xent {
namespace {

Totals run(const RowCall& call, void* scratch) {
  [[maybe_unused]] FlushSubnormals flush;
  return Driver(call, scratch).run();
}

}  // namespace

extern const RowKernels XENT_ROWS = {TiledState::bytes, Driver::scratch_bytes, run};

}  // namespace xent
