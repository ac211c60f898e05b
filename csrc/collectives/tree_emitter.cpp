#include "collectives/tree_emitter.h"

#include <algorithm>
#include <map>
#include <mutex>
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

TreeEmitter::TreeEmitter(Builder& builder, const plan::Island& island, std::span<const int> host)
    : builder_(builder), awaited_(island.size()) {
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

void TreeEmitter::sum(const Flow& flow, plan::Division division, bool keeps) {
  const Region own = own_cells(flow.source, flow.cell);
  std::vector<Region> sources;
  for (int member = 0; member < size(); ++member) {
    if (member == me_) sources.push_back(builder_.alters_input() ? own : flow.source);
    if (flow.tree[member] == me_) sources.push_back(flow.source.on_gpu(ranks_[member], flow.cell));
  }
  if (flow.tree[me_] != kRoot) {
    builder_.reduce(sources, own, plan::Division::kNone);
    return;
  }
  builder_.reduce(sources, keeps ? own : flow.target, division);
  if (keeps) builder_.copy(own, flow.target);
}

void TreeEmitter::gather(std::span<const Flow> flows, plan::Division division, bool keeps) {
  for (const Flow& flow : flows) {
    if (builder_.alters_input() || height_below(flow.tree, me_) == 0) {
      builder_.stage(flow.source, own_cells(flow.source, flow.cell));
    }
  }
  for (int round = 1; round <= rounds_of(flows); ++round) {
    end_round();
    std::vector<const Flow*> due;
    for (const Flow& flow : flows) {
      if (height_below(flow.tree, me_) != round) continue;
      due.push_back(&flow);
      for (int member = 0; member < size(); ++member) {
        if (flow.tree[member] == me_) wait(member);
      }
    }
    for (const Flow* flow : due) sum(*flow, division, keeps);
  }
}

void TreeEmitter::spread(std::span<const Flow> flows) {
  for (int round = 0; round <= rounds_of(flows); ++round) {
    if (round > 0) end_round();
    std::vector<const Flow*> due;
    for (const Flow& flow : flows) {
      if (flow.tree[me_] == kLeftOut || depth_of(flow.tree, me_) != round) continue;
      due.push_back(&flow);
      if (round > 0) wait(flow.tree[me_]);
    }
    // Members start at different flows, so that they do not all read one GPU at once.
    std::ranges::rotate(due, due.begin() + (std::ssize(due) * me_ / size()));
    for (const Flow* flow : due) {
      Region from = flow->source;
      if (round > 0) from = from.on_gpu(ranks_[flow->tree[me_]], flow->cell);
      if (std::ranges::count(flow->tree, me_) != 0) {
        const Region own = own_cells(from, flow->cell);
        builder_.copy(from, own);
        from = own;
      }
      builder_.copy(from, flow->target);
    }
  }
}

}  // namespace accl::collectives
