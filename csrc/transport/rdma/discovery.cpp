// Finds the ports that a rank may use, and says what is wrong with the others.

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "accl/info.h"
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "transport/rdma/connection_manager.h"
#include "transport/rdma/device.h"
#include "transport/rdma/queue_pair.h"

namespace accl::transport::rdma {
namespace {

struct Inventory {
  std::vector<std::shared_ptr<Device>> devices;
  std::string no_cm;  // Why rdma_cm cannot be used, if so.
  std::string faults;

  void note(std::string_view fault) { faults += concat(faults.empty() ? "" : "; ", fault); }
};

// rdma_cm puts queue pairs only on contexts that it has opened itself.
std::vector<ibv_context*> contexts_of_cm() {
  const Owned<rdma_event_channel> channel(cm().create_event_channel());
  int count = 0;
  ibv_context** list = channel ? cm().get_devices(&count) : nullptr;
  if (list == nullptr) {
    fail(ErrorCode::kSystem, "cannot open /dev/infiniband/rdma_cm (", errno_text(errno),
         "); load the module rdma_ucm, and pass the device to the container");
  }
  std::vector<ibv_context*> contexts(list, list + count);
  cm().free_devices(list);
  return contexts;
}

Inventory open_devices(Poller& poller) {
  Inventory inventory;
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(verbs().get_device_list(&count),
                                                                  verbs().free_device_list);
  if (!list || count == 0) {
    inventory.note(
        "libibverbs sees none: install ibverbs-providers, and pass /dev/infiniband to the "
        "container");
    return inventory;
  }
  std::vector<ibv_context*> shared;
  try {
    shared = contexts_of_cm();
  } catch (const Error& error) {
    inventory.no_cm = error.what();
  }
  for (ibv_device* device : std::span(list.get(), count)) {
    const auto found = std::ranges::find_if(shared, [&](const ibv_context* context) {
      return context != nullptr && std::strcmp(context->device->name, device->name) == 0;
    });
    try {
      ibv_context* context = found != shared.end() ? *found : verbs().open_device(device);
      if (context == nullptr) fail_errno(concat("open ", device->name, " in /dev/infiniband"));
      inventory.devices.push_back(std::make_shared<Device>(poller, context, found == shared.end()));
    } catch (const Error& error) {
      inventory.note(error.what());
    }
  }
  std::ranges::sort(inventory.devices, {}, &Device::name);
  return inventory;
}

std::optional<Address> gid_at(const Port& port, int index) {
  ibv_gid gid{};
  if (verbs().query_gid(port.device->context(), port.rail.port, index, &gid) != 0) return {};
  Address address;
  std::ranges::copy(gid.raw, address.bytes.begin());
  return address.same_host_as({}) ? std::nullopt : std::optional(address);
}

// The likeliest to be routed: RoCE v2 before v1, then IPv4, other IPv6, and link-local IPv6.
int best_gid_index(const Port& port, int table_size) {
  std::pair<int, int> best{8, 0};
  for (int index = 0; index < table_size && best.first != 0; ++index) {
    const std::optional<Address> gid = gid_at(port, index);
    if (!gid) continue;
    std::string type;
    std::getline(std::ifstream(concat(port.device->context()->device->ibdev_path, "/ports/",
                                      int{port.rail.port}, "/gid_attrs/types/", index)),
                 type);
    const int kind = gid->is_v4() ? 0 : (gid->is_link_local() ? 2 : 1);
    best = std::min(best, {(type.ends_with("v1") ? 4 : 0) + kind, index});
  }
  return best.second;
}

void locate_by_gid(Port& port, const ibv_port_attr& state) {
  const bool is_roce = port.rail.fabric == Fabric::kRoce;
  const std::optional<int> chosen = number_setting("NCCL_IB_GID_INDEX");
  const bool is_chosen = chosen && *chosen >= 0;
  if (is_roce) port.gid_index = is_chosen ? *chosen : best_gid_index(port, state.gid_tbl_len);
  const std::optional<Address> gid = gid_at(port, port.gid_index);
  if (!gid && is_roce && is_chosen) {
    fail(ErrorCode::kSystem, "has no GID at NCCL_IB_GID_INDEX=", *chosen,
         ": unset that, or pick one from `ibv_devinfo -v`");
  }
  if (!gid) fail(ErrorCode::kSystem, "has no GID: give its interface an IP address");
  port.rail.gid = gid->bytes;
  port.needs_global_route = is_roce || (state.flags & IBV_QPF_GRH_REQUIRED) != 0;
  if (!is_roce) return;
  port.rail.address = *gid;
  for (const Interface& interface : working_interfaces()) {
    if (!interface.address.same_host_as(*gid)) continue;
    port.rail.address = interface.address;
    // rdma_cm would pick a GID by itself.
    port.uses_cm = !is_chosen;
  }
}

// An iWARP device has no table of addresses, so ask rdma_cm where each of the host's leads.
void locate_by_binding(Port& port) {
  for (const Interface& interface : working_interfaces()) {
    if (interface.address.is_loopback() || !leads_to(interface.address, port)) continue;
    port.rail.address = interface.address;
    port.uses_cm = true;
    return;
  }
  fail(ErrorCode::kSystem, "has no IP address, which iWARP needs: give its interface one");
}

// Throws the rest of a sentence that starts with the port's name.
void inspect(Port& port, const Inventory& inventory) {
  const std::string filter = setting("NCCL_IB_HCA");
  const std::optional<Cabling> cabling = matches_hca(filter, port.rail.device, port.rail.port);
  if (!cabling) fail(ErrorCode::kSystem, "is excluded by NCCL_IB_HCA=", filter);
  port.rail.cabling = *cabling;
  if (const std::string outage = port.outage(); !outage.empty()) fail(ErrorCode::kSystem, outage);
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the query fills it.
  ibv_port_attr state{};
  verbs().query_port(port.device->context(), port.rail.port, &state);
  const ibv_transport_type kind = port.device->context()->device->transport_type;
  if (kind != IBV_TRANSPORT_IB && kind != IBV_TRANSPORT_IWARP) {
    fail(ErrorCode::kSystem, "is not InfiniBand, RoCE or iWARP");
  }
  if (!QueuePair::fits(port.device->limits()) || state.max_msg_sz < Slots::kBytes) {
    fail(ErrorCode::kSystem, "has queues or messages that are too small");
  }
  // As in NCCL, a timeout that is out of range means none, and a negative class the default.
  const int timeout = *number_setting("NCCL_IB_TIMEOUT");
  port.timeout = timeout >= 0 && timeout < 32 ? timeout : 0;
  if (const int kind = number_setting("NCCL_IB_TC").value_or(-1); kind >= 0)
    port.traffic_class = kind;
  port.rail.lid = state.lid;
  port.rail.mtu = state.active_mtu;
  if (kind == IBV_TRANSPORT_IWARP) {
    port.rail.fabric = Fabric::kIwarp;
    if (!inventory.no_cm.empty()) {
      fail(ErrorCode::kSystem, "is iWARP and needs rdma_cm, but this process ", inventory.no_cm);
    }
    locate_by_binding(port);
    return;
  }
  if (state.link_layer == IBV_LINK_LAYER_ETHERNET) port.rail.fabric = Fabric::kRoce;
  locate_by_gid(port, state);
  const int level = number_setting("NCCL_IB_SL").value_or(-1);
  const int partition = *number_setting("NCCL_IB_PKEY");
  if (partition < 0 || partition >= std::max<int>(state.pkey_tbl_len, 1)) {
    fail(ErrorCode::kSystem, "has no partition key at the index NCCL_IB_PKEY=", partition);
  }
  port.service_level = std::max(level, 0);
  port.partition_index = partition;
  // rdma_cm would pick both by itself.
  port.uses_cm &= inventory.no_cm.empty() && level < 0 && partition == 0;
}

}  // namespace

std::vector<Port> find_ports(Poller& poller) {
  Inventory inventory = open_devices(poller);
  std::vector<Port> ports;
  for (const std::shared_ptr<Device>& device : inventory.devices) {
    for (int number = 1; number <= device->limits().phys_port_cnt; ++number) {
      Port port{device, {.device = device->name(), .port = static_cast<std::uint8_t>(number)}};
      try {
        inspect(port, inventory);
        if (ports.size() < Rail::kMost) ports.push_back(port);
      } catch (const Error& error) {
        inventory.note(concat(port.rail.name(), " ", error.what()));
      }
    }
  }
  if (ports.empty()) fail(ErrorCode::kSystem, "has no usable RDMA device (", inventory.faults, ")");
  if (!inventory.faults.empty())
    log_info(concat("not using some RDMA devices: ", inventory.faults));
  return ports;
}

}  // namespace accl::transport::rdma
