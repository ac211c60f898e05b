#include "collectives/selector.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"
#include "base/types.h"

namespace accl::collectives {
namespace {

// The smallest slot, of 248 KiB, still has room for the widest element in each of this many cells.
constexpr int kMostCells = 248 * 1024 / 16;
// A kernel's two slots, of 8 MiB, have room for a column of 128 bytes in each of these.
constexpr int kMostDeviceCells = 1 << 16;

bool is_exchange(Collective collective) {
  return collective == Collective::kGather || collective == Collective::kScatter ||
         collective == Collective::kAllToAll || collective == Collective::kBarrier;
}

bool is_local_one_shot(const Choice& choice, const plan::Shape& shape,
                       const plan::Topology& topology) {
  return choice.one_shot && !choice.flat && topology.host_count() == 1 &&
         shape.collective == Collective::kAllReduce;
}

bool is_in_kernel(const Choice& choice, const plan::Topology& topology) {
  return choice.inner == Inner::kPackets ||
         (choice.inner != Inner::kHost && topology.is_one_island());
}

bool is_on_pcie(const plan::Topology& topology) {
  return topology.is_one_island() && topology.island_of(0).kind == plan::Island::Kind::kPcie;
}

plan::Shape with_device(plan::Shape shape, bool on_device) {
  shape.on_device = on_device;
  return shape;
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

// Adds each choice again with the inner stages that the GPUs' links allow.
void add_kernel_choices(std::vector<Choice>& choices, Collective collective,
                        const plan::Topology& topology) {
  bool all_complete = !topology.fabrics().empty();
  bool any_mesh = false;
  for (const plan::Fabric& fabric : topology.fabrics()) {
    for (const plan::Island& island : fabric.islands()) {
      all_complete &= island.complete();
      any_mesh |= island.kind == plan::Island::Kind::kMesh && island.size() > 1;
    }
  }
  const bool whole = topology.is_one_island();
  if (is_exchange(collective) && !whole) return;
  // Of two GPUs, a ring is the direct algorithm.
  const bool has_ring = is_on_pcie(topology) && topology.size() > 2 && !is_rooted(collective) &&
                        !is_exchange(collective);
  for (Choice choice : std::vector(choices)) {
    if (choice.flat || (choice.one_shot && !whole)) continue;
    choice.inner = Inner::kDirect;
    if (all_complete) choices.push_back(choice);
    choice.inner = Inner::kRing;
    if (has_ring && !choice.one_shot) choices.push_back(choice);
    choice.inner = Inner::kTrees;
    if (any_mesh && !choice.one_shot && !is_exchange(collective)) choices.push_back(choice);
  }
}

plan::Load kernel_load(const Choice& choice, const plan::Shape& shape,
                       const plan::Topology& topology) {
  const plan::Island& island = topology.island_of(0);
  if (!is_exchange(shape.collective) && !is_local_one_shot(choice, shape, topology)) {
    return peer_load(shape, island, choice);
  }
  // A whole block on every link, as in an allgather.
  plan::Load load = peer_load({Collective::kAllGather}, island, choice);
  if (!is_exchange(shape.collective)) load.gpu_volume = 3.0 + island.size();
  return load;
}

plan::Load exchange_load(const plan::Shape& shape, const plan::Topology& topology) {
  const double ranks = topology.size();
  const double remote =
      shape.collective == Collective::kBarrier ? 0 : ranks - topology.fewest_per_host();
  double copied = shape.on_device ? ranks : ranks - remote;
  // A rank copies its neighbours' blocks both into its slot and out of theirs.
  if (shape.collective == Collective::kAllToAll && !shape.on_device) copied += copied - 1;
  return {.signals = 1,
          .hops = topology.host_count() > 1 ? 1.0 : 0.0,
          .messages = remote,
          .memory_volume = copied,
          .pcie_volume = shape.on_device ? ranks : 0,
          .slot_volume = ranks + remote,
          .network_volume = plan::least_network_volume(shape.collective, topology),
          .socket_volume = remote,
          .staged = shape.on_device};
}

plan::Load load_of(const Choice& choice, const plan::Shape& shape, const plan::Topology& topology) {
  if (choice.inner == Inner::kPackets) return packet_load(shape, topology);
  if (is_in_kernel(choice, topology)) return kernel_load(choice, shape, topology);
  if (adds_in_turn(choice, topology)) return in_turn_load(shape, topology.size());
  if (is_exchange(shape.collective)) return exchange_load(shape, topology);
  if (is_local_one_shot(choice, shape, topology)) {
    const double summed = topology.size() + (shape.on_device ? 1.0 : 1.5);
    return {.signals = 1,
            .memory_volume = choice.keeps_own_block ? 0 : summed,
            .pcie_volume = shape.on_device ? 1.0 : 0.0,
            .staged = shape.on_device};
  }
  return hybrid_load(shape, topology, choice);
}

// Of the rank that has most.
double buffer_volume(const plan::Shape& shape, int ranks) {
  if (shape.on_device || shape.collective == Collective::kBarrier) return 0;
  if (shape.collective == Collective::kAllToAll) return ranks;
  if (shape.collective == Collective::kBroadcast) return 0.5;
  const bool is_whole = is_reduction(shape.collective) && !has_blocks(shape.collective);
  return is_whole ? 1 : (ranks + 1) / 2.0;
}

// Narrows the list, unless that would leave nothing.
template <typename Predicate>
void prefer(std::vector<Choice>& choices, const Predicate& wanted) {
  if (std::ranges::any_of(choices, wanted)) std::erase_if(choices, std::not_fn(wanted));
}

}  // namespace

std::string_view family(const Choice& choice, const plan::Shape& shape,
                        const plan::Topology& topology) {
  if (choice.flat) return kNetworkNames[static_cast<int>(choice.network)];
  if (topology.host_count() > 1 && !is_exchange(shape.collective)) return "hybrid";
  if (choice.inner == Inner::kTrees && topology.is_one_island()) return "ntrees";
  if (choice.inner == Inner::kRing) return "ring";
  return shape.on_device && !is_in_kernel(choice, topology) ? "cpu_reduce" : "direct";
}

Demand Demand::of(Collective collective, DataType type, ReduceOp op, int root, bool on_device) {
  Demand demand{.shape = {.collective = collective, .root = root, .on_device = on_device}};
  if (!is_reduction(collective)) return demand;
  const bool averages = op == ReduceOp::kAverage;
  demand.rounds_each_hop = accl::rounds_each_hop(type);
  demand.needs_one_sum = averages && kind_of(type) == TypeKind::kInteger;
  demand.needs_cpu = on_device && !plan::kernels_reduce(type, op);
  demand.shape.premultiply = op == ReduceOp::kPremulSum;
  // These two have fp32's range.
  demand.shape.guard_range = averages && demand.rounds_each_hop && type != DataType::kBFloat16 &&
                             type != DataType::kFloat8E8M0;
  return demand;
}

namespace {

bool may_keep_own_block(const Demand& demand, const plan::Topology& topology) {
  // Among 8 it saves only an eighth of the bytes, and measures no quicker.
  constexpr int kMostRanks = 4;
  const plan::Shape& shape = demand.shape;
  // Beyond two ranks the others' sum is stored first, which would round a narrow float twice.
  const int most = demand.rounds_each_hop || shape.guard_range ? 2 : kMostRanks;
  const bool is_served = shape.collective == Collective::kReduceScatter ||
                         (shape.collective == Collective::kAllReduce && topology.size() == 2);
  return is_served && shape.on_device && !demand.needs_cpu && !shape.premultiply &&
         topology.host_count() == 1 && topology.size() > 1 && topology.size() <= most;
}

// What the call and the settings allow. No rule can reach beyond these.
std::vector<Choice> permitted_choices(const Demand& demand, const plan::Topology& topology,
                                      std::size_t block_bytes, const Policy& policy) {
  const plan::Shape& shape = demand.shape;
  const bool crosses = topology.host_count() > 1;
  std::vector<Choice> choices = all_choices(shape.collective, topology);
  // Trees run on host memory only when asked to, which is how they are tested without GPUs.
  if (shape.on_device ? !demand.needs_cpu && policy.algorithm != "cpu_reduce"
                      : policy.algorithm == "ntrees") {
    add_kernel_choices(choices, shape.collective, topology);
    if (!shape.on_device)
      std::erase_if(choices, [](const Choice& c) { return c.inner == Inner::kDirect; });
  }
  // One choice serves each doubling of the size. An all_to_all makes this one for each pair.
  if (shape.on_device && !demand.needs_cpu && !shape.premultiply &&
      shape.collective != Collective::kAllToAll &&
      std::max<std::size_t>(1, 2 * std::bit_floor(block_bytes)) <= topology.packet_room()) {
    choices.push_back({.inner = Inner::kPackets});
  }
  if (may_keep_own_block(demand, topology) && !policy.deterministic) {
    for (Choice& choice : choices) {
      choice.keeps_own_block = choice.inner == Inner::kHost && !choice.flat &&
                               choice.one_shot == (shape.collective == Collective::kAllReduce);
    }
  }
  if (!demand.rounds_each_hop && can_add_in_turn(shape, topology)) {
    choices.push_back({.network = Network::kRing});
  }
  if (demand.needs_one_sum || (policy.deterministic && is_reduction(shape.collective))) {
    std::erase_if(choices, [&](const Choice& c) {
      return c.inner == Inner::kTrees || c.inner == Inner::kRing ||
             (c.inner == Inner::kDirect && !topology.is_one_island());
    });
    const bool flat = demand.needs_one_sum && crosses;
    prefer(choices, [&](const Choice& c) { return c.network == Network::kMesh && c.flat == flat; });
  }
  if (!is_exchange(shape.collective)) {
    prefer(choices, [&](const Choice& c) {
      return hybrid_cells(shape, topology, c) <= (shape.on_device ? kMostDeviceCells : kMostCells);
    });
  }
  prefer(choices, [&](const Choice& c) { return family(c, shape, topology) == policy.algorithm; });
  if (policy.algorithm == "ntrees") {
    prefer(choices, [](const Choice& c) { return c.inner == Inner::kTrees; });
  }
  return choices;
}

std::vector<Bid> price(const std::vector<Choice>& choices, const Demand& demand,
                       const plan::Topology& topology, std::size_t block_bytes,
                       const Policy& policy) {
  std::vector<Bid> bids;
  for (const Choice& choice : choices) {
    plan::Load load = load_of(choice, demand.shape, topology);
    load.buffer_volume = buffer_volume(demand.shape, topology.size());
    // Too little to outweigh a real difference, but it breaks ties toward fewer roundings.
    const double rounding = demand.rounds_each_hop ? 1 + (1e-4 * load.hops) : 1;
    const auto timed = policy.slowdowns.find(choice.inner);
    const double slowdown = timed != policy.slowdowns.end() && !choice.flat ? timed->second : 1;
    const auto bytes = static_cast<std::size_t>(static_cast<double>(block_bytes) * slowdown);
    bids.push_back({choice, plan::predict_seconds(load, bytes) * rounding, load});
  }
  std::ranges::stable_sort(bids, {}, &Bid::seconds);
  return bids;
}

}  // namespace

std::vector<Bid> collect_bids(const Demand& demand, const plan::Topology& topology,
                              std::size_t block_bytes, const Policy& policy) {
  std::vector<Choice> choices = permitted_choices(demand, topology, block_bytes, policy);
  prefer(choices, [](const Choice& c) { return !c.flat; });
  prefer(choices, [&](const Choice& c) {
    return c.network != Network::kMesh || topology.host_count() <= plan::kMostMeshHosts;
  });
  // Its ranks do not know each other's sizes, so one choice serves them all.
  if (demand.shape.collective == Collective::kAllToAll && topology.is_one_island()) {
    const bool uses_host =
        policy.slowdowns.empty()
            ? !topology.island_of(0).far_pairs.empty()
            : price(choices, demand, topology, kMiB, policy).front().choice.inner == Inner::kHost;
    prefer(choices, [&](const Choice& c) { return (c.inner == Inner::kHost) == uses_host; });
  }
  return price(choices, demand, topology, block_bytes, policy);
}

std::vector<Bid> Selector::list_bids(const Demand& demand, std::size_t block_bytes) const {
  std::vector<Choice> choices = permitted_choices(demand, topology_, block_bytes, policy_);
  const Choice usual =
      collect_bids(demand, topology_, std::bit_floor(block_bytes), policy_).front().choice;
  // Flat plans do not compress, and inside one host a flat mesh is only a slower way to be direct.
  std::erase_if(choices, [&](const Choice& c) {
    return c != usual && c.flat &&
           (demand.shape.compression != Compression::kNone ||
            (c.network == Network::kMesh && topology_.host_count() == 1));
  });
  std::vector<Bid> bids = price(choices, demand, topology_, block_bytes, policy_);
  std::ranges::stable_partition(bids, [&](const Bid& bid) { return bid.choice == usual; });
  return bids;
}

plan::Plan write_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                      const Choice& choice) {
  if (choice.inner != Inner::kHost && !shape.on_device) {
    return moved_to_cpu(write_plan(with_device(shape, true), topology, rank, choice));
  }
  if (choice.inner == Inner::kRegistered) return registered_plan(shape, topology.size(), rank);
  if (choice.inner == Inner::kPackets) {
    plan::Plan plan = one_hop_plan(shape, topology.size(), rank);
    plan.in_packets = true;
    return plan;
  }
  if (is_in_kernel(choice, topology)) {
    if (!is_exchange(shape.collective) && !is_local_one_shot(choice, shape, topology)) {
      return peer_plan(shape, topology, rank, choice);
    }
    if (is_on_pcie(topology)) return one_hop_plan(shape, topology.size(), rank);
    return moved_to_kernel(
        write_plan(with_device(shape, false), topology, rank, {.one_shot = choice.one_shot}));
  }
  if (adds_in_turn(choice, topology)) return in_turn_plan(shape, topology.size(), rank);
  if (is_exchange(shape.collective)) return exchange_plan(shape, topology, rank);
  if (is_local_one_shot(choice, shape, topology)) {
    return choice.keeps_own_block ? swap_plan(shape, rank)
                                  : one_shot_plan(shape, topology.size(), rank);
  }
  return hybrid_plan(shape, topology, rank, choice);
}

std::string describe(const Choice& choice, const plan::Shape& shape,
                     const plan::Topology& topology) {
  std::string text(family(choice, shape, topology));
  if (choice.inner == Inner::kPackets) return text + ", in packets";
  if (text == "hybrid") {
    text += concat(" (", kNetworkNames[static_cast<int>(choice.network)], " between hosts)");
  }
  if (choice.inner != Inner::kHost && !topology.is_one_island()) {
    text += choice.inner == Inner::kTrees ? ", with trees inside islands"
                                          : ", with peer access inside islands";
  }
  if (choice.inner == Inner::kRing) text += ", with peer access";
  if (adds_in_turn(choice, topology)) text += ", in turn";
  return choice.one_shot ? text + ", one shot" : text;
}

Selector::Selector(plan::Topology topology, int rank, Policy policy)
    : topology_(std::move(topology)), rank_(rank), policy_(std::move(policy)) {}

const plan::Plan* Selector::select_registered(const Demand& demand) {
  const plan::Shape& shape = demand.shape;
  const bool served = shape.collective == Collective::kAllReduce || has_blocks(shape.collective);
  if (!served || shape.premultiply || policy_.algorithm == "ntrees" ||
      !topology_.island_of(rank_).complete()) {
    return nullptr;
  }
  return &plan_for(shape, {.inner = Inner::kRegistered});
}

const plan::Plan& Selector::plan_for(const plan::Shape& shape, const Choice& choice) {
  const auto found = plans_.find({shape, choice});
  if (found != plans_.end()) return found->second;
  return plans_.emplace(std::pair(shape, choice), write_plan(shape, topology_, rank_, choice))
      .first->second;
}

}  // namespace accl::collectives
