#pragma once

#include <pybind11/pybind11.h>

namespace accl::python {

class Group;

void bind_calls(pybind11::class_<Group>& type);
void bind_dlpack(pybind11::module_& module);
void bind_explain(pybind11::module_& module);
void bind_diagnosis(pybind11::module_& module);
void bind_monitor(pybind11::module_& module);
void bind_tuning(pybind11::module_& module);

}  // namespace accl::python
