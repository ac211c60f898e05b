#include "runtime/tuning/cluster_shape.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "runtime/member.h"

namespace accl::runtime {
namespace {

std::string printable_part(std::string_view text) {
  std::string kept;
  for (const char letter : text) {
    const bool repeats_space = letter == ' ' && (kept.empty() || kept.back() == ' ');
    if (letter >= ' ' && letter <= '~' && !repeats_space) kept += letter;
  }
  if (kept.ends_with(' ')) kept.pop_back();
  return kept;
}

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

std::string counted_noun(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

int count_rdma_ranks(const Group& group) {
  int count = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    count += group.card(rank).contact.no_rdma.empty() ? 1 : 0;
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

std::string describe_cpu() {
  static const auto& described = *new std::string([] {
    std::string model = "unknown";
    std::ifstream file("/proc/cpuinfo");
    // Only the first processor's lines: the kernel is slow to write them all.
    for (std::string line; std::getline(file, line) && !line.empty();) {
      if (line.starts_with("model name") || line.starts_with("CPU part")) {
        model = printable_part(line.substr(line.find(':') + 1));
      }
    }
    return concat(model, " with ", counted_noun(sysconf(_SC_NPROCESSORS_ONLN), "thread"));
  }());
  return described;
}

bool uses_tcp(const Group& group) {
  return group.topology().host_count() > 1 && count_rdma_ranks(group) < group.size();
}

ClusterShape host_shape(const Group& group) {
  const plan::Topology& topology = group.topology();
  std::vector<std::string> hosts;
  std::map<std::uint64_t, std::string> machines;
  for (int host = 0; host < topology.host_count(); ++host) {
    hosts.push_back(counted_noun(topology.ranks_on(host).size(), "rank"));
    const Card& card = group.card(topology.ranks_on(host).front());
    machines[card.machine] = printable_part(card.cpu);
  }
  std::vector<std::string> cpus;
  cpus.reserve(machines.size());
  for (const auto& [machine, cpu] : machines) cpus.push_back(cpu);
  ClusterShape shape{.hosts = tally_words(hosts), .cpu = tally_words(cpus), .transport = "shm"};
  if (topology.host_count() > 1) shape.transport = count_rdma_ranks(group) > 1 ? "rdma" : "tcp";
  if (shape.transport == "rdma" && uses_tcp(group)) shape.transport = "rdma and tcp";
  return shape;
}

ClusterShape device_shape(Member& member, const plan::Topology& wired, int device) {
  cuda::GpuFacts own;
  if (device != kHostMemory) own = member.with_gpu(device, [](cuda::Feeder& f) { return f.gpu(); });
  const std::vector<cuda::GpuFacts> all = member.exchange(own);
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
  ClusterShape shape = host_shape(member.group());
  shape.gpus = tally_words(hosts);
  return shape;
}

std::string describe_shape(const ClusterShape& shape) {
  return concat("hosts: ", shape.hosts, "; cpu: ", shape.cpu, "; transport: ", shape.transport,
                shape.gpus.empty() ? "" : "; gpus: ", shape.gpus);
}

}  // namespace accl::runtime
