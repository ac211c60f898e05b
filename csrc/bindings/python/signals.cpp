#include "signals.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <exception>
#include <utility>

namespace accl::python {
namespace {

namespace py = pybind11;

struct Interrupted : std::exception {
  const char* what() const noexcept override { return "interrupted by a signal"; }
};

bool handler_is_due = false;  // Only the main thread uses it.

// `signal` wraps this module in Python code, and an import may run some too.
py::handle signal_module() { return PyDict_GetItemString(PyImport_GetModuleDict(), "_signal"); }

py::object sigint_handler() { return signal_module().attr("getsignal")(SIGINT); }

// Not by raising the signal again, which an event loop's wake-up descriptor would count twice.
int run_due_handler(void* /*unused*/) {
  if (!std::exchange(handler_is_due, false)) return 0;
  try {
    const py::handle frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    const py::object handler = sigint_handler();
    if (PyCallable_Check(handler.ptr()) != 0) handler(SIGINT, frame ? frame : Py_None);
    return 0;
  } catch (py::error_already_set& error) {
    error.restore();
    return -1;
  }
}

// As PyErr_CheckSignals: returns -1 if it has set an exception.
int take_ctrl_c() {
  if (PyOS_InterruptOccurred() == 0) return 0;
  const bool is_own = !sigint_handler().is(signal_module().attr("default_int_handler"));
  if (is_own && !handler_is_due && Py_AddPendingCall(run_due_handler, nullptr) == 0) {
    handler_is_due = true;
    return 0;
  }
  handler_is_due = false;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

void interrupt_if(int (*raises)()) {
  if (syscall(SYS_gettid) != getpid()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_Occurred() != nullptr || raises() != 0;
  PyGILState_Release(state);
  if (raised) throw Interrupted();
}

}  // namespace

void check_ctrl_c() {
  if (take_ctrl_c() != 0) throw py::error_already_set();
}

void interrupt_on_ctrl_c() { interrupt_if(take_ctrl_c); }

void interrupt_on_any_signal() { interrupt_if(PyErr_CheckSignals); }

}  // namespace accl::python
