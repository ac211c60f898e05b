#include "collectives/tree_emitter.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <tuple>
#include <utility>

namespace accl::collectives {
namespace {

// The most hops from a leaf up to `member`.
int height_below(const Parents& tree, int member) {
  int height = 0;
  for (int child = 0; std::cmp_less(child, tree.size()); ++child) {
    if (tree[child] == member) height = std::max(height, 1 + height_below(tree, child));
  }
  return height;
}

int rounds_of(std::span<const Flow> flows) {
  int rounds = 0;
  for (const Flow& flow : flows) rounds = std::max(rounds, height_of(flow.tree));
  return rounds;
}

}  // namespace

Parents star(int members, int root) {
  Parents tree(members, root);
  tree[root] = kRoot;
  return tree;
}

Parents chain(int members, int root) {
  Parents tree(members);
  for (int member = 0; member < members; ++member) tree[member] = (member + members - 1) % members;
  tree[root] = kRoot;
  return tree;
}

int depth_of(const Parents& tree, int member) {
  int depth = 0;
  for (; tree[member] >= 0; member = tree[member]) ++depth;
  return depth;
}

int height_of(const Parents& tree) {
  int height = 0;
  for (int member = 0; std::cmp_less(member, tree.size()); ++member) {
    height = std::max(height, depth_of(tree, member));
  }
  return height;
}

const std::vector<WeightedTree>& packed(const Mesh& lanes, Packing packing, int root) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::tuple<Mesh, Packing, int>, std::vector<WeightedTree>>;
  const std::scoped_lock lock(mutex);
  std::vector<WeightedTree>& trees = known[{lanes, packing, root}];
  if (!trees.empty()) return trees;
  if (packing == Packing::kSpanning) {
    trees = pack_spanning_trees(lanes);
  } else if (packing == Packing::kFromOne) {
    trees = pack_trees_from(lanes, root);
  } else {
    trees = pack_trees_from_all(lanes, packing == Packing::kOneFromEach ? 1 : 0);
  }
  return trees;
}

TreeEmitter::TreeEmitter(Builder& builder, const plan::Island& island, std::span<const int> host,
                         int most_cells)
    : builder_(builder),
      most_cells_(island.kind == plan::Island::Kind::kPcie ? most_cells : 0),
      free_cells_(island.size()),
      awaited_(island.size()) {
  for (const int place : island.places) ranks_.push_back(host[place]);
  me_ = static_cast<int>(std::ranges::find(ranks_, builder.rank()) - ranks_.begin());
}

void TreeEmitter::wait(int member) {
  if (!awaited_[member]) builder_.wait(ranks_[member], channel_ - 1);
  awaited_[member] = true;
}

void TreeEmitter::end_round() {
  builder_.signal(channel_++);
  awaited_.assign(awaited_.size(), false);
}

// Every member works this out for all, so they agree, in whatever order they list the flows.
std::vector<TreeEmitter::Cells> TreeEmitter::lay_out(std::span<const Flow> flows, bool goes_up,
                                                     bool keeps) {
  std::vector<Cells> pulled(flows.size());
  std::vector<Cells> pushed(flows.size(),
                            {std::vector<Region>(size()), std::vector<Region>(size())});
  std::vector<std::size_t> order(flows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return flows[index].cell; });
  std::vector<int> free = free_cells_;
  for (const std::size_t index : order) {
    const Flow& flow = flows[index];
    const auto take = [&](int member) {
      const int cell = std::exchange(free[member], free[member] + flow.source.chunks());
      return flow.source.on_gpu(ranks_[member], cell);
    };
    Cells& fixed = pulled[index];
    Cells& taken = pushed[index];
    for (int member = 0; member < size(); ++member) {
      const int parent = flow.tree[member];
      fixed.own.push_back(flow.source.on_gpu(ranks_[member], flow.cell));
      fixed.edge.push_back(goes_up || parent < 0 ? fixed.own.back()
                                                 : flow.source.on_gpu(ranks_[parent], flow.cell));
      if (parent >= 0) taken.edge[member] = take(goes_up ? parent : member);
      const bool stages = builder_.alters_input() && height_below(flow.tree, member) != 0;
      if (goes_up && (stages || (keeps && parent == kRoot))) taken.own[member] = take(member);
    }
  }
  pushes_ = most_cells_ != 0 && std::ranges::max(free) <= most_cells_;
  if (!pushes_) return pulled;
  free_cells_ = std::move(free);
  return pushed;
}

