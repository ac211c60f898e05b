#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/core/poller.h"
#include "transport/rdma/verbs.h"
#include "transport/socket/rail.h"

namespace accl::transport::rdma {

// An open RDMA device, with what one rank's queue pairs on it share.
class Device {
 public:
  // A context that is not `owned` is librdmacm's. Throws if the device does not answer.
  Device(Poller& poller, ibv_context* context, bool owned);

  std::string name() const { return context_->device->name; }
  ibv_context* context() const { return context_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  bool relaxes_ordering() const { return relaxes_ordering_; }
  // These two are made on first use, and throw if they cannot be.
  ibv_pd* domain();
  ibv_comp_channel* channel();

  // Reads the channel. A completion queue's context is a flag that says it is armed, which its
  // event clears.
  void take_events();

 private:
  static bool wants_relaxed_ordering();

  Poller& poller_;
  std::shared_ptr<ibv_context> context_;
  ibv_device_attr limits_{};
  bool relaxes_ordering_ = wants_relaxed_ordering();
  Owned<ibv_pd> domain_;
  Owned<ibv_comp_channel> channel_;
  std::optional<Socket> watch_;
};

// Our side of a rail.
struct Port {
  std::shared_ptr<Device> device;
  Rail rail;
  int gid_index = 0;
  bool needs_global_route = false;
  bool uses_cm = false;
  std::uint8_t timeout = 0;  // For an acknowledgement: 4 microseconds times 2 to this power.
  std::optional<std::uint8_t> traffic_class;
  std::uint8_t service_level = 0;
  std::uint16_t partition_index = 0;

  // Empty if it is up. Otherwise as "is down: check its cable...".
  std::string outage() const;
};

// The ports that are up and that the NCCL_IB_* settings allow. If there is none, it throws kSystem
// with what to say of the host, as "has no usable RDMA device (...)".
std::vector<Port> find_ports(Poller& poller);

}  // namespace accl::transport::rdma
