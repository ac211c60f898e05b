#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/types.h"
#include "collectives/selector.h"
#include "plan/checker.h"

namespace accl::testing {

inline plan::Topology placed(const std::vector<std::uint64_t>& hosts) {
  return plan::Topology(hosts);
}

// Small regular clusters, then seeded ones with uneven hosts and ranks in any order.
inline std::vector<plan::Topology> sample_topologies() {
  std::vector<plan::Topology> topologies;
  for (const auto& [hosts, per_host] :
       {std::pair{1, 1}, {1, 2}, {1, 5}, {2, 1}, {2, 2}, {3, 2}, {4, 3}, {7, 1}, {9, 2}}) {
    topologies.push_back(plan::Topology::uniform(hosts, per_host));
  }
  std::mt19937 random(20);
  for (const int ranks : {3, 4, 5, 5, 6, 6, 7, 8, 9, 10, 11, 13, 16, 20}) {
    const std::uint64_t most_hosts = 2 + (random() % std::min(ranks - 1, 10));
    std::vector<std::uint64_t> hosts(ranks);
    for (std::uint64_t& host : hosts) host = random() % most_hosts;
    topologies.push_back(placed(hosts));
  }
  return topologies;
}

inline std::vector<plan::Shape> all_shapes(const plan::Topology& topology) {
  std::vector<plan::Shape> shapes;
  for (int number = 0; number < kCollectiveCount; ++number) {
    const auto collective = static_cast<Collective>(number);
    const int last = is_rooted(collective) ? topology.size() - 1 : 0;
    for (const int root : std::set{0, last / 2, last}) {
      for (const bool on_device : {false, true}) {
        shapes.push_back({collective, root, on_device});
        if (!is_reduction(collective)) continue;
        shapes.push_back({collective, root, on_device, true, false});
        shapes.push_back({collective, root, on_device, false, true});
      }
    }
  }
  return shapes;
}

inline std::string label(const plan::Shape& shape, const plan::Topology& topology,
                         const collectives::Choice& choice) {
  std::string text = concat(name_of(shape.collective), " by ", describe(choice, shape, topology),
                            ", root ", shape.root, shape.on_device ? ", on device" : "",
                            shape.premultiply ? ", premultiplied" : "",
                            shape.guard_range ? ", guarded" : "", ", hosts");
  for (int rank = 0; rank < std::min(topology.size(), 24); ++rank) {
    text += concat(" ", topology.host_of(rank));
  }
  return text;
}

inline std::string sum_of(const std::vector<std::string>& terms) {
  std::string text;
  for (const std::string& term : terms) text += concat(text.empty() ? "" : "+", term);
  return terms.size() == 1 ? text : concat("(", text, ")");
}

inline std::string by_rank_then_host(const plan::Topology& topology) {
  std::vector<std::string> hosts;
  for (int host = 0; host < topology.host_count(); ++host) {
    std::vector<std::string> ranks;
    for (const int rank : topology.ranks_on(host)) ranks.push_back(std::to_string(rank));
    hosts.push_back(sum_of(ranks));
  }
  return sum_of(hosts);
}

// Every rank's plan for one call.
struct Plans {
  plan::Topology topology;
  std::vector<plan::Shape> shapes;
  std::vector<plan::Plan> of;

  Plans(const plan::Topology& where, const plan::Shape& shape,
        const collectives::Choice& choice = {})
      : topology(where), shapes(where.size(), shape) {
    for (int rank = 0; rank < where.size(); ++rank) {
      of.push_back(collectives::write_plan(shape, where, rank, choice));
    }
  }

  std::set<std::string> check() const { return plan::check_plans(shapes, topology, of); }

  // Empty if the checker finds none.
  std::string fault() const {
    try {
      check();
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }
};

}  // namespace accl::testing
