// Turns the arguments that cpu/__init__.py passes into an UpdateCall, and runs it without the GIL.
#pragma once
#include "../buffers.h"
#include "call.h"

namespace xent {

inline PyObject* run_update(const Kernels& kernels, PyObject* arguments) {
  UpdateCall call{};
  PyObject *terms, *base, *earlier, *output;
  int real, relative, compensated, last, base_type, output_type;
  if (!PyArg_ParseTuple(arguments, "ipppdnO!(Oi)O(Oi)", &real, &relative, &compensated, &last, &call.divisor,
                        &call.count, &PyList_Type, &terms, &base, &base_type, &earlier, &output, &output_type))
    return nullptr;
  call.real = Type(real), call.relative = relative, call.compensated = compensated, call.last = last;
  call.term_count = PyList_Size(terms);
  if (call.term_count < 1 || call.term_count > kMostTerms)
    return PyErr_Format(PyExc_ValueError, "a call takes 1 to %zu terms", kMostTerms);

  Buffers buffers;
  for (size_t i = 0; i < call.term_count; i++) {
    Term& term = call.terms[i];
    PyObject* value;
    int type;
    if (!PyArg_ParseTuple(PyList_GetItem(terms, i), "(Oi)(dd)", &value, &type, &term.weight, &term.rest_of_weight))
      return nullptr;
    term.value = buffers.floats(value, type, call.count, false);
  }
  const size_t sums = call.count * (compensated ? 3 : 1);
  call.base = buffers.floats(base, base_type, call.count, false);
  call.earlier = buffers.floats(earlier, real, sums, false);
  call.output = last ? buffers.floats(output, output_type, call.count, true) : buffers.floats(output, real, sums, true);
  if (buffers.failed) return nullptr;

  PyThreadState* thread = PyEval_SaveThread();
  const UpdateCounts counts = kernels.update(call);
  PyEval_RestoreThread(thread);
  return Py_BuildValue("LLdd", counts.overflowed, counts.nans, counts.change, counts.lost_change);
}

}  // namespace xent
