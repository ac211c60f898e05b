// Makes backends with more ranks: for a group's members, and for its newcomers.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "backend.h"
#include "ctrl_c.h"
#include "module.h"

namespace accl::torch_adapter {
namespace {

using std::chrono::milliseconds;

std::optional<UniqueId> parse_optional_id(const std::optional<std::string>& bytes) {
  return bytes ? std::optional(parse_id(*bytes)) : std::nullopt;
}

c10::intrusive_ptr<Backend> wrap_grown(Communicator communicator, GroupConfig config) {
  config.name = communicator.name();
  return c10::make_intrusive<Backend>(std::move(communicator), std::move(config));
}

int count_newcomers(Backend& backend, const std::optional<std::string>& id) {
  return with_torch_errors([&] {
    return backend.communicator().count_newcomers(parse_optional_id(id),
                                                  backend.options()->timeout);
  });
}

c10::intrusive_ptr<Backend> grow(Backend& backend, int count, const std::optional<std::string>& id,
                                 std::optional<milliseconds> wait, milliseconds patience) {
  GroupConfig config = backend.config();
  config.name.clear();
  config.timeout = backend.options()->timeout;
  return with_torch_errors([&] {
    const GrowOptions options{
        .wait = wait, .patience = patience, .timeout = config.timeout, .config = config.for_core()};
    return wrap_grown(backend.communicator().grow(count, parse_optional_id(id), options), config);
  });
}

// Calls `while_waiting` about every 20 ms until this rank is admitted. Raises ConnectionError if
// another id, or a later try, may serve.
c10::intrusive_ptr<Backend> join_as_newcomer(const std::string& id,
                                             const py::function& while_waiting, milliseconds wait,
                                             milliseconds timeout, const std::string& machine,
                                             bool like_gloo) {
  const GroupConfig config{.timeout = timeout,
                           .interrupt = ctrl_c_check(),
                           .current_failure = current_python_failure,
                           .machine = machine,
                           .like_gloo = like_gloo};
  const JoinOptions options{.wait = wait,
                            .while_waiting =
                                [&] {
                                  const py::gil_scoped_acquire gil;
                                  while_waiting();
                                },
                            .config = config.for_core()};
  try {
    const py::gil_scoped_release no_gil;
    return wrap_grown(Communicator::join(parse_id(id), options), config);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kPeerLost) throw BlamingError(error);
    PyErr_Format(PyExc_ConnectionError, "%s", error.what());
    throw py::error_already_set();
  }
}

}  // namespace

void define_growth(py::module_& module) {
  module.def("count_newcomers", count_newcomers, py::call_guard<py::gil_scoped_release>());
  module.def("grow", grow, py::call_guard<py::gil_scoped_release>());
  module.def("join_as_newcomer", join_as_newcomer);
  module.def("is_like_gloo", [](const Backend& backend) { return backend.config().like_gloo; });
  module.def("global_ranks", [](Backend& backend) {
    const std::span<const int> ranks = backend.communicator().global_ranks();
    return std::vector(ranks.begin(), ranks.end());
  });
}

}  // namespace accl::torch_adapter
