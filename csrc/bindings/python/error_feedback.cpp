#include "accl/error_feedback.h"

#include <pybind11/numpy.h>

#include <cstdint>
#include <memory>
#include <string>

#include "arguments.h"
#include "bind.h"

namespace accl::python {

std::shared_ptr<ErrorFeedback> read_feedback(py::handle feedback) {
  if (feedback.is_none()) return nullptr;
  if (!py::isinstance<ErrorFeedback>(feedback)) {
    refuse(std::string("feedback must be an accl.ErrorFeedback, not ") +
           Py_TYPE(feedback.ptr())->tp_name);
  }
  return feedback.cast<std::shared_ptr<ErrorFeedback>>();
}

void bind_error_feedback(py::module_& module) {
  using Shared = std::shared_ptr<ErrorFeedback>;
  py::class_<ErrorFeedback, Shared>(
      module, "ErrorFeedback",
      "What one repeated, compressed reduction of `count` elements has lost, for its next call.")
      .def(py::init([](std::int64_t count) {
             if (count < 0) refuse("count must not be negative, but is " + std::to_string(count));
             return std::make_shared<ErrorFeedback>(count);
           }),
           py::arg("count"))
      .def_property_readonly(
          "values",
          [](const py::object& self) {
            const std::span<float> values = self.cast<ErrorFeedback&>().values();
            return py::array_t<float>(std::ssize(values), values.data(), self);
          },
          "A view, to save or restore while no call that uses it is pending.")
      // For the torch adapter, which may be built with another pybind11.
      .def("_core_handle", [](const Shared& self) {
        return py::capsule(new Shared(self), [](void* held) { delete static_cast<Shared*>(held); });
      });
}

}  // namespace accl::python
