#include "arguments.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "accl/error.h"

namespace accl::python {
namespace {

[[noreturn]] void refuse_value(const char* name, const std::string& wanted, py::handle value) {
  PyErr_Clear();
  refuse(std::string(name) + " must be " + wanted + ", not " + std::string(py::repr(value)));
}

template <typename Enum>
std::optional<Enum> find_named(std::string_view name, int count) {
  for (int i = 0; i < count; ++i) {
    if (name_of(static_cast<Enum>(i)) == name) return static_cast<Enum>(i);
  }
  return {};
}

template <typename Enum>
std::string list_names(int count) {
  std::string names;
  for (int i = 0; i < count; ++i) {
    names.append(i == 0 ? "" : ", ").append(name_of(static_cast<Enum>(i)));
  }
  return names;
}

std::int64_t read_integer(py::handle value, const char* name) {
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), PyExc_OverflowError);
  if (number == -1 && PyErr_Occurred() != nullptr) refuse_value(name, "a 64-bit integer", value);
  return number;
}

double read_real(py::handle value, const char* name) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) refuse_value(name, "a real number", value);
  return number;
}

Factor read_factor(py::handle value) {
  const char* name = "premul_sum's factor";
  const double real = read_real(value, name);
  if (std::abs(real) < 0x1p53 || !std::isfinite(real)) return real;
  // From here up a double skips whole numbers, and integer types need the very one.
  const py::int_ whole(py::reinterpret_borrow<py::object>(value));
  if (!whole.equal(value)) refuse_value(name, "whole if it is that large", value);
  return std::stold(py::str(py::handle(whole)).cast<std::string>());
}

template <typename Enum>
Enum read_named(py::handle value, const char* parameter, int count) {
  Py_ssize_t length = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &length)) {
    const std::string_view name(text, static_cast<std::size_t>(length));
    if (const auto found = find_named<Enum>(name, count)) return *found;
  }
  refuse_value(parameter, "one of " + list_names<Enum>(count), value);
}

}  // namespace

void refuse(const std::string& reason) { throw Error(ErrorCode::kInvalidArgument, reason); }

std::string current_reason() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return py::str(error.value());
  } catch (const std::exception& error) {
    return error.what();
  }
}

std::int64_t read_count(py::handle value, const char* name) {
  const std::int64_t count = read_integer(value, name);
  if (count < 0) refuse_value(name, "0 or more", value);
  return count;
}

int read_int(py::handle value, const char* name) {
  const std::int64_t number = read_integer(value, name);
  if (number < std::numeric_limits<int>::min() || number > std::numeric_limits<int>::max()) {
    refuse_value(name, "a 32-bit integer", value);
  }
  return static_cast<int>(number);
}

bool read_flag(py::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw py::error_already_set();
  return truth != 0;
}

std::optional<std::chrono::milliseconds> read_timeout(py::handle value, const char* role) {
  if (value.is_none()) return {};
  constexpr double kLongest = 1e9;  // Over 30 years, and still safe to add to a clock.
  const double seconds = read_real(value, role);
  if (!(seconds > 0)) refuse_value(role, "a number of seconds above 0", value);
  return std::chrono::milliseconds(std::llround(std::ceil(std::min(seconds, kLongest) * 1000)));
}

std::optional<std::chrono::milliseconds> read_limit(py::handle value) {
  if (value.is_none()) return {};
  const double seconds = read_real(value, "timeout");
  if (!(seconds >= 0)) refuse_value("timeout", "0 or more seconds", value);
  return seconds == 0 ? std::chrono::milliseconds(0) : read_timeout(value);
}

int read_root(py::handle value, int size) {
  const int root = read_int(value, "root");
  if (root < 0 || root >= size) {
    refuse("root " + std::to_string(root) + " is out of range for " + std::to_string(size) +
           " ranks");
  }
  return root;
}

bool is_scalar(py::handle value) {
  if (py::isinstance<py::array>(value)) return false;
  static py::handle numpy_scalar;  // The GIL guards it, and NumPy keeps it alive.
  if (!numpy_scalar) numpy_scalar = py::module_::import("numpy").attr("generic");
  PyObject* object = value.ptr();
  return PyFloat_Check(object) || PyLong_Check(object) || PyComplex_Check(object) ||
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(numpy_scalar.ptr()));
}

bool is_list(py::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

ReduceOp read_op(py::handle op) { return read_named<ReduceOp>(op, "op", kReduceOpCount); }

Reduction read_reduction(py::handle op, py::handle factor, py::handle compression) {
  Reduction reduction{read_op(op)};
  if (!compression.is_none()) {
    reduction.compression = read_named<Compression>(compression, "compression", kCompressionCount);
  }
  if (reduction.op != ReduceOp::kPremulSum) {
    if (!factor.is_none()) refuse("factor goes only with op=\"premul_sum\"");
    return reduction;
  }
  reduction.factor = read_factor(factor);
  return reduction;
}

Collective collective_named(const std::string& name) {
  if (const auto found = find_named<Collective>(name, kCollectiveCount)) return *found;
  refuse(name + " is not a collective");
}

std::optional<DataType> find_type(std::string_view name) {
  return find_named<DataType>(name, kDataTypeCount);
}

DataType type_named(std::string_view name) {
  if (const auto found = find_type(name)) return *found;
  refuse("the dtype is " + std::string(name) + ", but must be one of " +
         list_names<DataType>(kDataTypeCount));
}

}  // namespace accl::python
