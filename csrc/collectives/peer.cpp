// Plans that a kernel runs from end to end, for one host whose GPUs form one island.
//
// The message is cut into shares, and each share travels its own tree. With a star at each rank
// that is the two-shot direct algorithm, and with a chain from each it is a ring. With trees packed
// to fill a mesh it is N-trees.

#include <algorithm>
#include <limits>

#include "base/types.h"
#include "collectives/algorithms.h"
#include "collectives/tree_emitter.h"

namespace accl::collectives {
namespace {

// Two hops: the root deals a share to each other member, which passes it to the rest.
std::vector<WeightedTree> relays(int members, int root) {
  std::vector<WeightedTree> trees;
  for (int relay = 0; relay < members; ++relay) {
    if (relay == root) continue;
    Parents tree(members, relay);
    tree[relay] = root;
    tree[root] = kRoot;
    trees.push_back({root, 1, tree});
  }
  return trees;
}

// Of a direct reduce: each share is summed in one step, and then goes to the root.
Parents last_hop(int members, int from, int root) {
  Parents tree(members, kLeftOut);
  tree[root] = from;
  tree[from] = kRoot;
  return tree;
}

int chunks_of(std::span<const WeightedTree> trees, Collective collective) {
  int chunks = 0;
  for (const WeightedTree& tree : trees) {
    if (!has_blocks(collective) || tree.root == 0) chunks += tree.weight;
  }
  return chunks;
}

}  // namespace

std::vector<WeightedTree> peer_trees(const plan::Shape& shape, const plan::Island& island,
                                     const Choice& choice) {
  const bool rooted = is_rooted(shape.collective);
  if (choice.inner == Inner::kTrees) {
    if (rooted) return packed(island.lanes, Packing::kFromOne, shape.root);
    return packed(island.lanes,
                  has_blocks(shape.collective) ? Packing::kFromAll : Packing::kSpanning);
  }
  if (rooted && choice.one_shot) return {{shape.root, 1, star(island.size(), shape.root)}};
  if (shape.collective == Collective::kBroadcast) return relays(island.size(), shape.root);
  const auto tree_at = choice.inner == Inner::kRing ? chain : star;
  std::vector<WeightedTree> trees;
  for (int root = 0; root < island.size(); ++root) {
    if (!rooted || root != shape.root) trees.push_back({root, 1, tree_at(island.size(), root)});
  }
  return trees;
}

plan::Plan peer_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                     const Choice& choice) {
  const Collective collective = shape.collective;
  const plan::Island& island = topology.island_of(rank);
  const std::vector<WeightedTree> trees = peer_trees(shape, island, choice);
  const int chunks = chunks_of(trees, collective);
  const int blocks = has_blocks(collective) ? island.size() : 1;
  Builder builder(shape, rank, chunks, chunks * blocks, 0);
  builder.use_kernel(plan::Engine::kKernel);
  if (choice.inner != Inner::kDirect) builder.divide_input();
  const plan::Division division = builder.last_division();
  TreeEmitter tree_emitter(builder, island, topology.ranks_beside(rank),
                           std::numeric_limits<int>::max());

  std::vector<Flow> flows;
  int cell = 0;
  for (const WeightedTree& tree : trees) {
    const auto share = [&](const Region& block) { return block.part(cell % chunks, tree.weight); };
    const Region input = builder.input(collective == Collective::kReduceScatter ? tree.root : 0);
    const Region output = builder.output(collective == Collective::kAllGather ? tree.root : 0);
    Flow& flow = flows.emplace_back(tree.parent, share(input), share(output), cell);
    // Another rank's input has no name here, but it is what ends in the output.
    if (!is_reduction(collective)) flow.source.extent = flow.target.extent;
    if (collective == Collective::kReduce && rank != shape.root) flow.target = {};
    cell += tree.weight;
  }

  const bool sums_elsewhere = collective == Collective::kReduce && trees[0].root != shape.root;
  const bool spreads_sums = collective == Collective::kAllReduce || sums_elsewhere;
  std::vector<Region> sums;
  if (is_reduction(collective)) sums = tree_emitter.gather(flows, division, spreads_sums);
  for (std::size_t index = 0; spreads_sums && index < flows.size(); ++index) {
    Flow& flow = flows[index];
    flow.source = sums[index];
    if (trees[index].root == tree_emitter.me()) flow.target = {};
    if (sums_elsewhere) flow.tree = last_hop(island.size(), trees[index].root, shape.root);
  }
  if (spreads_sums || !is_reduction(collective)) tree_emitter.spread(flows);
  builder.widen(tree_emitter.cells_used());
  return moved_to_kernel(builder.finish(true));
}

plan::Plan registered_plan(const plan::Shape& shape, int ranks, int rank) {
  const Collective collective = shape.collective;
  Builder builder(shape, rank, has_blocks(collective) ? 1 : ranks, 1, 0);
  builder.use_kernel(plan::Engine::kKernel);
  const auto meet = [&](int channel) {
    builder.signal(channel);
    for (int peer = 0; peer < ranks; ++peer) builder.wait(peer, channel);
  };
  const auto mine = [&](const Region& block) {
    return has_blocks(collective) ? block : block.part(rank, 1);
  };
  const Region input = mine(builder.input(collective == Collective::kReduceScatter ? rank : 0));
  const Region output = mine(builder.output(collective == Collective::kAllGather ? rank : 0));

  meet(0);
  std::vector<Region> inputs;
  for (int peer = 0; peer < ranks; ++peer) inputs.push_back(peer == rank ? input : input.of(peer));
  if (is_reduction(collective)) {
    builder.reduce(inputs, output, plan::Division::kWhole);
  } else {
    builder.copy(input, output);
  }
  for (int offset = 1; collective != Collective::kReduceScatter && offset < ranks; ++offset) {
    builder.copy(output, output.of((rank + offset) % ranks));
  }
  meet(1);
  return moved_to_kernel(builder.finish(true));
}

plan::Load tree_load(std::span<const WeightedTree> trees, const plan::Island& island,
                     const plan::Shape& shape) {
  const Collective collective = shape.collective;
  const bool sums_elsewhere = collective == Collective::kReduce && trees[0].root != shape.root;
  const bool goes_up = is_reduction(collective);
  const bool goes_down = collective == Collective::kAllReduce || !goes_up;
  const double chunks = chunks_of(trees, collective);
  plan::LinkVolumes volumes(island.size(), std::vector<double>(island.size()));
  int height = 0;
  for (const WeightedTree& tree : trees) {
    height = std::max(height, height_of(tree.parent));
    if (sums_elsewhere) volumes[tree.root][shape.root] += tree.weight / chunks;
    for (int child = 0; child < island.size(); ++child) {
      const int parent = tree.parent[child];
      if (parent >= 0 && goes_up) volumes[child][parent] += tree.weight / chunks;
      if (parent >= 0 && goes_down) volumes[parent][child] += tree.weight / chunks;
    }
  }
  return {.kernel_rounds = 1.0 + (height * (goes_up && (goes_down || sums_elsewhere) ? 2 : 1)),
          .lane_volume = plan::busiest_link(volumes, island).per_lane()};
}

plan::Load peer_load(const plan::Shape& shape, const plan::Island& island, const Choice& choice) {
  plan::Load load = tree_load(peer_trees(shape, island, choice), island, shape);
  load.gpu_volume = has_blocks(shape.collective) ? 2.0 * island.size() : 4;
  return load;
}

}  // namespace accl::collectives
