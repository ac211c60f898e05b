// A slice is divided into shards. On each host one rank carries each shard: it sums the shard over
// the host's slots, runs a flat algorithm with the shard's carriers on the other hosts, and leaves
// the result in a slot for its neighbours to copy. So a byte crosses a host's link only as often as
// in the flat algorithm among hosts, and all of a host's ranks share the summing and the sockets.
//
// On one host there is no network stage: that is the direct algorithm, or CPU-Reduce for buffers on
// a GPU. With every rank taken as a host of its own, only the flat algorithm is left.
// GPUs that are linked first sum a shard among themselves, and share its result: see IslandStage.
//
// With compression, a host's sum is stored in narrow cells. The flat algorithm runs unchanged among
// those, and its result is widened. A reduce_scatter's total crosses no link, so it is not rounded.

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "base/narrow.h"
#include "base/numbers.h"
#include "base/types.h"
#include "collectives/algorithms.h"
#include "collectives/island_stage.h"
#include "collectives/network.h"

namespace accl::collectives {
namespace {

using plan::Division;

constexpr int kStaged = 0;  // The signal that a rank's input is in its slot.
constexpr int kDone = 1;    // The signal that its shards' results are in slots.

// Where there is a block for each rank, its shard is the rank's place on its host.
struct Layout {
  int shards = 1;
  int shard_chunks = 1;
  int chunks = 1;
  int shards_per_rank = 1;
  int fixed_cells = 1;
  int scratch_cells = 0;
  int sum_cells = 0;          // More scratch, for a compressed call's sums.
  bool packs_blocks = false;  // Whether a shard's blocks must lie side by side, to share messages.
  FlatCost network;

  Layout(const plan::Shape& shape, const plan::Topology& topology, const Choice& choice) {
    const Collective collective = shape.collective;
    const int hosts = choice.flat ? topology.size() : topology.host_count();
    if (!choice.flat && (has_blocks(collective) || !choice.one_shot)) {
      shards = topology.most_per_host();
      shards_per_rank = static_cast<int>(divide_up(shards, topology.fewest_per_host()));
    }
    if (collective == Collective::kAllReduce) shard_chunks = all_reduce_parts(choice, hosts);
    if (!has_blocks(collective)) chunks = shards * shard_chunks;
    network = network_cost(collective, choice, hosts);
    packs_blocks = has_blocks(collective) && choice.network == Network::kHalving && hosts > 3;

    const bool gathers_on_host =
        collective == Collective::kAllGather && hosts == 1 && choice.inner == Inner::kHost;
    fixed_cells = has_blocks(collective) && !gathers_on_host ? topology.size() : chunks;
    scratch_cells = shards_per_rank * network.scratch;
    // Shards that most hosts have no rank for are nearly empty, and these two take in one cell for
    // each block or host at most.
    if (has_blocks(collective) && choice.network != Network::kHalving) {
      scratch_cells = std::min(scratch_cells, topology.size());
    }
    if (shape.compression == Compression::kNone) return;
    sum_cells = has_blocks(collective) ? std::min(shards_per_rank * hosts, topology.size())
                                       : shards_per_rank * shard_chunks;
  }
};

// The cell for each block.
std::vector<int> block_cells(const plan::Topology& hosts, const Layout& layout) {
  std::vector<int> cells(hosts.size());
  std::iota(cells.begin(), cells.end(), 0);
  int next = 0;
  for (int shard = 0; layout.packs_blocks && shard < layout.shards; ++shard) {
    for (int host = 0; host < hosts.host_count(); ++host) {
      const std::span<const int> ranks = hosts.ranks_on(host);
      if (std::cmp_less(shard, ranks.size())) cells[ranks[shard]] = next++;
    }
  }
  return cells;
}

class Hybrid {
 public:
  Hybrid(const plan::Shape& shape, const plan::Topology& hosts, int rank, const Choice& choice)
      : shape_(shape),
        hosts_(hosts),
        rank_(rank),
        choice_(choice),
        layout_(shape, hosts, choice),
        cells_(block_cells(hosts, layout_)),
        local_(hosts.ranks_beside(rank)),
        builder_(shape, rank, layout_.chunks, layout_.fixed_cells,
                 layout_.scratch_cells + layout_.sum_cells),
        islands_(builder_, hosts, choice.inner) {}

