// What the Python module and the kernels of every instruction set agree on.
#pragma once
#include <cstddef>
#include <cstdint>

#include "schema_lists.h"

namespace xent {

constexpr size_t kAlignment = 64;  // of the widest vector

enum class Type { TYPE_NAMES };

static constexpr bool is_float(Type type) { return type <= Type::float64; }

static constexpr size_t size_of(Type type) {
  constexpr uint8_t sizes[] = {TYPE_SIZES};
  return sizes[int(type)];
}

struct Array {
  void* data;  // null if absent
  Type type;
};

struct ProductKernels;
struct RowKernels;
struct UpdateCall;
struct UpdateCounts;

// One instruction set's build of kernels.cpp.
struct Kernels {
  const RowKernels *float_rows, *double_rows;
  UpdateCounts (*update)(const UpdateCall&);
  const ProductKernels* product;
};

extern const Kernels kernels_avx512, kernels_avx2, kernels_baseline;

}  // namespace xent
