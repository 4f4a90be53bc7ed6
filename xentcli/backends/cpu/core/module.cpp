// The Python module: it chooses among the builds of the kernels, and lists its functions.
#include <iterator>

#include "exact_sums.h"
#include "faults.h"
#include "product/binding.h"
#include "rows/binding.h"
#include "update/binding.h"

namespace {
using namespace xent;

struct Build {
  const char* name;
  const Kernels& kernels;
};

// The best first. A processor that runs one also runs those after it.
const Build builds[] = {
#if defined(XENT_X86)
    {"avx512", kernels_avx512},
    {"avx2", kernels_avx2},
#endif
    {"baseline", kernels_baseline}};

const Build* best_build() {
#if defined(XENT_X86)
  // Every processor with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return builds + 2;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return builds + 1;
#endif
  return builds;
}

size_t usable_builds() { return std::end(builds) - best_build(); }

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(usable_builds());
  for (size_t i = 0; names && i < usable_builds(); i++) PyTuple_SetItem(names, i, PyUnicode_FromString(best_build()[i].name));
  return names;
}

// Wraps `function` for Python. The first argument is the index of a build in `instruction_sets()`.
template <PyObject* (*function)(const Kernels&, PyObject*), PyTypeObject* type>
PyObject* on_build(PyObject*, PyObject* arguments) {
  Py_ssize_t place;
  PyObject* call;
  if (!PyArg_ParseTuple(arguments, "nO!", &place, type, &call)) return nullptr;
  return function(best_build()[size_t(place) < usable_builds() ? place : 0].kernels, call);
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The builds that this processor runs, the best first."},
    {"row_sizes", on_build<row_sizes, &PyDict_Type>, METH_VARARGS, "The rows in a vector, and the bytes of scratch."},
    {"rows", on_build<run_rows, &PyDict_Type>, METH_VARARGS, "Run phases of a row job on a tile."},
    {"update", on_build<run_update, &PyTuple_Type>, METH_VARARGS, "Sum weighted terms of floats."},
    {"multiply", on_build<run_product, &PyTuple_Type>, METH_VARARGS, "Multiply two matrices."},
    {"apply_slope", on_build<run_slope, &PyTuple_Type>, METH_VARARGS, "Take a gradient back through a cap and a scale."},
    {"product_scratch_bytes", product_scratch_bytes, METH_NOARGS, "Bytes of scratch for a product, and more for a transposed left factor."},
    {"bfloat16_instructions", bfloat16_instructions, METH_NOARGS, "This processor's best: amx, avx512 or None."},
    {"sum_by_key", sum_by_key, METH_VARARGS, "Add counts and exact sums to a table."},
    {"guard_mapping", guard_mapping, METH_VARARGS, "Survive SIGBUS in a mapped file."},
    {"note_faults", note_faults, METH_NOARGS, "Tell the owners of guarded mappings of their faults."},
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&definition); }