  plan::Plan write() {
    if (shape_.collective == Collective::kAllGather) {
      all_gather();
    } else if (choice_.keeps_own_block) {
      reduce_scatter_without_own_block();
    } else if (shape_.collective == Collective::kReduceScatter) {
      reduce_scatter();
    } else if (shape_.collective == Collective::kBroadcast) {
      broadcast();
    } else {
      reduce();
    }
    islands_.finish();
    plan::Plan plan = builder_.finish(!is_rooted(shape_.collective));
    plan.passes_cells_on = passes_back();
    plan.has_kernel_steps = choice_.inner != Inner::kHost;
    return plan;
  }

 private:
  bool crosses() const { return hosts_.host_count() > 1; }
  bool compresses() const { return shape_.compression != Compression::kNone; }
  bool alone() const { return local_.size() == 1; }
  bool on_root_host() const { return hosts_.host_of(rank_) == hosts_.host_of(shape_.root); }
  bool guards() const { return shape_.guard_range && crosses() && !builder_.divides_input(); }
  // A copy fills a slot that others read faster than a reduction does: see copy_for_peer.
  bool sums_into_output() const {
    return shape_.collective == Collective::kAllReduce && !shape_.on_device && !crosses();
  }
  // Of two ranks, each puts its sum in the cell that it has just read, where the other looks for
  // it.
  bool passes_back() const { return sums_into_output() && layout_.shards == 2; }
  Division last_division() const { return guards() ? Division::kLate : builder_.last_division(); }

  int carrier(int host, int shard) const {
    const std::span<const int> ranks = hosts_.ranks_on(host);
    const bool rooted_here = is_rooted(shape_.collective) && host == hosts_.host_of(shape_.root);
    return ranks[(shard + (rooted_here ? hosts_.local_index(shape_.root) : 0)) % ranks.size()];
  }
  int carrier(int shard) const { return carrier(hosts_.host_of(rank_), shard); }

  std::vector<int> my_shards() const {
    std::vector<int> shards;
    for (int shard = 0; shard < layout_.shards; ++shard) {
      if (carrier(shard) == rank_) shards.push_back(shard);
    }
    return shards;
  }

  Team team(int shard) const {
    Team team{.me = hosts_.host_of(rank_)};
    for (int host = 0; host < hosts_.host_count(); ++host)
      team.ranks.push_back(carrier(host, shard));
    return team;
  }

  // One part for each host: `region_of` its rank in this shard, if it has that many ranks.
  template <typename RegionOf>
  std::vector<Region> block_parts(int shard, const RegionOf& region_of) const {
    std::vector<Region> parts(hosts_.host_count());
    for (int host = 0; host < hosts_.host_count(); ++host) {
      const std::span<const int> ranks = hosts_.ranks_on(host);
      if (std::cmp_less(shard, ranks.size())) parts[host] = region_of(ranks[shard]);
    }
    return parts;
  }

  int shard_cell(int shard) const { return shard * layout_.shard_chunks; }
  Region shard_of(const Region& block, int shard) const {
    return block.part(shard_cell(shard), layout_.shard_chunks);
  }

  // Where a shard's result is left. For a GPU all shards meet in one slot, to go back in one copy,
  // unless that would have ranks write their sums to another NUMA node.
  Region result_of(int shard) const {
    const Region output = shard_of(builder_.output(0), shard);
    const bool only_mine = shape_.collective == Collective::kReduce
                               ? rank_ == shape_.root && carrier(shard) == rank_
                               : alone();
    if (only_mine && !shape_.on_device) return output;
    if (passes_back()) return output.in_cells(rank_, shard_cell(shard));
    const bool meets = shape_.on_device && !hosts_.spans_numa_nodes();
    return output.in_cells(meets ? local_.front() : carrier(shard), shard_cell(shard));
  }

