// Every packing at one rate is as fast as any other for large messages, but depth is latency, and
// finding the least depth is NP-hard. So grow the trees in several ways, and keep the best.

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>

#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives::packing {
namespace {

using Trees = std::vector<WeightedTree>;

// A try costs about trees * GPUs * depth. The first is made whatever it costs.
constexpr int kWork = 24'000;
constexpr int kTriesPerScale = 8;
// Finer weights leave more ways to arrange the trees.
constexpr int kMostRefinement = 4;

// For each GPU, the hops to the one farthest from it.
std::vector<int> eccentricities(const Room& room) {
  const int gpus = std::ssize(room);
  std::vector<unsigned> neighbours(gpus);
  for (int a = 0; a < gpus; ++a) {
    for (int b = 0; b < gpus; ++b) neighbours[a] |= room[a][b] > 0 ? 1U << b : 0;
  }
  std::vector<int> hops(gpus);
  for (int start = 0; start < gpus; ++start) {
    for (unsigned reached = 1U << start; reached + 1 != 1U << gpus; ++hops[start]) {
      const unsigned before = reached;
      for (int gpu = 0; gpu < gpus; ++gpu) reached |= (before >> gpu & 1) ? neighbours[gpu] : 0;
    }
  }
  return hops;
}

// The GPUs from the deepest one up to the root.
std::vector<int> longest_branch(const WeightedTree& tree) {
  int deepest = tree.root;
  for (int gpu = 0, most = 0; gpu < std::ssize(tree.parent); ++gpu) {
    int depth = 0;
    for (int at = gpu; at != tree.root; at = tree.parent[at]) ++depth;
    if (depth > most) std::tie(most, deepest) = std::pair(depth, gpu);
  }
  std::vector<int> branch;
  for (int at = deepest; at >= 0; at = tree.parent[at]) branch.push_back(at);
  return branch;
}

void reroot(WeightedTree& tree, int root) {
  for (int at = root, below = -1; at >= 0;) {
    below = std::exchange(at, std::exchange(tree.parent[at], below));
  }
  tree.root = root;
}

// Roots the tree at the middle of its longest path. Returns the other middle, or the root if the
// path has only one.
int centre(WeightedTree& tree) {
  reroot(tree, longest_branch(tree).front());
  const std::vector<int> path = longest_branch(tree);
  reroot(tree, path[path.size() / 2]);
  return path[(path.size() - 1) / 2];
}

// Also sorts them by root.
Trees merged(const Trees& trees) {
  std::map<std::pair<int, std::vector<int>>, int> weights;
  for (const WeightedTree& tree : trees) weights[{tree.root, tree.parent}] += tree.weight;
  Trees distinct;
  for (const auto& [tree, weight] : weights) distinct.push_back({tree.first, weight, tree.second});
  return distinct;
}

// Of two centres, the one that is a root less often wins.
Trees centred(Trees trees) {
  for (WeightedTree& tree : trees) reroot(tree, 0);
  trees = merged(trees);
  std::vector<int> rooted(kMostGpus);
  std::vector<std::pair<WeightedTree*, int>> undecided;
  for (WeightedTree& tree : trees) {
    if (const int other = centre(tree); other != tree.root) {
      undecided.emplace_back(&tree, other);
    } else {
      rooted[tree.root] += tree.weight;
    }
  }
  for (const auto& [tree, other] : undecided) {
    if (rooted[other] < rooted[tree->root]) reroot(*tree, other);
    rooted[tree->root] += tree->weight;
  }
  return merged(trees);
}

// Shares out spanning trees by the room that a GPU has beyond being a leaf of each.
std::vector<int> choose_roots(const Room& room, int trees, bool central_only) {
  const std::vector<int> hops = eccentricities(room);
  std::vector<int> claims;
  for (int gpu = 0; gpu < std::ssize(room); ++gpu) {
    const bool barred = central_only && hops[gpu] > std::ranges::min(hops);
    claims.push_back(barred ? 0 : std::reduce(room[gpu].begin(), room[gpu].end()) - trees + 1);
  }
  std::vector<int> roots(room.size());
  const auto next_claim = [&](int gpu) { return Ratio{claims[gpu], roots[gpu] + 1}; };
  while (trees-- > 0) {
    int best = 0;
    for (int gpu = 1; gpu < std::ssize(room); ++gpu) {
      if (next_claim(gpu) > next_claim(best)) best = gpu;
    }
    ++roots[best];
  }
  return roots;
}

Trees try_once(const Goal& goal, const Room& room, int weight, int floor, int attempt) {
  const int gpus = std::ssize(room);
  Growth growth{.two_way = goal.pattern == Pattern::kSpanning,
                .small_first = attempt % 4 != 3,
                .order = std::vector<int>(gpus)};
  // The standard fixes this generator's output, but not std::shuffle's use of it.
  std::minstd_rand random(attempt + 1);
  for (int gpu = 0; gpu < gpus; ++gpu) {
    growth.order[gpu] = gpu;
    if (attempt > 0) std::swap(growth.order[gpu], growth.order[random() % (gpu + 1)]);
  }
  if (growth.two_way) {
    const std::vector<int> roots = choose_roots(room, weight, attempt % 3 != 1);
    Trees trees = grow_trees(orient(room, roots), roots, growth);
    for (WeightedTree& tree : trees) centre(tree);
    lift_branches(trees, room, true, floor);
    return centred(trees);
  }
  std::vector<int> roots(gpus, goal.pattern == Pattern::kFromAll ? weight : 0);
  roots[goal.root] = weight;
  Trees trees = grow_trees(room, roots, growth);
  lift_branches(trees, room, false, floor);
  return merged(trees);
}

void divide_weights(Trees& trees) {
  int divisor = 0;
  for (const WeightedTree& tree : trees) divisor = std::gcd(divisor, tree.weight);
  for (WeightedTree& tree : trees) tree.weight /= divisor;
}

// Less is better.
struct Score {
  int depth = 0;
  int weight = 0;
  int trees = 0;

