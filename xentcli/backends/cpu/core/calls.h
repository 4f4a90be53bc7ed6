// What the Python module hands to the kernels. backends/protocol.py defines each field's meaning.
#pragma once
#include <cstddef>
#include <cstdint>

namespace xent {

enum class Type { f16, bf16, f32, f64 };
enum class RowOp { softmax, loss, compare };
enum Step { kReduce = 1, kEmit = 2, kFinish = 4, kFused = 7 };

static constexpr size_t size_of(Type type) { return type == Type::f64 ? 8 : type == Type::f32 ? 4 : 2; }

struct Array {
  void* data;  // null if absent
  Type type;
};

struct Totals {
  double value_sum, dense_weight_sum, nll_sum, other_nll_sum, matches, ignored, nonfinite, unnormalised,
      overflowed, nonzero, rounded_away;
};

struct RowCall {
  RowOp op;
  int steps;
  Type real;
  bool strided, log, from_probs;
  int64_t classes;
  double temperature, softcap, smoothing, z_loss, gradient_scale;
  const void* class_weights;

  size_t outer, inner;
  int dense;  // there are no sparse labels
  const int64_t* labels;
  const double* weights;
  void* values;
  int32_t *predicted, *other_predicted;
  size_t top_k;
  void* top_logits;
  int32_t* top_indices;

  size_t start, width;
  Array logits, other, output;
  double label_tolerance;

  // Between the steps of tiled rows: `state_bytes` of statistics, aligned to 64.
  void* state;
};

struct UpdateCall;
struct UpdateCounts;

// One instruction set's build of kernels.cpp.
struct Kernels {
  size_t (*state_bytes)(const RowCall&);
  size_t (*scratch_bytes)(const RowCall&);
  Totals (*rows)(const RowCall&, void* scratch);
  UpdateCounts (*update)(const UpdateCall&);
};

extern const Kernels kernels_avx512, kernels_avx2, kernels_baseline;

}  // namespace xent
