#include "accl/diagnosis.h"

#include <optional>

#include "base/settings.h"
#include "runtime/comm/comm_impl.h"
#include "runtime/comm/join.h"
#include "runtime/device/peer_setup.h"
#include "transport/network/network.h"
#include "transport/socket/openssl.h"

namespace accl {
namespace {

std::vector<std::pair<std::string, std::string>> in_words(
    const std::vector<transport::Interface>& interfaces) {
  std::vector<std::pair<std::string, std::string>> words;
  words.reserve(interfaces.size());
  for (const transport::Interface& one : interfaces)
    words.emplace_back(one.name, one.address.text());
  return words;
}

}  // namespace

HostInfo host_info() {
  check_settings();
  const runtime::PeerInfo own = runtime::PeerInfo::of_this_thread();
  HostInfo info{.name = own.host_name,
                .host = own.host,
                .machine = own.machine,
                .protocol = transport::kProtocolVersion,
                .shared_settings = shared_settings(),
                .working_interfaces = in_words(transport::working_interfaces()),
                .usable_interfaces = in_words(transport::InterfaceFilter().usable())};
  try {
    info.openssl = transport::openssl::library().OpenSSL_version(0);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): listening says why.
  }
  try {
    transport::Poller poller;
    transport::Network network(poller, 1, Token::random(), [](transport::PeerId) {
      return std::optional<transport::Contact>();
    });
    if (!info.usable_interfaces.empty()) network.listen(transport::Reach::kLoopback);
    info.transport = network.describe();
    info.no_rdma = network.contact().no_rdma;
  } catch (const Error& error) {
    info.no_network = error.what();
  }
  return info;
}

std::vector<int> check_peer_access(const UniqueId& id, int rank, int size, int device,
                                   const Config& config) {
  const std::unique_ptr<runtime::CommImpl> joined = runtime::join(id, rank, size, config);
  runtime::CommImpl& comm = *joined;
  const plan::Topology topology = comm.attached_topology(device);
  std::vector<int> linked;
  for (const int other : comm.members().local_ranks()) {
    if (other != rank && topology.linked(rank, other)) linked.push_back(other);
  }
  return linked;
}

}  // namespace accl
