// Surviving a fault in a mapped file.
#pragma once
#include <Python.h>

namespace xent {

// (address, size, list, name): guards a mapping for as long as the result lives. A fault adds the name to the list.
PyObject* guard_mapping(PyObject*, PyObject* arguments);
// Brings those lists up to date, which the handler itself may not do.
PyObject* note_faults(PyObject*, PyObject*);

}  // namespace xent
