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
}

Topology Topology::uniform(int hosts, int per_host) {
  std::vector<std::uint64_t> keys(static_cast<std::size_t>(hosts) * per_host);
  for (std::size_t rank = 0; rank < keys.size(); ++rank) keys[rank] = rank / per_host;
  return Topology(keys);
}

}  // namespace accl::plan
