#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "accl/communicator.h"
#include "accl/export.h"

// What start-up would find, for `accl doctor`.
namespace accl {

struct HostInfo {
  std::string name;
  std::uint64_t host = 0;     // Equal for ranks that count as one host.
  std::uint64_t machine = 0;  // Equal for ranks under one kernel.
  std::uint32_t protocol = 0;
  std::string shared_settings;  // Those that all ranks must agree on, as "NAME=value ...".
  // Names and addresses, the likeliest first: of the interfaces that are up, and those it may use.
  std::vector<std::pair<std::string, std::string>> working_interfaces;
  std::vector<std::pair<std::string, std::string>> usable_interfaces;
  std::string transport;   // As "TCP on eth0, eth1".
  std::string no_rdma;     // Why it has no RDMA, as "has no RDMA device". Empty if it has.
  std::string no_network;  // Why it cannot listen for other ranks. Empty if it can.
  std::string openssl;     // Its release. Empty if it cannot be loaded.
};

// Under the present settings. Throws kInvalidArgument if one holds a bad value.
ACCL_API HostInfo host_info();

// A collective of a group that is made for it. Returns the ranks whose GPUs this rank's has
// exchanged test data with both ways, as in Communicator::attach_device.
ACCL_API std::vector<int> check_peer_access(const UniqueId& id, int rank, int size, int device,
                                            const Config& config);

}  // namespace accl
