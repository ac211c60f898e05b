#pragma once

#include <torch/csrc/utils/pybind.h>

#include <string>

#include "accl/communicator.h"

// What the files that define the Python module share.
namespace accl::torch_adapter {

UniqueId parse_id(const std::string& bytes);
// For GroupConfig::current_failure.
std::string current_python_failure();

// In grow.cpp.
void define_growth(py::module_& module);

}  // namespace accl::torch_adapter
