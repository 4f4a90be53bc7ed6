// The handler of SIGBUS. stores/io/faults.py says what it is for.
#pragma once
#include <Python.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>

namespace xent {
namespace {

// The handler reads these on any thread. All other code that touches them holds the GIL.
struct Guard {
  std::atomic<uint64_t> serial;  // 0 while it is free
  std::atomic<uintptr_t> start, size;
  std::atomic<bool> faulted;
  PyObject* note;  // a list, and what to append to it after a fault
};
constexpr size_t most_guards = 1 << 14;
Guard guards[most_guards];
std::atomic<size_t> used;
std::atomic<bool> installed;
uint64_t last_serial;
struct sigaction previous;

void on_bus_error(int number, siginfo_t* details, void*) {
  // A guard outlives its mapping by a moment, so the newest one that holds the address is the right one.
  Guard* found = nullptr;
  for (Guard* each = guards; each < guards + used; each++)
    if (each->serial > (found ? found->serial.load() : 0) && uintptr_t(details->si_addr) - each->start < each->size)
      found = each;
  if (found) {
    found->faulted = true;
    const int zeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap((void*)found->start.load(), found->size, PROT_READ | PROT_WRITE, zeros, -1, 0) != MAP_FAILED) return;
  }
  // The fault is not in a guarded mapping, so pass it to the previous handler.
  sigaction(number, &previous, nullptr);
  installed = false;
  raise(number);
}

void note_fault(Guard& guard) {
  if (guard.faulted.exchange(false)) PyList_Append(PyTuple_GetItem(guard.note, 0), PyTuple_GetItem(guard.note, 1));
}

void release(PyObject* capsule) {
  Guard& guard = *static_cast<Guard*>(PyCapsule_GetPointer(capsule, nullptr));
  note_fault(guard);
  guard.serial = 0;
  Py_DecRef(guard.note);
}

// (address, size, list, name): guards a mapping for as long as the result lives. A fault adds the name to the list.
PyObject* guard_mapping(PyObject*, PyObject* arguments) {
  unsigned long long start, size;
  PyObject *faults, *name;
  if (!PyArg_ParseTuple(arguments, "KKO!U", &start, &size, &PyList_Type, &faults, &name)) return nullptr;
  if (!installed.exchange(true)) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error, action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous);
  }
  PyObject* note = PyTuple_Pack(2, faults, name);
  if (!note) return nullptr;
  size_t place = 0;
  while (place < most_guards && guards[place].serial) place++;
  PyObject* capsule = place < most_guards ? PyCapsule_New(guards + place, nullptr, release)
                                          : PyErr_Format(PyExc_ValueError, "too many mappings");
  if (!capsule) return Py_DecRef(note), nullptr;
  Guard& guard = guards[place];
  guard.start = start, guard.size = size, guard.note = note, guard.serial = ++last_serial;
  if (place == used) used++;
  return capsule;
}

// Appends the names of faulted mappings to their lists, which a signal handler may not do.
PyObject* note_faults(PyObject*, PyObject*) {
  for (size_t place = 0; place < used; place++)
    if (guards[place].faulted) note_fault(guards[place]);
  Py_RETURN_NONE;
}

}  // namespace
}  // namespace xent
