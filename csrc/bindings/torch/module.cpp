#include "module.h"

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "backend.h"
#include "callback_pool.h"
#include "ctrl_c.h"
#include "gradient_group.h"
#include "lazy_views.h"

namespace accl::torch_adapter {

UniqueId parse_id(const std::string& bytes) {
  UniqueId id;
  if (bytes.size() != id.bytes.size()) throw_backend_error("the store held a damaged group id");
  std::ranges::copy(std::as_bytes(std::span(bytes)), id.bytes.begin());
  return id;
}

// Torch shuts a backend down without the GIL.
std::string current_python_failure() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("accl._leaving").attr("current_failure")().cast<std::string>();
}

namespace {

using std::chrono::milliseconds;

// Calls `while_joining` about every 50 ms until all ranks have joined.
c10::intrusive_ptr<Backend> join(const std::string& id, int rank, int size,
                                 const py::function& while_joining, const std::string& name,
                                 milliseconds timeout, const std::string& machine, bool like_gloo,
                                 std::vector<int> global_ranks, bool outlives_failure) {
  GroupConfig config{.name = name,
                     .timeout = timeout,
                     .interrupt = ctrl_c_check(),
                     .current_failure = current_python_failure,
                     .machine = machine,
                     .like_gloo = like_gloo};
  if (outlives_failure && config.cuda_failure == CudaFailure::kEndProcess) {
    config.cuda_failure = CudaFailure::kRaiseInWait;
  }
  // The core keeps its Config, so the callback is lent to it for this call only.
  const auto lent = std::make_shared<py::handle>(while_joining);
  Config core = config.for_core();
  core.global_ranks = std::move(global_ranks);
  core.interrupt = [check = config.interrupt, borrowed = std::weak_ptr(lent)] {
    check();
    if (const auto callback = borrowed.lock()) {
      const py::gil_scoped_acquire gil;
      (*callback)();  // Python code, so during start-up all signal handlers run.
    }
  };
  const py::gil_scoped_release no_gil;
  return with_torch_errors([&] {
    Communicator communicator(parse_id(id), rank, size, std::move(core));
    return c10::make_intrusive<Backend>(std::move(communicator), std::move(config));
  });
}

c10::intrusive_ptr<Backend> make_reconfigurable(c10::intrusive_ptr<c10d::Store> store, int rank,
                                                int size, std::string name, std::string handle,
                                                milliseconds timeout, bool like_gloo) {
  return c10::make_intrusive<Backend>(
      rank, size, timeout, like_gloo,
      Backend::Reconfigurable{std::move(store), std::move(name), std::move(handle)});
}

void close_all(const std::string& failure) {
  const py::gil_scoped_release no_gil;
  const auto stop_callbacks = [] {
    stop_abort_hooks();
    CallbackPool::instance().stop(std::chrono::seconds(5));
  };
  try {
    with_torch_errors([&] { Group::close_all(failure); });
  } catch (const std::exception&) {
    stop_callbacks();
    throw;
  }
  stop_callbacks();
}

c10::intrusive_ptr<c10d::ProcessGroup> gradient_group(c10::intrusive_ptr<c10d::ProcessGroup> group,
                                                      Compression compression) {
  return c10::make_intrusive<GradientGroup>(std::move(group), compression);
}

std::uint64_t register_buffer(Backend& backend, std::uintptr_t address, std::size_t bytes,
                              int device) {
  const Buffer buffer{reinterpret_cast<void*>(address), bytes, DataType::kUInt8, device};
  return with_torch_errors([&] { return backend.communicator().register_buffer(buffer); });
}

void deregister_buffer(Backend& backend, std::uint64_t id) {
  with_torch_errors([&] { backend.communicator().deregister_buffer(id); });
}

void translate_blame(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const BlamingError& error) {
    const py::object kind = py::module_::import("torch.distributed").attr("DistBackendError");
    const py::object raised =
        kind(py::bytes(error.what_without_backtrace()).attr("decode")("utf-8", "replace"));
    raised.attr("ranks") =
        py::tuple(py::cast(std::vector(error.ranks().begin(), error.ranks().end())));
    const std::span<const int> global_ranks = error.cause().global_ranks();
    raised.attr("global_ranks") =
        py::tuple(py::cast(std::vector(global_ranks.begin(), global_ranks.end())));
    PyErr_SetObject(kind.ptr(), raised.ptr());
  }
}

