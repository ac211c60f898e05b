#include "transport/rdma/connection_manager.h"

#include <netinet/in.h>

#include <cerrno>

#include "base/error.h"
#include "base/settings.h"
#include "base/token.h"

namespace accl::transport::rdma {
namespace {

constexpr int kBacklog = 1024;
constexpr int kResolveMilliseconds = 2000;
// iWARP needs the TCP port too, which rdma_cm cannot tell is free when it picks one.
constexpr std::uint32_t kListenTries = 16;

Owned<rdma_event_channel> open_channel() {
  Owned<rdma_event_channel> channel(cm().create_event_channel());
  if (!channel) fail_errno("open /dev/infiniband/rdma_cm");
  return channel;
}

sockaddr* as_sockaddr(const Address& address, std::uint16_t port, sockaddr_storage& storage) {
  address.to_sockaddr(port, storage);
  return reinterpret_cast<sockaddr*>(&storage);
}

bool bind(rdma_cm_id* id, const Address& address, std::uint16_t port) {
  sockaddr_storage storage{};
  return cm().bind_addr(id, as_sockaddr(address, port, storage)) == 0;
}

}  // namespace

ConnectionManager::ConnectionManager(Poller& poller)
    : channel_(open_channel()), watch_(poller, watchable(channel_->fd)) {}

std::unique_ptr<CmId> ConnectionManager::make_cm_id() {
  rdma_cm_id* id = nullptr;
  if (cm().create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP) != 0) {
    fail_errno("create an rdma_cm id");
  }
  return std::make_unique<CmId>(id);
}

std::uint16_t ConnectionManager::listen(const Port& port) {
  const auto range =
      port.rail.fabric == Fabric::kIwarp ? port_range_setting("ACCL_PORT_RANGE") : std::nullopt;
  // Groups meet on the range's lowest port.
  const std::uint32_t tries = range ? range->second - range->first : kListenTries;
  const auto start = static_cast<std::uint16_t>(Token::random().words[0]);
  int error = EADDRINUSE;
  for (std::uint32_t tried = 0; tried < tries && error == EADDRINUSE; ++tried) {
    const std::uint16_t wanted = range ? range->first + 1 + ((start + tried) % tries) : 0;
    std::unique_ptr<CmId> cm_id = make_cm_id();
    if (bind(cm_id->id(), port.rail.address, wanted) && cm().listen(cm_id->id(), kBacklog) == 0) {
      return ntohs(cm().get_src_port(listeners_.emplace_back(std::move(cm_id))->id()));
    }
    error = errno;
  }
  fail(ErrorCode::kSystem, "cannot listen with rdma_cm: ", errno_text(error),
       range ? "; allow two ports of ACCL_PORT_RANGE for each rank on a host" : "");
}

std::unique_ptr<CmId> ConnectionManager::call(const Port& from, const Rail& to) {
  std::unique_ptr<CmId> cm_id = make_cm_id();
  sockaddr_storage source{};
  sockaddr_storage target{};
  if (cm().resolve_addr(cm_id->id(), as_sockaddr(from.rail.address, 0, source),
                        as_sockaddr(to.address, to.cm_port, target), kResolveMilliseconds) != 0) {
    fail_errno("resolve its address");
  }
  return cm_id;
}

bool ConnectionManager::progress(const Answer& answer) {
  if (!std::exchange(watch_.readable, false)) return false;
  bool moved = false;
  rdma_cm_event* event = nullptr;
  while (cm().get_cm_event(channel_.get(), &event) == 0) {
    moved = true;
    // An id cannot be destroyed while one of its events is unacknowledged.
    if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST) {
      static_cast<CmId*>(event->id->context)->events.push_back({event->event, event->status});
      cm().ack_cm_event(event);
      continue;
    }
    auto caller = std::make_unique<CmId>(event->id);
    const auto* first = static_cast<const std::byte*>(event->param.conn.private_data);
    const std::vector<std::byte> data(first, first + event->param.conn.private_data_len);
    cm().ack_cm_event(event);
    answer(caller, data);
    if (caller) cm().reject(caller->id(), nullptr, 0);
  }
  return moved;
}

bool leads_to(const Address& address, const Port& port) {
  const Owned<rdma_event_channel> channel = open_channel();
  rdma_cm_id* id = nullptr;
  if (cm().create_id(channel.get(), &id, nullptr, RDMA_PS_TCP) != 0) return false;
  const Owned<rdma_cm_id> owner(id);
  return bind(id, address, 0) && id->verbs == port.device->context() &&
         id->port_num == port.rail.port;
}

}  // namespace accl::transport::rdma
