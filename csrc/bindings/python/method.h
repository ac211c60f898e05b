#pragma once

#include <pybind11/pybind11.h>

#include <span>
#include <string>
#include <vector>

#include "accl/error.h"

// Methods that Python calls directly. pybind11's dispatch would add a quarter to a 1 KiB
// all_reduce, and its TypeError for a wrong keyword would leave the other ranks waiting.
namespace accl::python {

namespace py = pybind11;

struct Parameter {
  const char* name;
  py::object fallback;  // Null if the argument is required.
};

class Method {
 public:
  using Entry = PyObject* (*)(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                              PyObject* keywords);

  // Adds the method to `type`. The object must then never be destroyed.
  Method(py::handle type, const char* name, const char* doc, std::vector<Parameter> positional,
         const std::vector<Parameter>& keyword_only, Entry entry);

  // Fills `values`, which starts null, with each parameter's value. Throws kInvalidArgument.
  void read(PyObject* const* arguments, Py_ssize_t positional, PyObject* keywords,
            std::span<py::handle> values) const;
  py::dict by_name(std::span<const py::handle> values) const;
  const char* name() const { return definition_.ml_name; }

 private:
  std::size_t index_of(PyObject* keyword) const;

  std::vector<Parameter> parameters_;
  std::size_t most_positional_;
  std::vector<py::object> names_;  // Interned, as the keywords in a caller's code are.
  std::string doc_;
  PyMethodDef definition_{};
};

// Sets Python's error to the accl.Error that stands for `error`.
void set_error(const Error& error);

// Runs `body`, and reports as a C function must: with a new reference, or null and an error.
template <typename Body>
PyObject* call_from_python(Body body) {
  try {
    try {
      return body().release().ptr();
    } catch (const Error& error) {
      set_error(error);
    }
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace accl::python
