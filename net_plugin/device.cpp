#include "device.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/host.h"
#include "transport/socket/address.h"

namespace accl::plugin {
namespace {

constexpr int kUnknownMegabits = 10000;  // NCCL's own guess, so that it picks the same algorithms.

Device read_card(const std::string& name) {
  const std::filesystem::path folder = std::filesystem::path("/sys/class/net") / name;
  std::error_code absent;
  Device card{.name = name, .pci_path = std::filesystem::canonical(folder / "device", absent)};
  std::ifstream(folder / "speed") >> card.megabits;
  if (card.megabits <= 0) card.megabits = kUnknownMegabits;
  return card;
}

Device inspect_host() {
  const transport::InterfaceFilter filter;
  const std::vector<transport::Interface> interfaces = filter.usable();
  if (interfaces.empty()) fail(ErrorCode::kSystem, "this host ", filter.describe_lack());
  Device fastest = read_card(interfaces.front().name);
  int total = fastest.megabits;
  std::set seen{fastest.name};
  for (const transport::Interface& interface : interfaces) {
    if (!seen.insert(interface.name).second) continue;
    const Device card = read_card(interface.name);
    if (card.pci_path.empty()) continue;
    total += card.megabits;
    if (card.megabits > fastest.megabits) fastest = card;
  }
  fastest.megabits = total;
  return fastest;
}

}  // namespace

const Device& device() {
  static std::mutex mutex;
  static auto& devices = *new std::map<std::uint64_t, Device>;  // NCCL keeps pointers into these.
  const std::uint64_t place = network_namespace();
  const std::scoped_lock lock(mutex);
  const auto found = devices.find(place);
  return found != devices.end() ? found->second
                                : devices.emplace(place, inspect_host()).first->second;
}

}  // namespace accl::plugin
