#include <pybind11/pybind11.h>

#include "accl/error.h"
#include "accl/info.h"

namespace py = pybind11;

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const accl::Error& error) {
      const py::tuple classes = py::module_::import("accl.errors").attr("BY_CODE");
      py::set_error(classes[static_cast<std::size_t>(error.code())], error.what());
    }
  });
  module.def("setting", &accl::setting, py::arg("name"));
}
