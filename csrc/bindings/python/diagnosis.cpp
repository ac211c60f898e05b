#include "accl/diagnosis.h"

#include <pybind11/pybind11.h>

#include "arguments.h"
#include "bind.h"
#include "gil.h"
#include "signals.h"

namespace accl::python {
namespace {

py::list interface_rows(const std::vector<std::pair<std::string, std::string>>& interfaces) {
  py::list rows;
  for (const auto& [name, address] : interfaces)
    rows.append(py::make_tuple(lenient_text(name), address));
  return rows;
}

py::dict describe_host() {
  using py::literals::operator""_a;
  const HostInfo info = host_info();
  return py::dict(
      "name"_a = lenient_text(info.name), "host"_a = info.host, "machine"_a = info.machine,
      "protocol"_a = info.protocol, "shared_settings"_a = lenient_text(info.shared_settings),
      "working_interfaces"_a = interface_rows(info.working_interfaces),
      "usable_interfaces"_a = interface_rows(info.usable_interfaces),
      "transport"_a = lenient_text(info.transport), "no_rdma"_a = lenient_text(info.no_rdma),
      "no_network"_a = lenient_text(info.no_network), "openssl"_a = info.openssl);
}

py::list find_peers(py::handle id_bytes, int rank, int size, int device, py::handle timeout) {
  const UniqueId id = read_id(id_bytes);
  Config config{.name = "peer access", .interrupt = interrupt_on_any_signal};
  config.timeout = read_timeout(timeout).value_or(config.timeout);
  std::vector<int> linked;
  without_gil([&] { linked = check_peer_access(id, rank, size, device, config); });
  py::list ranks;
  for (const int other : linked) ranks.append(other);
  return ranks;
}

}  // namespace

void bind_diagnosis(py::module_& module) {
  module.def("host_info", describe_host);
  module.def("check_peer_access", find_peers);
}

}  // namespace accl::python