  auto operator<=>(const Score&) const = default;
};

Score score_of(const Trees& trees) {
  Score score;
  for (const WeightedTree& tree : trees) {
    score.depth = std::max<int>(score.depth, std::ssize(longest_branch(tree)) - 1);
    score.weight += tree.weight;
    ++score.trees;
  }
  return score;
}

int least_depth(const Mesh& lanes, const Goal& goal) {
  const std::vector<int> hops = eccentricities(lanes);
  if (goal.pattern == Pattern::kFromOne) return hops[goal.root];
  return goal.pattern == Pattern::kFromAll ? std::ranges::max(hops) : std::ranges::min(hops);
}

}  // namespace

Trees shallow_trees(const Mesh& lanes, const Goal& goal, const Scale& coarsest) {
  const int gpus = std::ssize(lanes);
  const int roots = goal.pattern == Pattern::kFromAll ? gpus : 1;
  const int floor = least_depth(lanes, goal);
  Trees best;
  Score best_score;
  int work = 0;
  for (int attempt = 0; attempt < kTriesPerScale; ++attempt) {
    for (int factor = 1; factor <= kMostRefinement; ++factor) {
      const Scale scale = coarsest.times(factor);
      if (factor > 1 && (scale.weight > goal.most_weight || best_score.depth == floor)) break;
      const int work_per_level = scale.weight * roots * gpus;
      if (work + work_per_level * best_score.depth > kWork) break;
      Trees trees = try_once(goal, scale.room(lanes), scale.weight, floor, attempt);
      if (!goal.keeps_weight) divide_weights(trees);
      const Score score = score_of(trees);
      work += work_per_level * score.depth;
      if (best.empty() || score < best_score) {
        best = std::move(trees);
        best_score = score;
      }
      if (best_score.depth == floor && best_score.trees == roots) return best;
    }
  }
  return best;
}

}  // namespace accl::collectives::packing
