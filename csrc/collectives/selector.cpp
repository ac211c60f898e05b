#include "collectives/selector.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/types.h"

namespace accl::collectives {
namespace {

constexpr std::array<std::string_view, 4> kNetworkNames{"direct", "ring", "halving", "tree"};

// A mesh needs connections to every host, which stops paying beyond a few.
constexpr int kMostMeshMembers = 8;

// The smallest slot, of 248 KiB, still has room for the widest element in each of this many cells.
constexpr int kMostCells = 248 * 1024 / 16;

bool is_exchange(Collective collective) {
  return collective == Collective::kGather || collective == Collective::kScatter ||
         collective == Collective::kAllToAll || collective == Collective::kBarrier;
}

bool is_local_one_shot(const Choice& choice, const plan::Shape& shape,
                       const plan::Topology& topology) {
  return choice.one_shot && !choice.flat && topology.host_count() == 1 &&
         shape.collective == Collective::kAllReduce;
}

// The value of ACCL_ALGO that asks for this choice.
std::string_view family(const Choice& choice, const plan::Shape& shape,
                        const plan::Topology& topology) {
  if (choice.flat) return kNetworkNames[static_cast<int>(choice.network)];
  if (topology.host_count() > 1 && !is_exchange(shape.collective)) return "hybrid";
  return shape.on_device ? "cpu_reduce" : "direct";
}

std::vector<Choice> all_choices(Collective collective, const plan::Topology& topology) {
  if (is_exchange(collective) || topology.size() == 1) return {Choice{}};
  const bool rooted = is_rooted(collective);
  const bool has_one_shot = rooted || collective == Collective::kAllReduce;
  std::vector<Choice> choices;
  for (const bool flat : {false, true}) {
    for (const Network network :
         {Network::kMesh, Network::kRing, Network::kHalving, Network::kTree}) {
      if (!flat && topology.host_count() == 1 && network != Network::kMesh) continue;
      if (network == Network::kHalving && rooted) continue;
      if (network == Network::kTree && !has_one_shot) continue;
      choices.push_back({network, flat, false});
      if (has_one_shot && (!flat || network == Network::kMesh)) {
        choices.push_back({network, flat, true});
      }
    }
  }
  return choices;
}

plan::Load load_of(const Choice& choice, const plan::Shape& shape, const plan::Topology& topology) {
  if (is_exchange(shape.collective)) {
    return {.signals = 1,
            .hops = topology.host_count() > 1 ? 1.0 : 0.0,
            .memory_volume = 1.0 * topology.size(),
            .network_volume = plan::least_network_volume(shape.collective, topology)};
  }
  if (is_local_one_shot(choice, shape, topology)) {
    return {.signals = 1, .memory_volume = topology.size() + (shape.on_device ? 1.0 : 1.5)};
  }
  return hybrid_load(shape, topology, choice);
}

// Narrows the list, unless that would leave nothing.
template <typename Predicate>
void prefer(std::vector<Choice>& choices, const Predicate& wanted) {
  if (std::ranges::any_of(choices, wanted)) std::erase_if(choices, std::not_fn(wanted));
}

}  // namespace

Demand Demand::of(Collective collective, DataType type, ReduceOp op, int root, bool on_device) {
  Demand demand{.shape = {.collective = collective, .root = root, .on_device = on_device}};
  if (!is_reduction(collective)) return demand;
  const bool averages = op == ReduceOp::kAverage;
  demand.rounds_each_hop = accl::rounds_each_hop(type);
  demand.needs_one_sum = averages && kind_of(type) == TypeKind::kInteger;
  demand.shape.premultiply = op == ReduceOp::kPremulSum;
  // These two have fp32's range.
  demand.shape.guard_range = averages && demand.rounds_each_hop && type != DataType::kBFloat16 &&
                             type != DataType::kFloat8E8M0;
  return demand;
}

std::vector<Bid> collect_bids(const Demand& demand, const plan::Topology& topology,
                              std::size_t block_bytes, const Policy& policy) {
  const plan::Shape& shape = demand.shape;
  const bool crosses = topology.host_count() > 1;
  std::vector<Choice> choices = all_choices(shape.collective, topology);
  if (demand.needs_one_sum || (policy.deterministic && is_reduction(shape.collective))) {
    const bool flat = demand.needs_one_sum && crosses;
    prefer(choices, [&](const Choice& c) { return c.network == Network::kMesh && c.flat == flat; });
  }
  if (!is_exchange(shape.collective)) {
    prefer(choices, [&](const Choice& c) {
      return hybrid_cells(shape.collective, topology, c) <= kMostCells;
    });
  }
  prefer(choices, [&](const Choice& c) { return family(c, shape, topology) == policy.algorithm; });
  prefer(choices, [](const Choice& c) { return !c.flat; });
  prefer(choices, [&](const Choice& c) {
    return c.network != Network::kMesh || topology.host_count() <= kMostMeshMembers;
  });

  std::vector<Bid> bids;
  for (const Choice& choice : choices) {
    const plan::Load load = load_of(choice, shape, topology);
    // Too little to outweigh a real difference, but it breaks ties toward fewer roundings.
    const double rounding = demand.rounds_each_hop ? 1 + (1e-4 * load.hops) : 1;
    bids.push_back({choice, plan::predict_seconds(load, block_bytes) * rounding});
  }
  std::ranges::stable_sort(bids, {}, &Bid::seconds);
  return bids;
}

plan::Plan write_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                      const Choice& choice) {
  if (is_exchange(shape.collective)) return exchange_plan(shape, topology, rank);
  if (is_local_one_shot(choice, shape, topology))
    return one_shot_plan(shape, topology.size(), rank);
  return hybrid_plan(shape, topology, rank, choice);
}

std::string describe(const Choice& choice, const plan::Shape& shape,
                     const plan::Topology& topology) {
  std::string text(family(choice, shape, topology));
  if (text == "hybrid") {
    text += concat(" (", kNetworkNames[static_cast<int>(choice.network)], " between hosts)");
  }
  return choice.one_shot ? text + ", one shot" : text;
}

Selector::Selector(const plan::Topology& topology, int rank, Policy policy)
    : topology_(topology), rank_(rank), policy_(std::move(policy)) {}

const plan::Plan& Selector::select(const Demand& demand, std::size_t block_bytes) {
  // One choice serves each doubling of the size, which bounds the cache.
  const auto size_class = static_cast<int>(std::bit_width(block_bytes));
  const plan::Plan*& selected = by_size_class_[{demand, size_class}];
  if (selected != nullptr) return *selected;

  const std::size_t typical = std::bit_floor(block_bytes);
  const Choice choice = collect_bids(demand, topology_, typical, policy_).front().choice;
  auto found = plans_.find({demand.shape, choice});
  if (found == plans_.end()) {
    plan::Plan written = write_plan(demand.shape, topology_, rank_, choice);
    found = plans_.emplace(std::pair(demand.shape, choice), std::move(written)).first;
  }
  if (rank_ == 0 && logs_info()) {
    log_info(concat(name_of(demand.shape.collective), " from ", typical, " bytes uses ",
                    describe(choice, demand.shape, topology_)));
  }
  selected = &found->second;
  return *selected;
}

}  // namespace accl::collectives
