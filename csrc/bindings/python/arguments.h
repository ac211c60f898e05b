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

std::int64_t read_count(py::handle value, const char* name);
int read_int(py::handle value, const char* name);
bool read_flag(py::handle value);
// Seconds, or None.
std::optional<std::chrono::milliseconds> read_timeout(py::handle value);
ReduceOp read_op(py::handle op);
Reduction read_reduction(py::handle op, py::handle factor, py::handle compression = Py_None);
DataType type_named(std::string_view name);
Collective collective_named(const std::string& name);

}  // namespace accl::python
