#include "transport/rdma/context.h"

#include <algorithm>

#include "base/log.h"
#include "transport/rdma/connector.h"

namespace accl::transport::rdma {
namespace {

constexpr std::ptrdiff_t kRoomyLinks = 16;

}  // namespace

Context::Context(Poller& poller)
    : poller_(poller),
      ports_(find_ports(poller)),
      hook_(poller.before_sleep.emplace(poller.before_sleep.end(),
                                        [this] { return prepare_to_sleep(); })) {}

Context::~Context() { poller_.before_sleep.erase(hook_); }

void Context::prefer(const std::vector<std::string>& nics) {
  for (Port& port : ports_) port.rail.preferred = std::ranges::count(nics, port.rail.device) != 0;
}

std::vector<Rail> Context::advertise() {
  std::vector<Rail> rails;
  for (Port& port : ports_) {
    port.rail.fault = port.outage();
    try {
      if (port.uses_cm && port.rail.fault.empty() && port.rail.cm_port == 0) {
        if (!connection_manager_) connection_manager_.emplace(poller_);
        port.rail.cm_port = connection_manager_->listen(port);
      }
    } catch (const Error& error) {
      // RoCE still has the out-of-band exchange.
      if (port.rail.fabric == Fabric::kIwarp) port.rail.fault = error.what();
      log_info(concat(port.rail.name(), " ", error.what()));
    }
    rails.push_back(port.rail);
  }
  return rails;
}

std::uint32_t Context::packet_bytes() const {
  return std::ranges::count_if(connectors_, &Connector::has_greeted) < kRoomyLinks
             ? Opening::kMostCellBytes
             : Opening::kMostCellBytes / 8;
}

void Context::report(const std::string& lead, const std::string& detail) {
  reported_.insert(lead).second ? log_warning_once(lead + detail) : log_info(lead + detail);
}

bool Context::progress() {
  for (const Port& port : ports_) port.device->take_events();
  return connection_manager_ && connection_manager_->progress([&](std::unique_ptr<CmId>& cm_id,
                                                                  std::span<const std::byte> data) {
    for (Connector* connector : connectors_) {
      if (cm_id) connector->answer(cm_id, data);
    }
  });
}

bool Context::prepare_to_sleep() {
  bool news = progress();
  for (Connector* connector : connectors_) news |= connector->arm();
  return news;
}

}  // namespace accl::transport::rdma