  void offer(const Region& input, int cell, int shard) {
    if (carrier(shard) != rank_ || builder_.stages_input()) islands_.offer(input, cell, shard);
  }

  // A carrier waits only for the ranks whose slots it reads.
  void meet_after_staging() {
    if (alone()) return;
    builder_.signal(kStaged);
    std::set<int> leaders;
    for (const int shard : my_shards()) {
      for (const int leader : islands_.leaders(shard)) leaders.insert(leader);
    }
    for (const int leader : leaders) builder_.wait(leader, kStaged);
  }

  // Sums what this host's ranks offered in `cell`. Returns where the sum is: in `target`, unless
  // there was nothing to do.
  Region sum_on_host(const Region& input, int cell, int shard, const Region& target) {
    std::vector<Region> sources;
    for (const int peer : islands_.leaders(shard)) {
      const bool unstaged = peer == rank_ && !builder_.stages_input();
      sources.push_back(unstaged ? input : input.in_cells(peer, cell));
    }
    if (crosses() && sources.size() == 1 && !guards() && !compresses()) return sources.front();
    const Division partial = guards() ? Division::kEarly : Division::kNone;
    builder_.reduce(sources, target, crosses() ? partial : last_division());
    return target;
  }

  // In host memory each rank starts at its own shard, so that they do not all read one slot at
  // once.
  void collect_shards() {
    const int start = shape_.on_device ? 0 : hosts_.local_index(rank_);
    for (int offset = 0; offset < layout_.shards; ++offset) {
      const int shard = (start + offset) % layout_.shards;
      if (carrier(shard) == rank_ && sums_into_output()) continue;
      builder_.wait(carrier(shard), kDone);
      const Region output = shard_of(builder_.output(0), shard);
      if (shape_.collective == Collective::kReduce) {
        builder_.copy(result_of(shard), output);
      } else {
        islands_.deliver(result_of(shard), output, shard_cell(shard), shard);
      }
    }
  }

  // Both reduce and all_reduce.
  void reduce() {
    const bool to_all = shape_.collective == Collective::kAllReduce;
    for (int shard = 0; shard < layout_.shards; ++shard) {
      offer(shard_of(builder_.input(0), shard), shard_cell(shard), shard);
    }
    meet_after_staging();
    for (const int shard : my_shards()) {
      const Region result = compresses() ? builder_.scratch(result_of(shard)) : result_of(shard);
      const Region sum =
          sum_on_host(shard_of(builder_.input(0), shard), shard_cell(shard), shard,
                      sums_into_output() ? shard_of(builder_.output(0), shard) : result);
      if (!crosses()) {
        builder_.copy(sum,
                      passes_back() ? sum.in_cells(local_[1 - shard], shard_cell(shard)) : result);
        continue;
      }
      if (to_all) {
        network_all_reduce(builder_, team(shard), choice_, sum, result, last_division());
        builder_.copy(result, result_of(shard));
      } else {
        tree_reduce(builder_, team(shard), tree_of(choice_.network), hosts_.host_of(shape_.root),
                    sum, result, last_division());
      }
    }
    if (!alone()) builder_.signal(kDone);
    if (to_all || rank_ == shape_.root) collect_shards();
  }

