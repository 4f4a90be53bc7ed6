// What the Python module hands to the row kernels. backends/protocol.py says what each field means.
#pragma once
#include "../calls.h"

namespace xent {

enum Phase { kReduce = 1, kEmit = 2, kFinish = 4, kCompare = 8 };

struct RowCall {
  int phases;
  Type real;
  size_t outer, inner, start, width, top_k, listed, segments;
  bool has_ignore_index;
  int64_t ignore_index;

#define DECLARE(type, name) double name;
  struct {
    EACH_CONSTANT(DECLARE)
  } constants;
#undef DECLARE

#define DECLARE(name, ...) Array name;
  EACH_OPERAND(DECLARE)
  struct {
    EACH_REAL_COLUMN(DECLARE) EACH_INT_COLUMN(DECLARE)
  } columns;
#undef DECLARE
  Array class_weights, segment_ends, segment_table;

  // These outlast a call: the stored values of each row's listed classes, and the state of tiled rows.
  Array listed_values;
  void* state;
};

#define DECLARE(name) double name;
struct Totals {
  EACH_TOTAL(DECLARE)
};
#undef DECLARE

// One build of rows.cpp. State and scratch are aligned to kAlignment.
struct RowKernels {
  size_t lanes;
  size_t (*state_bytes)(const RowCall&);
  size_t (*scratch_bytes)(const RowCall&);
  Totals (*run)(const RowCall&, void* scratch);
};

}  // namespace xent
