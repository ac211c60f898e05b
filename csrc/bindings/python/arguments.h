#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "accl/types.h"

// Arguments arrive as bare handles and are read here, not by pybind11: its TypeError would leave
// the call before the other ranks could be told. Everything here throws kInvalidArgument.
namespace accl::python {

namespace py = pybind11;

[[noreturn]] void refuse(const std::string& reason);
// The message of the exception being handled. Ctrl-C, which is no fault of the arguments, goes on.
std::string current_reason();

std::int64_t read_count(py::handle value, const char* name);
int read_int(py::handle value, const char* name);
bool read_flag(py::handle value);
// Seconds, or None.
std::optional<std::chrono::milliseconds> read_timeout(py::handle value,
                                                      const char* role = "timeout");
// The same for a wait, where 0 only looks.
std::optional<std::chrono::milliseconds> read_limit(py::handle value);
int read_root(py::handle value, int size);
// A number of Python's or NumPy's, which no call can change in place.
bool is_scalar(py::handle value);
bool is_list(py::handle value);
ReduceOp read_op(py::handle op);
Reduction read_reduction(py::handle op, py::handle factor, py::handle compression = Py_None);
std::optional<DataType> find_type(std::string_view name);
DataType type_named(std::string_view name);
Collective collective_named(const std::string& name);

}  // namespace accl::python