void define_module(py::module_& module) {
  py::register_exception_translator(translate_blame);
  pass_lazy_views_through();
  using Options = Backend::Options;
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
      .def(py::init([] { return c10::make_intrusive<Options>(); }))
      .def_readwrite("global_ranks_in_group", &Options::global_ranks_in_group)
      .def("__copy__", [](const Options& self) { return c10::make_intrusive<Options>(self); })
      .def("__deepcopy__", [](const Options& self, const py::dict& /*memo*/) {
        return c10::make_intrusive<Options>(self);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::options)
      // For accl._core. It is good until the backend ends or is reconfigured.
      .def("_core_handle",
           [](Backend& self) { return py::capsule(&self.communicator(), "accl.Communicator"); })
      .def("shrink_to_survivors", &Backend::shrink_to_survivors,
           py::call_guard<py::gil_scoped_release>())
      .def("shrink_like", &Backend::shrink_like, py::call_guard<py::gil_scoped_release>())
      .def("background", &Backend::background, py::call_guard<py::gil_scoped_release>())
      .def("all_to_all_counted", &Backend::all_to_all_counted,
           py::call_guard<py::gil_scoped_release>())
      .def("ranks_at_fault", [](Backend& self) { return self.communicator().ranks_at_fault(); })
      .def("parent_ranks",
           [](Backend& self) {
             const std::span<const int> ranks = self.communicator().parent_ranks();
             return std::vector(ranks.begin(), ranks.end());
           })
      // Only the newest releases of torch give every backend these.
      .def("register_abort_hook", &Backend::registerAbortHook, py::arg("hook_id"), py::arg("hook"))
      .def("unregister_abort_hook", &Backend::unregisterAbortHook, py::arg("hook_id"))
      // These are what torch's NCCL backend offers.
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout, py::arg("timeout"))
      // To torch.cuda.MemPool, None means plain CUDA memory. ACCL can register any of that.
      .def_property_readonly("mem_allocator", [](const Backend&) { return py::none(); })
      .def(
          "register_mem_pool",
          [](const c10::intrusive_ptr<Backend>& self, const py::object& pool, bool symmetric) {
            if (symmetric) throw_backend_error("symmetric memory needs NCCL; pass symm=False");
            self->memory().attr("register")(self, pool);
          },
          py::arg("pool"), py::arg("symm") = false)
      .def(
          "deregister_mem_pool",
          [](const c10::intrusive_ptr<Backend>& self, const py::object& pool) {
            self->memory().attr("deregister")(self, pool);
          },
          py::arg("pool"))
      .def("_register_buffer", register_buffer, py::call_guard<py::gil_scoped_release>())
      .def("_deregister_buffer", deregister_buffer, py::call_guard<py::gil_scoped_release>())
      // With `device_id=`, new_group calls this on the ranks that it leaves out, because NCCL
      // needs them to take part. Here the members meet through the store, without them.
      .def("perform_nocolor_split", [](const Backend&, const py::object& /*device*/) {});

  module.def("join", join, py::arg("id"), py::arg("rank"), py::arg("size"),
             py::arg("while_joining"), py::arg("name"), py::arg("timeout"), py::arg("machine"),
             py::arg("like_gloo"), py::arg("global_ranks"), py::arg("outlives_failure"));
  module.def("make_reconfigurable", make_reconfigurable);
  module.def("close_all", close_all);
  define_growth(module);

  py::enum_<Compression>(module, "Compression", py::module_local())
      .value("none", Compression::kNone)
      .value("fp16", Compression::kFloat16)
      .value("bf16", Compression::kBFloat16)
      .value("int8", Compression::kInt8);
  // `feedback` is from accl.ErrorFeedback._core_handle().
  module.def("ask_for_compression", [](Compression compression, const py::object& feedback) {
    using Shared = std::shared_ptr<ErrorFeedback>;
    ask_for_compression(
        compression, feedback.is_none() ? Shared() : *py::capsule(feedback).get_pointer<Shared>());
  });
  module.def("gradient_group", gradient_group);
}

}  // namespace
}  // namespace accl::torch_adapter

PYBIND11_MODULE(accl_torch_adapter, module) { accl::torch_adapter::define_module(module); }
