// The Python module. It picks the instruction set, checks buffer sizes, and releases the GIL.
#include <Python.h>

#include <cstdlib>

#include "buffers.h"
#include "calls.h"
#include "update_binding.h"

namespace {
using namespace xent;

constexpr size_t kAlignment = 64;  // of the widest vector

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};
InstructionSet usable[3];  // the best first
size_t usable_count;

void find_instruction_sets() {
  usable_count = 0;
#if defined(XENT_X86)
  // Every processor with AVX2 and FMA has F16C.
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    usable[usable_count++] = {"avx512", &kernels_avx512};
  if (avx2) usable[usable_count++] = {"avx2", &kernels_avx2};
#endif
  usable[usable_count++] = {"baseline", &kernels_baseline};
}

const Kernels& kernels_at(size_t index) { return *usable[index < usable_count ? index : 0].kernels; }

PyObject* to_tuple(const Totals& t) {
  return Py_BuildValue("ddddddddddd", t.value_sum, t.dense_weight_sum, t.nll_sum, t.other_nll_sum, t.matches,
                       t.ignored, t.nonfinite, t.unnormalised, t.overflowed, t.nonzero, t.rounded_away);
}

// The tuple that cpu/__init__.py makes of a RowMath.
bool parse_math(PyObject* tuple, RowCall& call, PyObject*& class_weights) {
  int op, real, strided, log, from_probs;
  long long classes;
  if (!PyArg_ParseTuple(tuple, "iipppLdddddO", &op, &real, &strided, &log, &from_probs, &classes, &call.temperature,
                        &call.softcap, &call.smoothing, &call.z_loss, &call.gradient_scale, &class_weights))
    return false;
  call.op = RowOp(op), call.real = Type(real), call.classes = classes;
  call.strided = strided, call.log = log, call.from_probs = from_probs;
  return true;
}

PyObject* sizes(PyObject*, PyObject* args) {
  RowCall call{};
  PyObject *math, *class_weights;
  Py_ssize_t set;
  if (!PyArg_ParseTuple(args, "nOnnnp", &set, &math, &call.outer, &call.width, &call.top_k, &call.dense) ||
      !parse_math(math, call, class_weights))
    return nullptr;
  call.inner = 1;
  return Py_BuildValue("nn", kernels_at(set).state_bytes(call) + kAlignment, kernels_at(set).scratch_bytes(call));
}

PyObject* rows(PyObject*, PyObject* args) {
  RowCall call{};
  PyObject *math, *class_weights, *labels, *weights, *values, *predicted, *other_predicted, *top_logits, *top_indices,
      *logits, *other, *output, *state;
  Py_ssize_t set;
  int logits_type, other_type, output_type;
  if (!PyArg_ParseTuple(args, "niO(nnOOOOOnOO)(nnOiOiOi)dO", &set, &call.steps, &math, &call.outer, &call.inner,
                        &labels, &weights, &values, &predicted, &other_predicted, &call.top_k, &top_logits,
                        &top_indices, &call.start, &call.width, &logits, &logits_type, &other, &other_type, &output,
                        &output_type, &call.label_tolerance, &state) ||
      !parse_math(math, call, class_weights))
    return nullptr;
  const Kernels& kernels = kernels_at(set);
  const size_t count = call.outer * call.inner, real = size_of(call.real);
  Buffers buffers;
  call.class_weights = buffers.get(class_weights, call.classes * real, false);
  call.labels = buffers.get<int64_t>(labels, count * 8, false);
  call.dense = !call.labels;
  call.weights = buffers.get<double>(weights, count * 8, false);
  call.values = buffers.get(values, count * real, true);
  call.predicted = buffers.get<int32_t>(predicted, count * 4, true);
  call.other_predicted = buffers.get<int32_t>(other_predicted, count * 4, true);
  call.top_logits = buffers.get(top_logits, count * call.top_k * real, true);
  call.top_indices = buffers.get<int32_t>(top_indices, count * call.top_k * 4, true);
  call.logits = buffers.floats(logits, logits_type, count * call.width, false);
  call.other = buffers.floats(other, other_type, count * call.width, false);
  call.output = buffers.floats(output, output_type, count * call.width, true);
  if (char* unaligned = buffers.get<char>(state, kernels.state_bytes(call) + kAlignment, true))
    call.state = unaligned + -reinterpret_cast<uintptr_t>(unaligned) % kAlignment;
  if (buffers.failed) return nullptr;

  void* scratch;
  if (posix_memalign(&scratch, kAlignment, kernels.scratch_bytes(call))) return PyErr_NoMemory();
  PyThreadState* thread = PyEval_SaveThread();
  Totals totals = kernels.rows(call, scratch);
  free(scratch);
  PyEval_RestoreThread(thread);
  return to_tuple(totals);
}

PyObject* update(PyObject*, PyObject* args) {
  Py_ssize_t set;
  PyObject* call;
  return PyArg_ParseTuple(args, "nO!", &set, &PyTuple_Type, &call) ? run_update(kernels_at(set), call) : nullptr;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(usable_count);
  for (size_t i = 0; names && i < usable_count; i++) PyTuple_SetItem(names, i, PyUnicode_FromString(usable[i].name));
  return names;
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The builds that this processor runs, the best first."},
    {"sizes", sizes, METH_VARARGS, "Bytes of state for tiled rows, and of scratch for a call."},
    {"rows", rows, METH_VARARGS, "Run steps of a row operation on a tile."},
    {"update", update, METH_VARARGS, "Sum weighted terms of floats."},
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__core() {
  find_instruction_sets();
  return PyModule_Create(&definition);
}
