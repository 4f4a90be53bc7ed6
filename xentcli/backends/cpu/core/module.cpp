// The Python module: a row for each function, which a header of its own defines.
#include "exact_sums.h"
#include "faults.h"
#include "instruction_sets.h"
#include "product/binding.h"
#include "rows/binding.h"
#include "update/binding.h"

namespace {
using namespace xent;

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The builds that this processor runs, the best first."},
    {"row_sizes", on_build<row_sizes, &PyDict_Type>, METH_VARARGS, "Bytes of state for tiled rows, and of scratch."},
    {"rows", on_build<run_rows, &PyDict_Type>, METH_VARARGS, "Run steps of a row job on a tile."},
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
