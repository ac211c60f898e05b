#include "accl/rendezvous.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <span>

#include "arguments.h"
#include "bind.h"
#include "gil.h"
#include "signals.h"

namespace accl::python {

UniqueId read_id(py::handle bytes) {
  UniqueId id;
  if (!py::isinstance<py::bytes>(bytes) || py::len(bytes) != id.bytes.size()) {
    refuse("the id must be the bytes that accl.unique_id() returned");
  }
  const auto text = bytes.cast<std::string>();
  std::ranges::copy(std::as_bytes(std::span(text)), id.bytes.begin());
  return id;
}

namespace {

py::bytes id_to_bytes(const UniqueId& id) {
  return {reinterpret_cast<const char*>(id.bytes.data()), id.bytes.size()};
}

void decline_to_join(py::handle id_bytes, int rank, int size, const py::bytes& reason,
                     py::handle timeout) {
  const UniqueId id = read_id(id_bytes);
  const Error error(ErrorCode::kInvalidArgument, std::string(reason));
  Config config{.interrupt = interrupt_on_any_signal};
  config.timeout = read_timeout(timeout).value_or(config.timeout);
  without_gil([&] { decline(id, rank, size, error, config); });
}

}  // namespace

void bind_rendezvous(py::module_& module) {
  module.def("create_id", [] { return id_to_bytes(UniqueId::create()); });
  module.def("create_local_id",
             [](bool for_gloo) { return id_to_bytes(create_local_id(for_gloo)); });
  module.def("open_to_network",
             [](py::handle id) { return id_to_bytes(open_to_network(read_id(id))); });
  module.def("as_another_ranks",
             [](py::handle id) { return id_to_bytes(as_another_ranks(read_id(id))); });
  module.def("derive_id", [](const std::string& job, const std::string& host, std::uint16_t port) {
    return id_to_bytes(UniqueId::derive(job, host, port));
  });
  module.def("id_at", [](const std::string& address) { return id_to_bytes(id_at(address)); });
  module.def("decline", decline_to_join);
}

}  // namespace accl::python
