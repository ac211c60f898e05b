#include "plan/topology.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"

namespace accl::plan {

Topology::Topology(std::span<const std::uint64_t> host_keys) {
  require(!host_keys.empty(), "a topology has a rank");
  std::unordered_map<std::uint64_t, int> numbers;
  for (const std::uint64_t key : host_keys) {
    const auto [entry, is_new] = numbers.try_emplace(key, host_count());
    if (is_new) hosts_.emplace_back();
    std::vector<int>& ranks = hosts_[entry->second];
    local_index_.push_back(static_cast<int>(ranks.size()));
    ranks.push_back(size());
    host_of_.push_back(entry->second);
  }
  const auto [fewest, most] = std::ranges::minmax_element(hosts_, {}, &std::vector<int>::size);
  fewest_ = static_cast<int>(fewest->size());
  most_ = static_cast<int>(most->size());
  fabric_of_.resize(hosts_.size(), -1);
}

Topology Topology::uniform(int hosts, int per_host) {
  std::vector<std::uint64_t> keys(static_cast<std::size_t>(hosts) * per_host);
  for (std::size_t rank = 0; rank < keys.size(); ++rank) keys[rank] = rank / per_host;
  return Topology(keys);
}

void Topology::wire(const std::function<Wiring(int host)>& wiring_of) {
  fabrics_.clear();
  std::vector<Wiring> kinds;
  for (int host = 0; host < host_count(); ++host) {
    fabric_of_[host] = -1;
    if (hosts_[host].size() > kMostGpus) continue;
    const Wiring wiring = wiring_of(host);
    const auto kind = std::ranges::find(kinds, wiring) - kinds.begin();
    if (kind == std::ssize(kinds)) {
      Fabric fabric(wiring);
      if (fabric.islands().size() == wiring.size()) continue;
      kinds.push_back(wiring);
      fabrics_.push_back(std::move(fabric));
    }
    fabric_of_[host] = static_cast<int>(kind);
  }
}

bool Topology::all_hosts_have_fabrics() const { return std::ranges::count(fabric_of_, -1) == 0; }

const Fabric* Topology::fabric_of(int rank) const {
  const int kind = fabric_of_[host_of(rank)];
  return kind < 0 ? nullptr : &fabrics_[kind];
}

bool Topology::linked(int rank, int other) const {
  const Fabric* fabric = fabric_of(rank);
  return fabric != nullptr && host_of(rank) == host_of(other) &&
         fabric->linked(local_index(rank), local_index(other));
}

bool Topology::is_one_island() const {
  return host_count() == 1 && !fabrics_.empty() && fabrics_.front().islands().size() == 1;
}

}  // namespace accl::plan
