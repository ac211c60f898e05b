#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "backend.h"
#include "callback_pool.h"

namespace accl::torch_adapter {
namespace {

using std::chrono::milliseconds;

py::bytes create_id() {
  const UniqueId id = with_torch_errors(UniqueId::create);
  return {reinterpret_cast<const char*>(id.bytes.data()), id.bytes.size()};
}

UniqueId parse_id(const std::string& bytes) {
  UniqueId id;
  if (bytes.size() != id.bytes.size()) throw_backend_error("the store held a damaged group id");
  std::ranges::copy(std::as_bytes(std::span(bytes)), id.bytes.begin());
  return id;
}

// Lets Ctrl-C end a wait. Python runs signal handlers on its main thread alone, so no other
// thread need take the GIL.
std::function<void()> signal_check() {
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  return [ident = main_thread.attr("ident").cast<unsigned long>()] {
    if (PyThread_get_thread_ident() != ident || Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
}

// Calls `while_joining` about every 50 ms until all ranks have joined.
c10::intrusive_ptr<Backend> join(const std::string& id, int rank, int size,
                                 const py::function& while_joining, const std::string& name,
                                 milliseconds timeout, const std::string& machine, bool like_gloo) {
  GroupConfig config{.name = name,
                     .timeout = timeout,
                     .interrupt = signal_check(),
                     .machine = machine,
                     .like_gloo = like_gloo};
  // The core keeps its Config, so the callback is lent to it for this call only.
  const auto lent = std::make_shared<py::handle>(while_joining);
  Config core = config.for_core();
  core.interrupt = [check = config.interrupt, borrowed = std::weak_ptr(lent)] {
    check();
    if (const auto callback = borrowed.lock()) {
      const py::gil_scoped_acquire gil;
      (*callback)();
    }
  };
  const py::gil_scoped_release no_gil;
  return with_torch_errors([&] {
    Communicator communicator(parse_id(id), rank, size, std::move(core));
    return c10::make_intrusive<Backend>(std::move(communicator), std::move(config));
  });
}

void close_all(const std::optional<std::string>& failure) {
  const py::gil_scoped_release no_gil;
  const auto stop_callbacks = [] { CallbackPool::instance().stop(std::chrono::seconds(5)); };
  try {
    with_torch_errors([&] { Group::close_all(failure); });
  } catch (const std::exception&) {
    stop_callbacks();
    throw;
  }
  stop_callbacks();
}

void define_module(py::module_& module) {
  using Options = Backend::Options;
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
      .def(py::init([] { return c10::make_intrusive<Options>(); }))
      .def("__copy__", [](const Options& self) { return c10::make_intrusive<Options>(self); })
      .def("__deepcopy__", [](const Options& self, const py::dict& /*memo*/) {
        return c10::make_intrusive<Options>(self);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::options)
      // For accl._core. It is good for as long as the backend is.
      .def("_core_handle",
           [](Backend& self) { return py::capsule(&self.communicator(), "accl.Communicator"); })
      .def("_set_default_timeout", &Backend::setTimeout)
      // With `device_id=`, new_group calls this on the ranks that it leaves out, because NCCL
      // needs them to take part. Here the members meet through the store, without them.
      .def("perform_nocolor_split", [](const Backend&, const py::object& /*device*/) {});

  module.def("create_id", create_id);
  module.def("join", join, py::arg("id"), py::arg("rank"), py::arg("size"),
             py::arg("while_joining"), py::arg("name"), py::arg("timeout"), py::arg("machine"),
             py::arg("like_gloo"));
  module.def("close_all", close_all);
}

}  // namespace
}  // namespace accl::torch_adapter

PYBIND11_MODULE(accl_torch_adapter, module) { accl::torch_adapter::define_module(module); }
