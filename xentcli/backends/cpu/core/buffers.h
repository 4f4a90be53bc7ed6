// Gives the module's functions access to the memory of Python objects.
#pragma once
#include <Python.h>

#include "calls.h"

namespace xent {

// Holds the arguments' memory for the length of a call.
class Buffers {
  Py_buffer views[64];
  int held = 0;

 public:
  bool failed = false;

  template <class T = void>
  T* get(PyObject* object, size_t bytes, bool writable) {
    if (failed || object == Py_None) return nullptr;
    Py_buffer& view = views[held];
    if (PyObject_GetBuffer(object, &view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) return failed = true, nullptr;
    held++;
    if (size_t(view.len) == bytes) return static_cast<T*>(view.buf);
    PyErr_Format(PyExc_ValueError, "a buffer has %zd bytes in place of %zu", view.len, bytes);
    return failed = true, nullptr;
  }

  Array floats(PyObject* object, int type, size_t count, bool writable) {
    return {get(object, count * size_of(Type(type)), writable), Type(type)};
  }

  ~Buffers() {
    while (held) PyBuffer_Release(&views[--held]);
  }
};

}  // namespace xent
