// Makes grown trees shallower. Growth is greedy: an early branch may take room that a later one
// needed more. The edges into one GPU belong to different trees, so they can be dealt out again as
// a matching of trees to parents, in which a branch that hangs too low moves up and displaces
// branches that have depth to spare.

#include <algorithm>
#include <array>
#include <bit>

#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives::packing {
namespace {

struct Outline {
  std::array<int, kMostGpus> depth{};
  std::array<int, kMostGpus> height{};
  // A bit for each GPU in the branch, its top included.
  std::array<unsigned, kMostGpus> branch{};

  explicit Outline(const WeightedTree& tree) {
    for (int gpu = 0; gpu < std::ssize(tree.parent); ++gpu) {
      for (int at = gpu, climbed = 0; at >= 0; at = tree.parent[at], ++climbed) {
        depth[gpu] = climbed;
        height[at] = std::max(height[at], climbed);
        branch[at] |= 1U << gpu;
      }
    }
  }
};

class Lifter {
 public:
  Lifter(std::vector<WeightedTree>& trees, const Room& room, bool two_way)
      : trees_(trees), gpus_(std::ssize(room)), two_way_(two_way), room_(room), spare_(room) {
    for (const WeightedTree& tree : trees) {
      outlines_.emplace_back(tree);
      for (int gpu = 0; gpu < gpus_; ++gpu) {
        if (gpu != tree.root) use(tree.parent[gpu], gpu, 1);
      }
    }
  }

  int depth() const {
    int deepest = 0;
    for (const Outline& outline : outlines_) {
      deepest = std::max(deepest, std::ranges::max(outline.depth));
    }
    return deepest;
  }

  // Lifts what it can of the branches at `gpu` that reach below `limit`. Returns whether any moved.
  bool lift(int gpu, int limit) {
    choices_.clear();
    bool moved = false;
    for (int tree = 0; tree < std::ssize(trees_); ++tree) {
      const Outline& outline = outlines_[tree];
      if (outline.depth[gpu] + outline.height[gpu] <= limit) continue;
      const unsigned higher = parents_above(tree, gpu, outline.depth[gpu] - 1);
      if (higher == 0) continue;
      if (choices_.empty()) list_choices(gpu, limit);
      moved |= displace(tree, gpu, higher, limit);
    }
    return moved;
  }

 private:
  void use(int parent, int gpu, int units) {
    spare_[parent][gpu] -= units;
    if (two_way_) spare_[gpu][parent] -= units;
  }

  // The GPUs of less than this depth from which the branch at `gpu` could hang.
  unsigned parents_above(int tree, int gpu, int depth) const {
    unsigned parents = 0;
    for (int parent = 0; parent < gpus_; ++parent) {
      if (room_[parent][gpu] > 0 && outlines_[tree].depth[parent] < depth) parents |= 1U << parent;
    }
    return parents & ~outlines_[tree].branch[gpu];
  }

  // Parents that take no GPU of the branch below the limit, or further below it.
  unsigned harmless_parents(int tree, int gpu, int limit) const {
    const Outline& outline = outlines_[tree];
    return parents_above(tree, gpu, std::max(outline.depth[gpu], limit - outline.height[gpu]));
  }

  void list_choices(int gpu, int limit) {
    for (int tree = 0; tree < std::ssize(trees_); ++tree) {
      choices_.push_back(harmless_parents(tree, gpu, limit));
    }
    pool_choices(gpu);
  }

  void pool_choices(int gpu) {
    pooled_.fill(0);
    for (int tree = 0; tree < std::ssize(trees_); ++tree) {
      if (gpu != trees_[tree].root) pooled_[trees_[tree].parent[gpu]] |= choices_[tree];
    }
  }

  // Gives the branch one of the `wanted` parents, by a chain of moves that ends in free room.
  bool displace(int tree, int gpu, unsigned wanted, int limit) {
    std::array<int, kMostGpus> before{};
    std::array<int, kMostGpus> queue{};
    int tail = 0;
    unsigned seen = 0;
    const auto offer = [&](unsigned parents, int from) {
      for (unsigned fresh = parents & ~seen; fresh != 0; fresh &= fresh - 1) {
        queue[tail] = std::countr_zero(fresh);
        before[queue[tail++]] = from;
      }
      seen |= parents;
    };
    offer(wanted, -1);
    for (int head = 0; head < tail; ++head) {
      int parent = queue[head];
      if (spare_[parent][gpu] == 0 && parent != trees_[tree].parent[gpu]) {
        offer(pooled_[parent], parent);
        continue;
      }
      for (; before[parent] >= 0; parent = before[parent]) {
        int other = 0;
        while (trees_[other].parent[gpu] != before[parent] || !(choices_[other] >> parent & 1)) {
          ++other;
        }
        hang(other, gpu, parent, limit);
      }
      hang(tree, gpu, parent, limit);
      pool_choices(gpu);
      return true;
    }
    return false;
  }

  void hang(int tree, int gpu, int parent, int limit) {
    use(trees_[tree].parent[gpu], gpu, -1);
    use(parent, gpu, 1);
    trees_[tree].parent[gpu] = parent;
    outlines_[tree] = Outline(trees_[tree]);
    choices_[tree] = harmless_parents(tree, gpu, limit);
  }

  std::vector<WeightedTree>& trees_;
  int gpus_;
  bool two_way_;
  const Room& room_;
  Room spare_;
  std::vector<Outline> outlines_;
  // For the GPU in hand: each tree's harmless parents, and their union by present parent.
  std::vector<unsigned> choices_;
  std::array<unsigned, kMostGpus> pooled_{};
};

}  // namespace

void lift_branches(std::vector<WeightedTree>& trees, const Room& room, bool two_way, int floor) {
  Lifter lifter(trees, room, two_way);
  for (bool moved = true; moved && lifter.depth() > floor;) {
    const int limit = lifter.depth() - 1;
    moved = false;
    for (int gpu = 0; gpu < std::ssize(room); ++gpu) moved |= lifter.lift(gpu, limit);
  }
}

}  // namespace accl::collectives::packing
