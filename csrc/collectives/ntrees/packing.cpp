#include "collectives/ntrees/packing.h"

#include <algorithm>

#include "base/error.h"
#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives {
namespace {

using packing::Pattern;
using packing::Ratio;
using packing::Scale;

constexpr int kMostLanes = 18;
constexpr int kMostWeight = 256;
constexpr int kMostWeightPerRoot = 32;

template <typename... Parts>
void expect(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorCode::kInvalidArgument, "cannot pack trees: ", parts...);
}

void check(const Mesh& lanes) {
  const int gpus = std::ssize(lanes);
  expect(gpus >= 2 && gpus <= packing::kMostGpus, "a mesh has 2 to ", packing::kMostGpus,
         " GPUs, not ", gpus);
  for (int a = 0; a < gpus; ++a) {
    expect(std::ssize(lanes[a]) == gpus, "GPU ", a, " has ", lanes[a].size(),
           " lane counts in a mesh of ", gpus, " GPUs");
    for (int b = 0; b < a; ++b) {
      expect(lanes[a][b] == lanes[b][a], "GPU ", a, " has ", lanes[a][b], " lanes to GPU ", b,
             ", which has ", lanes[b][a], " back");
      expect(lanes[a][b] >= 0 && lanes[a][b] <= kMostLanes, "GPUs ", b, " and ", a, " have ",
             lanes[a][b], " lanes, not 0 to ", kMostLanes);
    }
  }
  std::vector<int> reached{0};
  for (int next = 0; next < std::ssize(reached); ++next) {
    for (int gpu = 0; gpu < gpus; ++gpu) {
      if (lanes[reached[next]][gpu] > 0 && std::ranges::count(reached, gpu) == 0) {
        reached.push_back(gpu);
      }
    }
  }
  for (int gpu = 0; gpu < gpus; ++gpu) {
    expect(std::ranges::count(reached, gpu) == 1, "no NVLinks lead from GPU 0 to GPU ", gpu);
  }
}

void check(const Mesh& lanes, int root) {
  check(lanes);
  expect(root >= 0 && root < std::ssize(lanes), "root ", root, " is not among ", lanes.size(),
         " GPUs");
}

Ratio limit(const Mesh& lanes, Pattern pattern) {
  return packing::tightest(lanes, pattern).rate(lanes);
}

double as_double(Ratio ratio) {
  return static_cast<double>(ratio.over) / static_cast<double>(ratio.under);
}

bool is_uniform(const Mesh& lanes) {
  for (int a = 0; a < std::ssize(lanes); ++a) {
    for (int b = 0; b < a; ++b) {
      if (lanes[a][b] != lanes[1][0]) return false;
    }
  }
  return true;
}

// These load all links alike, at depth one, so a uniform mesh needs no search.
std::vector<WeightedTree> stars(int gpus, int weight) {
  std::vector<WeightedTree> trees;
  for (int root = 0; root < gpus; ++root) {
    trees.push_back({root, weight, std::vector<int>(gpus, root)});
    trees.back().parent[root] = -1;
  }
  return trees;
}

std::vector<WeightedTree> pack(const Mesh& lanes, const packing::Goal& goal) {
  const Ratio best = limit(lanes, goal.pattern);
  Scale scale = packing::best_scale(lanes, goal.pattern, 1, goal.most_weight);
  // A whole weight for each lane wastes less than one unit, so this ends by 50 + kMostLanes.
  for (int weight = goal.most_weight + 1; scale.rate() < Ratio{best.over * 49, best.under * 50};
       ++weight) {
    scale = packing::best_scale(lanes, goal.pattern, weight, weight);
  }
  return packing::shallow_trees(lanes, goal, scale);
}

}  // namespace

std::vector<WeightedTree> pack_spanning_trees(const Mesh& lanes) {
  check(lanes);
  if (is_uniform(lanes)) return stars(std::ssize(lanes), 1);
  return pack(lanes, {Pattern::kSpanning, kMostWeight});
}

std::vector<WeightedTree> pack_trees_from(const Mesh& lanes, int root) {
  check(lanes, root);
  return pack(lanes, {Pattern::kFromOne, kMostWeight, root});
}

std::vector<WeightedTree> pack_trees_from_all(const Mesh& lanes, int most_weight) {
  check(lanes);
  expect(most_weight >= 0 && most_weight <= kMostWeight, "a root's weight is 0 to ", kMostWeight,
         ", not ", most_weight);
  if (is_uniform(lanes)) return stars(std::ssize(lanes), std::max(1, most_weight));
  if (most_weight == 0) return pack(lanes, {Pattern::kFromAll, kMostWeightPerRoot});
  return packing::shallow_trees(
      lanes, {.pattern = Pattern::kFromAll, .most_weight = most_weight, .keeps_weight = true},
      packing::best_scale(lanes, Pattern::kFromAll, most_weight, most_weight));
}

double all_reduce_limit(const Mesh& lanes) {
  check(lanes);
  return as_double(limit(lanes, Pattern::kSpanning));
}

double broadcast_limit(const Mesh& lanes, int root) {
  check(lanes, root);
  return as_double(limit(lanes, Pattern::kFromOne));
}

double all_gather_limit(const Mesh& lanes) {
  check(lanes);
  const Ratio each = limit(lanes, Pattern::kFromAll);
  return as_double({each.over * std::ssize(lanes), each.under});
}

}  // namespace accl::collectives
