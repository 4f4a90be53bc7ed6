// Turns the arguments that cpu/products.py passes into a ProductCall, and runs it without the GIL.
#pragma once
#if defined(XENT_X86)
#include <cpuid.h>
#endif

#include "../buffers.h"
#include "call.h"

namespace xent {

// From None, or from an array, its type and shape, which of its rows are meant, and whether to transpose.
inline bool read_matrix(PyObject* given, Buffers& buffers, bool writable, Matrix& matrix) {
  if (given == Py_None) return true;
  PyObject *array, *picks;
  int type, transposed;
  size_t rows;
  if (!PyArg_ParseTuple(given, "Oi(nn)Op", &array, &type, &rows, &matrix.stored_columns, &picks, &transposed)) return false;
  matrix.array = buffers.floats(array, type, rows * matrix.stored_columns, writable);
  matrix.stored_rows = picks == Py_None ? rows : PyObject_Size(picks);
  matrix.picks = buffers.get<int64_t>(picks, matrix.stored_rows * sizeof(int64_t), false);
  matrix.transposed = transposed;
  if (buffers.failed) return false;
  for (size_t i = 0; matrix.picks && i < matrix.stored_rows; i++)
    if (size_t(matrix.picks[i]) >= rows) return PyErr_SetString(PyExc_ValueError, "a matrix has no such row"), false;
  return true;
}

inline bool shapes_fit(const ProductCall& call) {
  const size_t rows = call.out.rows(), columns = call.out.columns(), terms = call.left.columns();
  auto is = [](const Matrix& matrix, size_t rows, size_t columns) { return matrix.rows() == rows && matrix.columns() == columns; };
  return columns && terms && is(call.left, rows, terms) && is(call.right, terms, columns) &&
         size_of(call.out.array.type) >= 4 && !call.out.transposed &&
         (!call.left.transposed || call.left.array.type == call.out.array.type) &&
         (!call.bias.array.data || is(call.bias, 1, columns));
}

inline PyObject* run_product(const Kernels& kernels, PyObject* arguments) {
  ProductCall call{};
  PyObject *left, *right, *out, *bias, *scratch;
  int multiplication, is_gradient;
  if (!PyArg_ParseTuple(arguments, "ipddOOOOO", &multiplication, &is_gradient, &call.scale, &call.cap, &left, &right, &out,
                        &bias, &scratch))
    return nullptr;
  call.multiplication = Multiplication(multiplication), call.is_gradient = is_gradient;

  Buffers buffers;
  if (!read_matrix(left, buffers, false, call.left) || !read_matrix(right, buffers, false, call.right) ||
      !read_matrix(out, buffers, true, call.out) || !read_matrix(bias, buffers, false, call.bias))
    return nullptr;
  call.scratch = buffers.get(scratch, kProductScratchBytes + kPackedLeftBytes * call.left.transposed, true);
  if (buffers.failed) return nullptr;
  if (!shapes_fit(call)) return PyErr_Format(PyExc_ValueError, "the matrices of a product do not fit together");

  PyThreadState* thread = PyEval_SaveThread();
  kernels.product->multiply(call);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

inline PyObject* run_slope(const Kernels& kernels, PyObject* arguments) {
  SlopeCall call{};
  PyObject *gradient, *logits;
  int is_double;
  if (!PyArg_ParseTuple(arguments, "ddnpOO", &call.scale, &call.cap, &call.count, &is_double, &gradient, &logits)) return nullptr;
  Buffers buffers;
  const int type = int(is_double ? Type::float64 : Type::float32);
  call.gradient = buffers.floats(gradient, type, call.count, true), call.logits = buffers.floats(logits, type, call.count, false);
  if (buffers.failed) return nullptr;

  PyThreadState* thread = PyEval_SaveThread();
  kernels.product->apply_slope(call);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

inline PyObject* product_scratch_bytes(PyObject*, PyObject*) { return Py_BuildValue("nn", kProductScratchBytes, kPackedLeftBytes); }

inline PyObject* bfloat16_instructions(PyObject*, PyObject*) {
#if defined(XENT_X86)
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1) return PyUnicode_FromString("amx");
  if (__builtin_cpu_supports("avx512bf16")) return PyUnicode_FromString("avx512");
#endif
  Py_RETURN_NONE;
}

}  // namespace xent