  void reduce_scatter() {
    // In the order of their cells, which lets a copy engine take many as one rectangle.
    std::vector<int> blocks(hosts_.size());
    for (int block = 0; block < hosts_.size(); ++block) blocks[cells_[block]] = block;
    for (const int block : blocks) {
      offer(builder_.input(block), cells_[block], hosts_.local_index(block));
    }
    meet_after_staging();
    const Region output = builder_.output(0);
    const Region result = shape_.on_device ? output.in_cells(rank_, cells_[rank_]) : output;
    for (const int shard : my_shards()) {
      const std::vector<Region> sums = block_parts(shard, [&](int block) {
        const Region input = builder_.input(block);
        const int cell = cells_[block];
        if (compresses()) return sum_on_host(input, cell, shard, builder_.scratch(input));
        const Region home = crosses() ? input.in_cells(rank_, cell) : result;
        const Region sum = sum_on_host(input, cell, shard, home);
        if (!layout_.packs_blocks || sum.in_slot()) return sum;
        builder_.copy(sum, home);
        return home;
      });
      if (!crosses()) continue;
      const Region wanted = shard == hosts_.local_index(rank_) ? result : Region{};
      scatterer_of(choice_.network)
          .reduce_scatter(builder_, team(shard), sums, wanted, last_division());
    }
    builder_.copy(result, output);
  }

  void reduce_scatter_without_own_block() {
    const Region own = builder_.input(rank_);
    std::vector<Region> others;
    for (const int peer : local_) {
      if (peer == rank_) continue;
      builder_.stage(builder_.input(peer), builder_.input(peer).in_cells(rank_, peer));
      others.push_back(own.in_cells(peer, rank_));
    }
    meet_after_staging();
    const Region sum = others.size() == 1 ? others.front() : own.in_cells(rank_, rank_);
    if (others.size() > 1) builder_.reduce(others, sum, Division::kNone);
    builder_.reduce(std::array{sum, own}, builder_.output(0), last_division());
  }

  void all_gather() {
    const auto home_of = [&](int block) {
      const Region output = builder_.output(block);
      if (alone() && !shape_.on_device && !layout_.packs_blocks) return output;
      if (!crosses()) return output.in_cells(block, 0);
      const bool is_local = hosts_.host_of(block) == hosts_.host_of(rank_);
      return output.in_cells(is_local ? block : carrier(hosts_.local_index(block)), cells_[block]);
    };
    builder_.stage(builder_.input(0), home_of(rank_));
    if (crosses()) {
      for (const int shard : my_shards()) {
        scatterer_of(choice_.network)
            .all_gather(builder_, team(shard), block_parts(shard, home_of));
      }
    }
    if (!alone()) builder_.signal(kDone);
    if (home_of(rank_).in_slot() && !islands_.has_emitter()) {
      builder_.copy(builder_.input(0), builder_.output(rank_));
    }
    for (int offset = 0; offset < layout_.shards; ++offset) {
      const int shard = (hosts_.local_index(rank_) + offset) % layout_.shards;
      builder_.wait(carrier(shard), kDone);
      for (const Region& home : block_parts(shard, home_of)) {
        const int block = home.extent.first.index;
        if (home.empty() || (block == rank_ && !islands_.has_emitter())) continue;
        const Region source = block == rank_ ? Region{builder_.input(0).place, home.extent} : home;
        islands_.deliver(source, builder_.output(block), block, shard);
      }
    }
  }

  void broadcast() {
    const bool is_root = rank_ == shape_.root;
    Region source = builder_.input(0);
    if (on_root_host() && (shape_.on_device || !alone())) source = source.in_cells(shape_.root, 0);
    if (is_root) {
      builder_.stage(builder_.input(0), source);
      builder_.signal(kStaged);
    } else if (on_root_host()) {
      builder_.wait(shape_.root, kStaged);
    }
    for (const int shard : crosses() ? my_shards() : std::vector<int>()) {
      tree_broadcast(builder_, team(shard), tree_of(choice_.network), hosts_.host_of(shape_.root),
                     on_root_host() ? shard_of(source, shard) : result_of(shard));
    }
    if (on_root_host() && islands_.has_emitter()) {
      for (int shard = 0; shard < layout_.shards; ++shard) {
        islands_.deliver(shard_of(source, shard), shard_of(builder_.output(0), shard),
                         shard_cell(shard), shard);
      }
    } else if (on_root_host()) {
      builder_.copy(is_root ? builder_.input(0) : source, builder_.output(0));
    } else {
      builder_.signal(kDone);
      collect_shards();
    }
  }

