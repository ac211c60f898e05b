#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace accl::python {

namespace py = pybind11;

// Carries a signal handler's exception out through the core. The exception itself stays in the
// thread's Python state, so that the core never owns a Python object.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "interrupted by a signal"; }
};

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

// For Config::interrupt: runs Python's signal handlers, which only the main thread may.
inline void check_signals() {
  if (gettid() != getpid()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  if (raised) throw Interrupted();
}

}  // namespace accl::python
