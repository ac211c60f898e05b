#include "runtime/tuning/cluster_shape.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "runtime/core/cpu_model.h"

namespace accl::runtime {
namespace {

// As "2 x a, 1 x b", whatever the order.
std::string tally_words(const std::vector<std::string>& words) {
  std::map<std::string, int> counts;
  for (const std::string& word : words) ++counts[word];
  std::string text;
  for (const auto& [word, count] : counts) {
    text += concat(text.empty() ? "" : ", ", count, " x ", word);
  }
  return text;
}

int count_rdma_ranks(const Membership& members) {
  int count = 0;
  for (int rank = 0; rank < members.size(); ++rank) {
    count += members.info(rank).contact.no_rdma.empty() ? 1 : 0;
  }
  return count;
}

// Lanes and switches are left out, since a job without Python may not know of them.
std::string describe_links(const plan::Fabric* fabric) {
  if (fabric == nullptr) return "no peer access";
  std::vector<std::string> islands;
  for (const plan::Island& island : fabric->islands()) {
    const bool on_pcie = island.kind == plan::Island::Kind::kPcie;
    islands.push_back(concat(on_pcie ? "PCIe" : "NVLink", " island of ", island.size()));
  }
  return tally_words(islands);
}

}  // namespace

bool uses_tcp(const Membership& members) {
  return members.topology().host_count() > 1 && count_rdma_ranks(members) < members.size();
}

ClusterShape host_shape(const Membership& members) {
  const plan::Topology& topology = members.topology();
  std::vector<std::string> hosts;
  std::map<std::uint64_t, std::string> machines;
  for (int host = 0; host < topology.host_count(); ++host) {
    hosts.push_back(counted_noun(topology.ranks_on(host).size(), "rank"));
    const PeerInfo& info = members.info(topology.ranks_on(host).front());
    machines[info.machine] = printable_part(info.cpu);
  }
  std::vector<std::string> cpus;
  cpus.reserve(machines.size());
  for (const auto& [machine, cpu] : machines) cpus.push_back(cpu);
  ClusterShape shape{.hosts = tally_words(hosts), .cpu = tally_words(cpus), .transport = "shm"};
  if (topology.host_count() > 1) shape.transport = count_rdma_ranks(members) > 1 ? "rdma" : "tcp";
  if (shape.transport == "rdma" && uses_tcp(members)) shape.transport = "rdma and tcp";
  return shape;
}

ClusterShape device_shape(const Membership& members, const plan::Topology& wired,
                          std::span<const cuda::GpuFacts> all) {
  std::vector<std::string> hosts;
  for (int host = 0; host < wired.host_count(); ++host) {
    std::set<std::uint64_t> seen{0};
    std::vector<std::string> gpus;
    for (const int rank : wired.ranks_on(host)) {
      const auto& name = all[rank].name;
      if (!seen.insert(all[rank].id).second) continue;
      gpus.push_back(printable_part({name.data(), name.size()}));
    }
    hosts.push_back(concat("(", gpus.empty() ? "no GPU" : tally_words(gpus), "; ",
                           describe_links(wired.fabric_of(wired.ranks_on(host).front())), ")"));
  }
  ClusterShape shape = host_shape(members);
  shape.gpus = tally_words(hosts);
  return shape;
}

std::string describe_shape(const ClusterShape& shape) {
  return concat("hosts: ", shape.hosts, "; cpu: ", shape.cpu, "; transport: ", shape.transport,
                shape.gpus.empty() ? "" : "; gpus: ", shape.gpus);
}

}  // namespace accl::runtime
