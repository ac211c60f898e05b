#pragma once

#include <torch/csrc/utils/pybind.h>

namespace accl::torch_adapter {

// Adds to `module` what accl.torch needs from DDP's reducer, and torch does not offer to Python.
void define_reducer_functions(py::module_& module);

}  // namespace accl::torch_adapter
