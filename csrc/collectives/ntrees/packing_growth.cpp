// Grows all trees together, a level at a time, without ever blocking one.
//
// By Edmonds' theorem, unfinished trees can be finished if, for each GPU, all the trees that lack
// it have paths to it that fit in the room together. Edges into one GPU affect only the cuts around
// that GPU. So it can join every tree whose path is a single edge, and by Lovász's proof of the
// theorem some GPU always can. A min-cost flow finds the paths with the most single edges.

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives::packing {
namespace {

// The flow has three nodes for each GPU: the GPU, and two doors through which a tree that holds it
// can start a path there. The near door is free, and means that the GPU becomes the target's
// parent. The far door costs one.
constexpr int kNear = kMostGpus;
constexpr int kFar = 2 * kMostGpus;
constexpr int kNodes = 3 * kMostGpus;

using Nodes = std::uint64_t;
constexpr Nodes only(int node) { return Nodes{1} << node; }
constexpr Nodes kFarDoors = only(kNodes) - only(kFar);

struct PartialTree {
  WeightedTree tree;
  std::array<int, kMostGpus> depth{};
  // In the order they joined.
  std::vector<int> gpus;
  Nodes held = 0;

  void add(int gpu, int parent) {
    tree.parent[gpu] = parent;
    depth[gpu] = parent < 0 ? 0 : depth[parent] + 1;
    gpus.push_back(gpu);
    held |= only(gpu);
  }
};

struct Path {
  PartialTree* partial_tree;
  Nodes doors;
};

// Paths from trees to one target.
class Flow {
 public:
  Flow(const Room& room, int target, bool two_way) : target_(target) {
    for (int a = 0; a < std::ssize(room); ++a) {
      for (int b = 0; b < std::ssize(room); ++b) widen(a, b, room[a][b]);
      widen(kNear + a, a, room[a][target] + (two_way ? room[target][a] : 0));
      widen(kFar + a, a, kUnlimited);
    }
  }

  bool has_near_door(int gpu) const { return room_[kNear + gpu][gpu] > 0; }
  const std::vector<Path>& through_near_door(int gpu) const { return through_[kNear + gpu]; }

  // Adds the path if that needs no far door, moving others as needed.
  bool add_near(const Path& path) {
    if (search(path, kFarDoors | dead_ends_, 0)) return true;
    dead_ends_ |= seen_;
    return false;
  }

  // For the paths that add_near refused. Costs only rise as paths are added, so none is free.
  void add_far(const Path& path) { require(search(path, 0, 1), "every tree can reach every GPU"); }

 private:
  static constexpr int kUnlimited = 1 << 20;

  void widen(int from, int to, int by) {
    room_[from][to] += by;
    open_[from] = room_[from][to] > 0 ? open_[from] | only(to) : open_[from] & ~only(to);
  }

  // Bellman-Ford, which stops early at a route that costs `least`.
  bool search(const Path& path, Nodes barred, int least) {
    std::array<int, kNodes> cost;
    // Indexed by cost + kMostGpus: nodes that are known to cost no more.
    std::array<Nodes, 2 * kMostGpus + 2> settled{};
    std::array<std::uint8_t, 64> queue;
    unsigned head = 0;
    unsigned tail = 0;
    Nodes queued = 0;
    seen_ = 0;
    const auto offer = [&](Nodes nodes, int from, int price) {
      nodes &= ~barred & ~settled[price + kMostGpus];
      settled[price + kMostGpus] |= nodes;
      for (; nodes != 0; nodes &= nodes - 1) {
        const int node = std::countr_zero(nodes);
        if ((seen_ & only(node)) != 0 && cost[node] <= price) continue;
        seen_ |= only(node);
        cost[node] = price;
        before_[node] = from;
        if ((queued & only(node)) == 0) queue[tail++ % queue.size()] = node;
        queued |= only(node);
      }
    };
    const auto arrived = [&] { return (seen_ & only(target_)) != 0; };

    for (const int gpu : path.partial_tree->gpus) {
      offer(path.doors & (only(kNear + gpu) | only(kFar + gpu)), -1, 0);
    }
    while (head != tail && (!arrived() || cost[target_] > least)) {
      const int node = queue[head++ % queue.size()];
      queued &= ~only(node);
      if (node == target_) continue;
      if (node < kNear) {
        offer(open_[node] & ~kFarDoors, node, cost[node]);
        offer(open_[node] & kFarDoors, node, cost[node] - 1);
      } else {
        offer(open_[node], node, cost[node] + (node >= kFar ? 1 : 0));
        offer(other_doors_[node], node, cost[node]);
      }
    }
    if (arrived()) follow_route(path);
    return arrived();
  }

  void follow_route(const Path& path) {
    int node = target_;
    for (int from = before_[node]; from >= 0; node = from, from = before_[node]) {
      if (from >= kNear && node >= kNear) {
        change_door(from, node);
      } else {
        widen(from, node, -1);
        widen(node, from, 1);
      }
    }
    enter(node, path);
  }

  void enter(int door, const Path& path) {
    through_[door].push_back(path);
    other_doors_[door] |= path.doors;
  }

  // The latest path that can change does, as earlier ones have the better claim.
  void change_door(int from, int to) {
    std::vector<Path>& paths = through_[from];
    auto moved = paths.end() - 1;
    while ((moved->doors & only(to)) == 0) --moved;
    enter(to, *moved);
    paths.erase(moved);
    other_doors_[from] = 0;
    for (const Path& path : paths) other_doors_[from] |= path.doors;
  }

  int target_;
  std::array<std::array<int, kNodes>, kNodes> room_{};
  std::array<Nodes, kNodes> open_{};
  // For each door, the paths through it, and the doors that one of them could use instead.
  std::array<std::vector<Path>, kNodes> through_;
  std::array<Nodes, kNodes> other_doors_{};
  std::array<int, kNodes> before_{};
  Nodes seen_ = 0;
  Nodes dead_ends_ = 0;
};

// Takes the room for edges into `target`. Two-way room that points the wrong way is turned by
// reversing a cycle, which leaves the room across every cut as it was.
void take_room(Room& room, int target, std::vector<int> edges) {
  const int gpus = std::ssize(room);
  for (int parent = 0; parent < gpus; ++parent) {
    const int ready = std::min(edges[parent], room[parent][target]);
    room[parent][target] -= ready;
    edges[parent] -= ready;
    room[target][parent] -= edges[parent];
  }
  for (int parent = 0; parent < gpus; ++parent) {
    while (edges[parent] > 0) {
      const int turned = reverse_path(room, parent, target, edges[parent]);
      require(turned > 0, "an edge against its room lies on a cycle");
      edges[parent] -= turned;
    }
  }
}

// Adds `target` to as many trees as can take it at `level` or above. Returns how many.
int join(std::vector<PartialTree>& partial_trees, Room& room, int target, int level,
         const Growth& growth) {
  Flow flow(room, target, growth.two_way);
  std::vector<Path> paths;
  for (PartialTree& partial_tree : partial_trees) {
    if ((partial_tree.held & only(target)) != 0) continue;
    Nodes doors = partial_tree.held << kFar;
    for (const int gpu : partial_tree.gpus) {
      if (partial_tree.depth[gpu] < level && flow.has_near_door(gpu)) doors |= only(kNear + gpu);
    }
    paths.push_back({&partial_tree, doors});
  }
  if (growth.small_first) {
    std::ranges::sort(paths, {}, [](const Path& path) {
      return std::pair(path.partial_tree->gpus.size(), path.partial_tree);
    });
  }
  std::vector<Path> far;
  for (const Path& path : paths) {
    if ((path.doors & ~kFarDoors) == 0 || !flow.add_near(path)) far.push_back(path);
  }
  if (far.size() == paths.size()) return 0;
  for (const Path& path : far) flow.add_far(path);

  std::vector<int> edges(room.size());
  for (int parent = 0; parent < std::ssize(room); ++parent) {
    for (const Path& path : flow.through_near_door(parent)) path.partial_tree->add(target, parent);
    edges[parent] = std::ssize(flow.through_near_door(parent));
  }
  take_room(room, target, edges);
  return std::reduce(edges.begin(), edges.end());
}

}  // namespace

std::vector<WeightedTree> grow_trees(Room room, const std::vector<int>& roots,
                                     const Growth& growth) {
  const int gpus = std::ssize(room);
  std::vector<PartialTree> partial_trees;
  for (int root = 0; root < gpus; ++root) {
    PartialTree seed{{root, 1, std::vector<int>(gpus)}};
    seed.add(root, -1);
    partial_trees.insert(partial_trees.end(), roots[root], seed);
  }
  for (int level = 1, missing = std::ssize(partial_trees) * (gpus - 1); missing > 0; ++level) {
    int joined = 0;
    for (const int target : growth.order)
      joined += join(partial_trees, room, target, level, growth);
    require(joined > 0, "some tree can always grow");
    missing -= joined;
  }
  std::vector<WeightedTree> trees;
  for (PartialTree& partial_tree : partial_trees) trees.push_back(std::move(partial_tree.tree));
  return trees;
}

}  // namespace accl::collectives::packing
