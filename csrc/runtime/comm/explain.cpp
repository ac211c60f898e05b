#include "accl/explain.h"

#include <algorithm>
#include <cmath>

#include "accl/info.h"
#include "base/error.h"
#include "base/narrow.h"
#include "base/settings.h"
#include "base/types.h"
#include "collectives/selector.h"
#include "plan/checker.h"
#include "plan/machine.h"
#include "plan/packets.h"
#include "runtime/exec/footprint.h"

namespace accl {
namespace {

using collectives::Inner;
using plan::Island;

constexpr std::int64_t kMostRanks = 1 << 15;
// Checking an all_to_all of this many ranks already takes seconds.
constexpr int kMostCheckedRanks = 128;

plan::Rates rates_of(const Question& question) {
  plan::Rates rates;
  const auto take = [](const char* name, double given, double& rate) {
    if (!std::isfinite(given) || given < 0) {
      fail(ErrorCode::kInvalidArgument, "the ", name, " rate is ", given,
           ", but must be bytes a second, or 0 for the nominal rate");
    }
    if (given != 0) rate = given;
  };
  take("network", question.rates.network, rates.network_bytes_per_second);
  take("memory", question.rates.memory, rates.memory_bytes_per_second);
  take("pcie", question.rates.pcie, rates.pcie_bytes_per_second);
  take("lane", question.rates.lane, rates.lane_bytes_per_second);
  take("gpu", question.rates.gpu, rates.gpu_bytes_per_second);
  rates.cache_bytes_per_second = rates.memory_bytes_per_second;
  take("cache", question.rates.cache, rates.cache_bytes_per_second);
  take("cache_bytes", question.rates.cache_bytes, rates.cache_bytes);
  take("socket", question.rates.socket, rates.socket_bytes_per_second);
  take("conversion", question.rates.conversion, rates.conversion_bytes_per_second);
  take("call_seconds", question.rates.call_seconds, rates.call_seconds);
  return rates;
}

collectives::Demand demand_of(const Question& question) {
  auto demand = collectives::Demand::of(question.collective, question.type, ReduceOp::kSum, 0,
                                        question.on_device);
  const bool compresses = question.compression != Compression::kNone && question.hosts > 1 &&
                          question.type == DataType::kFloat32 &&
                          is_reduction(question.collective) && !is_rooted(question.collective);
  if (compresses) {
    demand.shape.compression = question.compression;
    demand.rounds_each_hop = true;
  }
  return demand;
}

std::vector<collectives::Bid> bids_for(const Question& question, const plan::Topology& topology) {
  return collect_bids(demand_of(question), topology, question.block_bytes,
                      {setting("ACCL_ALGO"), flag_setting("ACCL_DETERMINISTIC")});
}

plan::Topology wired_topology_of(const Question& question) {
  const int local = question.ranks_per_host;
  if (local < 1 || question.hosts < 1 || std::int64_t{local} * question.hosts > kMostRanks) {
    fail(ErrorCode::kInvalidArgument, "a plan is for 1 to ", kMostRanks, " ranks, not ",
         question.hosts, " hosts of ", local);
  }
  plan::Topology topology = plan::Topology::uniform(question.hosts, local);
  const plan::Machine machine(question.machine);
  if (std::ssize(machine.gpus()) < local || local > plan::kMostGpus) {
    return topology;
  }
  topology.set_spans_numa_nodes(
      std::ranges::any_of(std::span(machine.gpus()).first(local), [&](const auto& gpu) {
        return plan::are_far(gpu.numa_node, machine.gpus().front().numa_node);
      }));
  const plan::PeerLevel level = plan::allowed_peer_level();
  plan::Wiring wiring(local);
  for (int a = 0; a < local; ++a) {
    for (int b = 0; b < local; ++b) wiring[a].push_back(within(level, machine.wire(a, b)));
  }
  topology.wire([&](int) { return wiring; });
  return topology;
}

plan::Topology topology_of(const Question& question) {
  plan::Topology topology = wired_topology_of(question);
  if (setting("ACCL_ALGO") != "cpu_reduce")
    topology.set_packet_room(plan::packet_room(topology, true));
  return topology;
}

// The least that the busiest lane of an island carries, in blocks.
double least_lane_volume(Collective collective, const Island& island) {
  const double ranks = island.size();
  const bool has_shares = collective == Collective::kBroadcast || collective == Collective::kReduce;
  if (island.kind == Island::Kind::kMesh) {
    if (collective == Collective::kAllReduce)
      return 1 / collectives::all_reduce_limit(island.lanes);
    if (has_shares) return 1 / collectives::broadcast_limit(island.lanes, 0);
    if (has_blocks(collective)) return ranks / collectives::all_gather_limit(island.lanes);
  }
  // Otherwise the first GPU's own links are the limit.
  double volume = has_shares ? 1 : ranks - 1;
  if (collective == Collective::kAllReduce) volume = 2 * (ranks - 1) / ranks;
  double lanes = 0;
  for (const int count : island.lanes[0]) {
    lanes = island.kind == Island::Kind::kMesh ? lanes + count : std::max<double>(lanes, count);
  }
  return volume / lanes;
}

double bound_of(const Question& question, const plan::Topology& topology, plan::Rates rates) {
  rates.network_bytes_per_second *= narrowing_of(demand_of(question).shape.compression);
  const Collective collective = question.collective;
  if (topology.fabrics().empty() || !question.on_device) {
    return plan::lower_bound_seconds(collective, topology, question.block_bytes, rates);
  }
  const Island& island = topology.island_of(0);
  plan::Load load{.hops = topology.host_count() > 1 ? 1.0 : 0.0,
                  .network_volume = plan::least_network_volume(collective, topology),
                  .kernel_rounds = 1};
  if (topology.is_one_island() && island.kind != Island::Kind::kPcie) {
    load.lane_volume = least_lane_volume(collective, island);
  } else {
    load.memory_volume = island.kind == Island::Kind::kPcie ? 1.0 : 1.0 / island.size();
  }
  // A bound counts only the slowest stage.
  const auto alone = [&](auto volume) {
    plan::Load one{.hops = load.hops, .kernel_rounds = 1};
    one.*volume = load.*volume;
    return plan::predict_seconds(one, question.block_bytes, rates);
  };
  return std::max({alone(&plan::Load::network_volume), alone(&plan::Load::lane_volume),
                   alone(&plan::Load::memory_volume)});
}

// What a plan moves from its GPU to host memory, or back, whichever is more.
double pcie_volume(const plan::Plan& plan) {
  double out = 0;
  double in = 0;
  for (const plan::Step& step : plan.steps) {
    if (batch_of(step.engine) == plan::Batch::kNone || step.source_count == 0) continue;
    if (step.target.space == plan::Space::kSlot) out += step.extent.chunks;
    if (plan.sources_of(step)[0].space == plan::Space::kSlot) in += step.extent.chunks;
  }
  return std::max(out, in) / plan.chunks;
}

Explanation::Link find_busiest(const plan::Shape& shape, const plan::Topology& topology,
                               const collectives::Bid& bid, const plan::Rates& rates) {
  Explanation::Link busiest{.kind = "memory"};
  double longest = 0;
  const auto consider = [&](const Explanation::Link& link, double bytes_per_second) {
    if (link.bytes / bytes_per_second <= longest) return;
    longest = link.bytes / bytes_per_second;
    busiest = link;
  };
  consider({.kind = "network", .bytes = bid.load.network_volume}, rates.network_bytes_per_second);
  if (!shape.on_device) {
    consider({.kind = "memory", .bytes = bid.load.memory_volume}, rates.memory_bytes_per_second);
    return busiest;
  }
  if (bid.choice.inner == Inner::kPackets && !plan::are_packets_on_gpus(topology))
    return {"pcie", 0, -1, 1, bid.load.pcie_volume};
  std::vector<plan::Plan> plans;
  for (int place = 0; place < std::min(topology.most_per_host(), plan::kMostGpus); ++place) {
    plans.push_back(write_plan(shape, topology, place, bid.choice));
    consider({"pcie", place, -1, 1, pcie_volume(plans.back())}, rates.pcie_bytes_per_second);
  }
  if (bid.choice.inner == Inner::kHost) return busiest;
  for (const Island& island : topology.fabric_of(0)->islands()) {
    const plan::LinkLoad link =
        busiest_link(count_peer_traffic(plans, topology, island.places[0]), island);
    const auto place = [&](int member) { return member < 0 ? -1 : island.places[member]; };
    const char* kind = island.kind == Island::Kind::kPcie   ? "pcie"
                       : island.kind == Island::Kind::kMesh ? "nvlink"
                                                            : "nvswitch";
    consider({kind, place(link.source), place(link.target),
              std::max(1, static_cast<int>(link.lanes)), link.volume},
             link.lanes * rates.lane_bytes_per_second);
  }
  return busiest;
}

std::vector<Explanation::Tree> list_trees(const std::vector<collectives::WeightedTree>& packing) {
  double total = 0;
  for (const collectives::WeightedTree& tree : packing) total += tree.weight;
  std::vector<Explanation::Tree> trees;
  for (const collectives::WeightedTree& tree : packing) {
    trees.push_back({tree.weight / total, tree.root, {}});
    for (int child = 0; child < std::ssize(tree.parent); ++child) {
      if (tree.parent[child] >= 0) trees.back().edges.emplace_back(tree.parent[child], child);
    }
  }
  return trees;
}

}  // namespace

Explanation explain(const Question& question) {
  const plan::Topology topology = topology_of(question);
  const plan::Rates rates = rates_of(question);
  const collectives::Demand demand = demand_of(question);
  const std::vector<collectives::Bid> bids = bids_for(question, topology);

  Explanation answer{.bound_seconds = bound_of(question, topology, rates),
                     .busiest_link = find_busiest(demand.shape, topology, bids.front(), rates)};
  answer.busiest_link.bytes *= static_cast<double>(question.block_bytes);
  for (const collectives::Bid& bid : bids) {
    // A bid also holds what breaks ties, which this keeps.
    const double nominal = predict_seconds(bid.load, question.block_bytes);
    const double given = predict_seconds(bid.load, question.block_bytes, rates);
    answer.bids.push_back({std::string(family(bid.choice, demand.shape, topology)),
                           describe(bid.choice, demand.shape, topology),
                           given == nominal ? bid.seconds : bid.seconds * given / nominal});
  }
  if (bids.front().choice.inner == Inner::kTrees && topology.is_one_island()) {
    answer.trees = list_trees(peer_trees(demand.shape, topology.island_of(0), bids.front().choice));
  }
  return answer;
}

std::size_t check_plan(const Question& question) {
  const plan::Topology topology = topology_of(question);
  if (topology.size() > kMostCheckedRanks) {
    fail(ErrorCode::kInvalidArgument, "the checker takes up to ", kMostCheckedRanks, " ranks, not ",
         topology.size());
  }
  const std::vector<plan::Shape> shapes(topology.size(), demand_of(question).shape);
  const collectives::Choice choice = bids_for(question, topology).front().choice;
  std::vector<plan::Plan> plans;
  std::size_t steps = 0;
  for (int rank = 0; rank < topology.size(); ++rank) {
    plans.push_back(write_plan(shapes[rank], topology, rank, choice));
    steps += plans.back().steps.size();
  }
  plan::check_plans(shapes, topology, plans);
  return steps;
}

Footprint footprint(const Question& question) {
  const plan::Topology topology = topology_of(question);
  const plan::Shape shape = demand_of(question).shape;
  const collectives::Choice choice = bids_for(question, topology).front().choice;
  Footprint most;
  for (int rank = 0; rank < std::min(question.hosts, 2) * question.ranks_per_host; ++rank) {
    const plan::Plan plan = write_plan(shape, topology, rank, choice);
    const Footprint one =
        runtime::count_footprint(topology, rank,
                                 {.signature = {.collective = question.collective},
                                  .block_bytes = question.block_bytes,
                                  .device = question.on_device ? 0 : kHostMemory,
                                  .plan = &plan});
    const auto raise = [&](auto... fields) {
      ((most.*fields = std::max(most.*fields, one.*fields)), ...);
    };
    raise(&Footprint::peers, &Footprint::connections, &Footprint::messages,
          &Footprint::staging_bytes, &Footprint::plan_bytes, &Footprint::table_bytes,
          &Footprint::link_bytes);
  }
  return most;
}

}  // namespace accl
