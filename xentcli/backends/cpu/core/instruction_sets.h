// Which builds of the kernels this processor runs, and the choice between them.
#pragma once
#include <Python.h>

#include "calls.h"

namespace xent {

struct InstructionSets {
  const char* names[3];  // the best first
  const Kernels* builds[3];
  size_t count = 0;

  void add(const char* name, const Kernels& build) { names[count] = name, builds[count++] = &build; }

  InstructionSets() {
#if defined(XENT_X86)
    // Every processor with AVX2 and FMA has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      add("avx512", kernels_avx512);
    if (avx2) add("avx2", kernels_avx2);
#endif
    add("baseline", kernels_baseline);
  }
};

inline const InstructionSets& usable() {
  static const InstructionSets sets;
  return sets;
}

inline PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(usable().count);
  for (size_t i = 0; names && i < usable().count; i++) PyTuple_SetItem(names, i, PyUnicode_FromString(usable().names[i]));
  return names;
}

// A module function whose arguments are a build's place in `instruction_sets()`, and what `run` takes.
template <PyObject* (*run)(const Kernels&, PyObject*), PyTypeObject* type>
PyObject* on_build(PyObject*, PyObject* arguments) {
  Py_ssize_t place;
  PyObject* call;
  if (!PyArg_ParseTuple(arguments, "nO!", &place, type, &call)) return nullptr;
  return run(*usable().builds[size_t(place) < usable().count ? place : 0], call);
}

}  // namespace xent