  const plan::Shape& shape_;
  const plan::Topology& hosts_;
  int rank_;
  Choice choice_;
  Layout layout_;
  std::vector<int> cells_;
  std::span<const int> local_;
  Builder builder_;
  IslandStage islands_;
};

// A flat algorithm among ranks that share hosts has no leg that is only the network's.
plan::Shape as_served(plan::Shape shape, const plan::Topology& topology, const Choice& choice) {
  if (choice.flat && topology.most_per_host() > 1) shape.compression = Compression::kNone;
  return shape;
}

// Of a ring of all ranks in order, how many links leave each host.
std::vector<int> ring_exits(const plan::Topology& topology) {
  std::vector<int> exits(topology.host_count());
  for (int rank = 0; rank < topology.size(); ++rank) {
    const int host = topology.host_of(rank);
    if (host != topology.host_of((rank + 1) % topology.size())) ++exits[host];
  }
  return exits;
}

}  // namespace

plan::Plan hybrid_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                       const Choice& choice) {
  const plan::Shape served = as_served(shape, topology, choice);
  if (!choice.flat) return Hybrid(served, topology, rank, choice).write();
  return Hybrid(served, plan::Topology::uniform(topology.size(), 1), rank, choice).write();
}

int hybrid_cells(const plan::Shape& shape, const plan::Topology& topology, const Choice& choice) {
  const Layout layout(as_served(shape, topology, choice), topology, choice);
  return layout.fixed_cells + layout.scratch_cells + layout.sum_cells;
}

plan::Load hybrid_load(const plan::Shape& shape, const plan::Topology& topology,
                       const Choice& choice) {
  const plan::Shape served = as_served(shape, topology, choice);
  const Layout layout(served, topology, choice);
  const double on_wire = layout.network.volume / narrowing_of(served.compression);
  const double local = choice.flat ? 1 : topology.most_per_host();
  const double blocks = has_blocks(shape.collective) ? topology.size() : 1;
  // A flat algorithm is charged as if all of a rank's traffic left the host, as it may.
  double teams_per_host = choice.flat ? topology.most_per_host() : layout.shards;
  double hops = layout.network.hops;
  if (choice.flat && choice.network == Network::kRing) {
    const std::vector<int> exits = ring_exits(topology);
    teams_per_host = std::ranges::max(exits);
    hops *= std::reduce(exits.begin(), exits.end(), 0.0) / topology.size();
  }
  const int cells = layout.fixed_cells + layout.scratch_cells + layout.sum_cells;
  const double summed = is_reduction(shape.collective) ? local / layout.shards : 0;
  plan::Load load{.signals = local > 1 ? 2.0 : layout.network.hops - hops,
                  .hops = hops,
                  .messages = layout.network.messages * layout.shards_per_rank,
                  .memory_volume = blocks * (summed + (shape.on_device ? 1 : 2)),
                  .pcie_volume = shape.on_device ? blocks - (choice.keeps_own_block ? 1 : 0) : 0,
                  .slot_volume = 1.0 * cells / layout.chunks,
                  .network_volume = on_wire * teams_per_host / layout.chunks,
                  .socket_volume = on_wire * layout.shards_per_rank / layout.chunks,
                  .staged = shape.on_device};
  if (choice.inner != Inner::kHost) add_island_load(load, shape, topology, choice.inner);
  // Each part that arrives to be summed is read, and so is what it is added to.
  const double arriving = 1.0 * layout.scratch_cells / layout.chunks;
  load.memory_volume += 2 * arriving / narrowing_of(served.compression);
  if (served.compression != Compression::kNone) {
    // The host's sums are rounded, and those and what arrives are widened.
    load.converted_volume = (2.0 * layout.sum_cells / layout.chunks) + arriving;
  }
  return load;
}

}  // namespace accl::collectives
