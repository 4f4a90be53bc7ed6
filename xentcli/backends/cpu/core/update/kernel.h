// The kernel of update and merge.
#pragma once
#include "compensated_sum.h"
#include "plain_sum.h"

namespace xent {
namespace {

UpdateCounts update(const UpdateCall& call) {
  if (call.compensated) return CompensatedSum(call).run();
  if (is_short_mean(call)) return PlainSum<float>(call).run_short_mean();
  return call.real == Type::float32 ? PlainSum<float>(call).run() : PlainSum<double>(call).run();
}

}  // namespace
}  // namespace xent
