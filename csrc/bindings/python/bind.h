#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "accl/communicator.h"

namespace accl::python {

class Group;

// For names from the system or from a C program, which need not be UTF-8.
inline pybind11::object lenient_text(const std::string& bytes) {
  return pybind11::bytes(bytes).attr("decode")("utf-8", "backslashreplace");
}

UniqueId read_id(pybind11::handle bytes);
// Null for None.
std::shared_ptr<ErrorFeedback> read_feedback(pybind11::handle feedback);

void bind_collectives(pybind11::class_<Group>& type);
void bind_exchange(pybind11::class_<Group>& type);
void bind_scans(pybind11::class_<Group>& type);
void bind_transfers(pybind11::class_<Group>& type);
void bind_work(pybind11::module_& module);
void bind_call_sites(pybind11::module_& module);
void bind_dlpack(pybind11::module_& module);
void bind_error_feedback(pybind11::module_& module);
void bind_explain(pybind11::module_& module);
void bind_diagnosis(pybind11::module_& module);
void bind_monitor(pybind11::module_& module);
void bind_rendezvous(pybind11::module_& module);
void bind_tuning(pybind11::module_& module);

}  // namespace accl::python
