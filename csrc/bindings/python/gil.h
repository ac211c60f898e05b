#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace accl::python {

namespace py = pybind11;

inline void take_gil(PyThreadState* state) {
  // Once the interpreter is exiting, Python ends a daemon thread here by unwinding its stack. That
  // would release Python objects without the GIL, so the thread sleeps until the exit instead.
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed) pause();
    }
  } trap;
  PyEval_RestoreThread(state);
  trap.armed = false;
}

template <typename Action>
void without_gil(Action&& action) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    action();
  } catch (...) {
    failure = std::current_exception();
  }
  take_gil(state);
  if (!failure) return;
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  std::rethrow_exception(failure);
}

}  // namespace accl::python
