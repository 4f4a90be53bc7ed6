// Turns the dict that cpu/rows.py passes into a RowCall, and runs it without the GIL.
#pragma once
#include <cstdlib>

#include "../buffers.h"
#include "call.h"

namespace xent {

// Each entry is a number, or an array and its type. One that is absent reads as 0, or as no array.
class RowArguments {
  PyObject* const entries;
  Buffers buffers;

  PyObject* find(const char* name) const { return PyErr_Occurred() ? nullptr : PyDict_GetItemString(entries, name); }

  int64_t integer(const char* name) const { return find(name) ? PyLong_AsLongLong(find(name)) : 0; }
  double number(const char* name) const { return find(name) ? PyFloat_AsDouble(find(name)) : 0; }

  // `types` has a bit for each type that the kernels take; 0 stands for the arithmetic's.
  Array array(const char* name, size_t count, unsigned types, bool written) {
    PyObject *entry = find(name), *object;
    unsigned char type;
    if (!entry || !PyArg_ParseTuple(entry, "Ob", &object, &type)) return {};
    if (type < 32 && (types ? types : 1u << int(call.real)) >> type & 1)
      return {buffers.get(object, count * size_of(Type(type)), written), Type(type)};
    PyErr_Format(PyExc_ValueError, "the array '%s' has a dtype that the kernels do not take", name);
    return {};
  }

 public:
  RowCall call{};

  explicit RowArguments(PyObject* dict) : entries(dict) {
#define READ(name) call.name = decltype(call.name)(integer(#name))
    READ(phases), READ(real), READ(outer), READ(inner), READ(start), READ(width), READ(top_k), READ(listed);
    READ(segments), READ(ignore_index), call.has_ignore_index = find("ignore_index");
#undef READ
#define READ(type, name) call.constants.name = number(#name);
    EACH_CONSTANT(READ)
#undef READ
    const size_t rows = call.outer * call.inner;
#define READ(name, length, types, written) call.name = array(#name, rows * length, types, written);
    EACH_OPERAND(READ)
#undef READ
#define READ_REALS(name) call.columns.name = array("column " #name, rows, 0, true);
#define READ_INTS(name) call.columns.name = array("column " #name, rows, CLASS_TYPES, true);
    EACH_REAL_COLUMN(READ_REALS) EACH_INT_COLUMN(READ_INTS)
#undef READ_REALS
#undef READ_INTS
    call.class_weights = array("class_weights", call.constants.classes, 0, false);
    call.listed_values = array("listed_values", rows * call.listed, 0, true);
    size_t lines = 1;
#define COUNT_LINES(name, needs) lines += 2 * ((int(call.constants.has) & needs) == needs);
    EACH_SEGMENT_SUM(COUNT_LINES)
#undef COUNT_LINES
    call.segment_ends = array("segment_ends", call.segments, 1u << int(Type::int64), false);
    call.segment_table = array("segment_table", lines * call.segments, 1u << int(Type::float64), true);
  }

  void read_state(size_t bytes) { call.state = array("state", bytes / size_of(call.real), 0, true).data; }

  const RowKernels& among(const Kernels& kernels) const {
    return call.real == Type::float32 ? *kernels.float_rows : *kernels.double_rows;
  }
};

inline PyObject* row_sizes(const Kernels& all, PyObject* dict) {
  const RowArguments given(dict);
  const RowKernels& kernels = given.among(all);
  if (PyErr_Occurred()) return nullptr;
  return Py_BuildValue("nn", kernels.lanes, kernels.scratch_bytes(given.call));
}

// Returns the totals in the schema's order.
inline PyObject* run_rows(const Kernels& all, PyObject* dict) {
  RowArguments given(dict);
  const RowKernels& kernels = given.among(all);
  given.read_state(kernels.state_bytes(given.call));
  if (PyErr_Occurred()) return nullptr;

  void* scratch;
  if (posix_memalign(&scratch, kAlignment, kernels.scratch_bytes(given.call))) return PyErr_NoMemory();
  PyThreadState* thread = PyEval_SaveThread();
  const Totals totals = kernels.run(given.call, scratch);
  free(scratch);
  PyEval_RestoreThread(thread);
#define FORMAT(name) "d"
#define VALUE(name) , totals.name
  return Py_BuildValue(EACH_TOTAL(FORMAT) EACH_TOTAL(VALUE));
#undef FORMAT
#undef VALUE
}

}  // namespace xent