Region TreeEmitter::sum(const Flow& flow, const Cells& cells, plan::Division division, bool keeps) {
  std::vector<Region> sources;
  for (int member = 0; member < size(); ++member) {
    if (member == me_) sources.push_back(builder_.alters_input() ? cells.own[me_] : flow.source);
    if (flow.tree[member] == me_) sources.push_back(cells.edge[member]);
  }
  if (flow.tree[me_] != kRoot) {
    builder_.reduce(sources, cells.edge[me_], plan::Division::kNone);
    return flow.source;
  }
  const bool needs_cells = keeps && (!pushes_ || flow.target.empty());
  const Region total = needs_cells ? cells.own[me_] : flow.target;
  builder_.reduce(sources, total, division);
  builder_.copy(total, flow.target);
  return total;
}

std::vector<Region> TreeEmitter::gather(std::span<const Flow> flows, plan::Division division,
                                        bool keeps) {
  const std::vector<Cells> cells = lay_out(flows, true, keeps);
  std::vector<Region> sums;
  for (const Flow& flow : flows) sums.push_back(flow.source);
  for (std::size_t place = 0; place < flows.size(); ++place) {
    // In their own order, neighbouring copies into this rank's slot become one.
    const std::size_t index = pushes_ ? rotated(place, flows.size()) : place;
    const Flow& flow = flows[index];
    if (height_below(flow.tree, me_) == 0) {
      builder_.stage(flow.source, cells[index].edge[me_]);
    } else if (builder_.alters_input()) {
      builder_.stage(flow.source, cells[index].own[me_]);
    }
  }
  for (int round = 1; round <= rounds_of(flows); ++round) {
    end_round();
    std::vector<std::size_t> due;
    for (std::size_t index = 0; index < flows.size(); ++index) {
      if (height_below(flows[index].tree, me_) != round) continue;
      due.push_back(index);
      for (int member = 0; member < size(); ++member) {
        if (flows[index].tree[member] == me_) wait(member);
      }
    }
    for (const std::size_t index : due)
      sums[index] = sum(flows[index], cells[index], division, keeps);
  }
  return sums;
}

void TreeEmitter::spread(std::span<const Flow> flows) {
  const std::vector<Cells> cells = lay_out(flows, false, false);
  for (int round = 0; round <= rounds_of(flows); ++round) {
    if (round > 0) end_round();
    std::vector<std::size_t> due;
    for (std::size_t index = 0; index < flows.size(); ++index) {
      const Parents& tree = flows[index].tree;
      if (tree[me_] == kLeftOut || depth_of(tree, me_) != round) continue;
      due.push_back(index);
      if (round > 0) wait(tree[me_]);
    }
    for (std::size_t place = 0; place < due.size(); ++place) {
      const std::size_t index = due[rotated(place, due.size())];
      const Flow& flow = flows[index];
      const Cells& places = cells[index];
      Region from = round > 0 ? places.edge[me_] : flow.source;
      // Children that pull all read the same cells, so this is then one copy.
      for (int offset = 1; offset < size(); ++offset) {
        const int child = (me_ + offset) % size();
        if (flow.tree[child] != me_) continue;
        builder_.copy(from, places.edge[child]);
        if (!pushes_) from = places.edge[child];
      }
      builder_.copy(from, flow.target);
    }
  }
}

}  // namespace accl::collectives
