// Packings are judged by counting the load on each link, and limits by trying every cut or
// partition.

#include "collectives/ntrees/packing.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "accl/error.h"

namespace accl::collectives {
namespace {

using doctest::Approx;
using doctest::Contains;
using Trees = std::vector<WeightedTree>;

Mesh uniform(int gpus, int lanes) {
  Mesh mesh(gpus, std::vector<int>(gpus, lanes));
  for (int gpu = 0; gpu < gpus; ++gpu) mesh[gpu][gpu] = 0;
  return mesh;
}

Mesh dgx1v(const std::vector<int>& gpus) {
  const Mesh whole{{0, 1, 1, 2, 2, 0, 0, 0}, {1, 0, 2, 1, 0, 2, 0, 0}, {1, 2, 0, 2, 0, 0, 1, 0},
                   {2, 1, 2, 0, 0, 0, 0, 1}, {2, 0, 0, 0, 0, 1, 1, 2}, {0, 2, 0, 0, 1, 0, 2, 1},
                   {0, 0, 1, 0, 1, 2, 0, 2}, {0, 0, 0, 1, 2, 1, 2, 0}};
  Mesh mesh;
  for (const int a : gpus) {
    mesh.emplace_back();
    for (const int b : gpus) mesh.back().push_back(whole[a][b]);
  }
  return mesh;
}

// Anything from a tree to a complete mesh.
Mesh random_mesh(int gpus, std::mt19937& random) {
  const int most = std::vector{1, 2, 6, 18}[random() % 4];
  const int least = random() % 3 == 0 ? 1 + random() % most : 1;
  const unsigned density = random() % 5;
  Mesh mesh = uniform(gpus, 0);
  for (int a = 1; a < gpus; ++a) {
    const int joined = random() % a;
    for (int b = 0; b < a; ++b) {
      if (b != joined && random() % 4 >= density) continue;
      mesh[a][b] = mesh[b][a] = least + random() % (most - least + 1);
    }
  }
  return mesh;
}

// Past the number of GPUs if some GPU does not lead to the root.
int depth_of(const WeightedTree& tree) {
  const int gpus = std::ssize(tree.parent);
  int deepest = 0;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    int depth = 0;
    for (int at = gpu; at != tree.root && depth <= gpus; at = tree.parent.at(at)) ++depth;
    deepest = std::max(deepest, depth);
  }
  return deepest;
}

int diameter_of(const WeightedTree& tree) {
  std::vector<unsigned> ancestors(tree.parent.size());
  int longest = 0;
  for (int gpu = 0; gpu < std::ssize(ancestors); ++gpu) {
    for (int at = gpu; at >= 0; at = tree.parent[at]) ancestors[gpu] |= 1U << at;
    for (int other = 0; other < gpu; ++other) {
      longest = std::max(longest, std::popcount(ancestors[gpu] ^ ancestors[other]));
    }
  }
  return longest;
}

struct Measured {
  double rate = std::numeric_limits<double>::infinity();
  int depth = 0;
  int total = 0;
  int divisor = 0;
  std::vector<int> weight_from;
};

Measured measure(const Mesh& mesh, const Trees& trees, bool both_ways = false) {
  const int gpus = std::ssize(mesh);
  Measured measured{.weight_from = std::vector<int>(gpus)};
  Mesh load = uniform(gpus, 0);
  std::set<std::vector<int>> distinct;
  for (const WeightedTree& tree : trees) {
    REQUIRE((tree.weight > 0 && std::ssize(tree.parent) == gpus && tree.parent[tree.root] == -1));
    distinct.insert(tree.parent);
    measured.depth = std::max(measured.depth, depth_of(tree));
    measured.total += tree.weight;
    measured.divisor = std::gcd(measured.divisor, tree.weight);
    measured.weight_from[tree.root] += tree.weight;
    for (int gpu = 0; gpu < gpus; ++gpu) {
      if (gpu == tree.root) continue;
      load[tree.parent[gpu]][gpu] += tree.weight;
      if (both_ways) load[gpu][tree.parent[gpu]] += tree.weight;
    }
  }
  REQUIRE(measured.depth < gpus);
  CHECK(distinct.size() == trees.size());
  CHECK(std::ranges::is_sorted(trees, {}, &WeightedTree::root));
  for (int a = 0; a < gpus; ++a) {
    for (int b = 0; b < gpus; ++b) {
      if (load[a][b] == 0) continue;
      measured.rate = std::min(measured.rate, 1.0 * measured.total * mesh[a][b] / load[a][b]);
    }
  }
  return measured;
}

void check_packings(const Mesh& mesh, int root, double share_of_limit) {
  const int gpus = std::ssize(mesh);
  const auto check_rate = [&](const Measured& measured, double limit) {
    CHECK(measured.rate >= limit * share_of_limit - 1e-9);
    CHECK(measured.rate <= limit + 1e-9);
    CHECK(measured.divisor == 1);
  };
  const Trees trees = pack_spanning_trees(mesh);
  const Measured spanning = measure(mesh, trees, true);
  check_rate(spanning, all_reduce_limit(mesh));
  CHECK(spanning.total <= 256);
  CHECK(std::ranges::all_of(
      trees, [](const auto& tree) { return depth_of(tree) == (diameter_of(tree) + 1) / 2; }));

  const Measured from_one = measure(mesh, pack_trees_from(mesh, root));
  check_rate(from_one, broadcast_limit(mesh, root));
  CHECK(from_one.total <= 256);
  CHECK(from_one.weight_from[root] == from_one.total);

  const Measured from_all = measure(mesh, pack_trees_from_all(mesh));
  check_rate(from_all, all_gather_limit(mesh));
  CHECK(from_all.weight_from == std::vector<int>(gpus, from_all.total / gpus));
  if (from_all.total > 32 * gpus) {
    for (int weight = 1; weight <= 32; ++weight) {
      CHECK(measure(mesh, pack_trees_from_all(mesh, weight)).rate < 0.98 * all_gather_limit(mesh));
    }
  }
}

int lanes_between(const Mesh& mesh, const std::vector<int>& group_of) {
  int lanes = 0;
  for (int a = 0; a < std::ssize(mesh); ++a) {
    for (int b = 0; b < a; ++b) lanes += group_of[a] != group_of[b] ? mesh[a][b] : 0;
  }
  return lanes;
}

// Calls visit(group_of, groups) for each way to divide the GPUs into two groups or more.
void each_partition(int gpus, const auto& visit, std::vector<int> group_of = {}, int groups = 0) {
  if (std::ssize(group_of) == gpus) {
    if (groups > 1) visit(group_of, groups);
    return;
  }
  group_of.push_back(0);
  for (int group = 0; group <= groups; ++group) {
    group_of.back() = group;
    each_partition(gpus, visit, group_of, std::max(groups, group + 1));
  }
}

// The best allgather with one tree a root, by trying every choice of parents from `place` on.
double best_single_trees(const Mesh& mesh, Trees& trees, Mesh& load, double rate, int place = 0) {
  const int gpus = std::ssize(mesh);
  const int root = place / gpus;
  const int gpu = place % gpus;
  if (gpu == 0 && root > 0 && depth_of(trees[root - 1]) >= gpus) return 0;
  if (root == gpus) return rate;
  if (gpu == root) return best_single_trees(mesh, trees, load, rate, place + 1);
  double best = 0;
  for (int parent = 0; parent < gpus; ++parent) {
    trees[root].parent[gpu] = parent;
    const double next = std::min(rate, 1.0 * gpus * mesh[parent][gpu] / ++load[parent][gpu]);
    if (next > best) best = std::max(best, best_single_trees(mesh, trees, load, next, place + 1));
    --load[parent][gpu];
  }
  return best;
}

TEST_CASE("packing limits are those of the tightest partition or cut") {
  std::mt19937 random(1);
  for (int round = 0; round < 120; ++round) {
    CAPTURE(round);
    const int gpus = 2 + round % 7;
    const Mesh mesh = random_mesh(gpus, random);
    double all_reduce = 1e9;
    double broadcast = 1e9;
    double all_gather = 1e9;
    each_partition(gpus, [&](const std::vector<int>& group_of, int groups) {
      const double lanes = lanes_between(mesh, group_of);
      all_reduce = std::min(all_reduce, lanes / (groups - 1));
      if (groups > 2) return;
      const int ones = std::reduce(group_of.begin(), group_of.end());
      broadcast = std::min(broadcast, lanes);
      all_gather = std::min(all_gather, gpus * lanes / std::max(ones, gpus - ones));
    });
    CHECK(all_reduce_limit(mesh) == Approx(all_reduce));
    CHECK(broadcast_limit(mesh, round % gpus) == Approx(broadcast));
    CHECK(all_gather_limit(mesh) == Approx(all_gather));
  }
}

TEST_CASE("packings meet the limits of a DGX-1V and its parts exactly") {
  struct Case {
    std::vector<int> gpus;
    double all_reduce, broadcast, all_gather;
  };
  for (const Case& known :
       {Case{{0, 1, 4}, 1, 1, 1.5}, Case{{0, 1, 2, 3}, 3, 4, 16.0 / 3},
        Case{{0, 1, 2, 4, 5}, 2.25, 3, 3.75}, Case{{0, 1, 2, 4, 6, 7}, 7.0 / 3, 3, 3.6},
        Case{{0, 1, 2, 3, 4, 5, 6, 7}, 24.0 / 7, 6, 48.0 / 7}}) {
    const Mesh mesh = dgx1v(known.gpus);
    CHECK(all_reduce_limit(mesh) == Approx(known.all_reduce));
    CHECK(broadcast_limit(mesh, 0) == Approx(known.broadcast));
    CHECK(all_gather_limit(mesh) == Approx(known.all_gather));
    for (int root = 0; root < std::ssize(mesh); ++root) check_packings(mesh, root, 1);
  }
}

TEST_CASE("packings reach 98% of the limits of random meshes") {
  std::mt19937 random(2);
  for (int round = 0; round < 120; ++round) {
    CAPTURE(round);
    const int gpus = 2 + round % 15;
    const Mesh mesh = random_mesh(gpus, random);
    check_packings(mesh, random() % gpus, 0.98);
    const int weight = 1 + round % 4;
    const Measured fixed = measure(mesh, pack_trees_from_all(mesh, weight));
    CHECK(fixed.weight_from == std::vector<int>(gpus, weight));
    CHECK(fixed.rate > 0);
  }
}

TEST_CASE("packings stay within their weights on the widest meshes") {
  Mesh mesh = uniform(16, 18);
  check_packings(mesh, 3, 0.98);
  mesh[2][9] = mesh[9][2] = 17;
  check_packings(mesh, 3, 0.98);
}

TEST_CASE("a packing takes more weight a root where 98% needs it") {
  const Mesh mesh{{0, 17, 16, 16}, {17, 0, 17, 17}, {16, 17, 0, 16}, {16, 17, 16, 0}};
  CHECK(measure(mesh, pack_trees_from_all(mesh)).weight_from[0] > 32);
  check_packings(mesh, 0, 0.98);
}

TEST_CASE("a packing of one tree a root is the best there is") {
  std::mt19937 random(3);
  for (int round = 0; round < 30; ++round) {
    CAPTURE(round);
    const int gpus = 3 + round % 2;
    const Mesh mesh = random_mesh(gpus, random);
    Trees trees;
    for (int root = 0; root < gpus; ++root) trees.push_back({root, 1, std::vector<int>(gpus)});
    Mesh load = uniform(gpus, 0);
    CHECK(measure(mesh, pack_trees_from_all(mesh, 1)).rate ==
          Approx(best_single_trees(mesh, trees, load, 1e9)));
  }
}

TEST_CASE("packings are shallow") {
  for (const int gpus : {2, 3, 8, 16}) {
    const Mesh mesh = uniform(gpus, 2);
    for (const Trees& trees : {pack_spanning_trees(mesh), pack_trees_from_all(mesh)}) {
      CHECK(measure(mesh, trees).depth == 1);
      CHECK(measure(mesh, trees).weight_from == std::vector<int>(gpus, 1));
    }
    const Measured from_one = measure(mesh, pack_trees_from(mesh, 1));
    CHECK(from_one.depth <= 2);
    CHECK(from_one.total == gpus - 1);
  }
  const Mesh mesh = dgx1v({0, 1, 2, 3, 4, 5, 6, 7});
  CHECK(measure(mesh, pack_spanning_trees(mesh)).depth <= 3);
  CHECK(measure(mesh, pack_trees_from(mesh, 0)).depth <= 4);
  CHECK(measure(mesh, pack_trees_from_all(mesh)).depth == 2);
  CHECK(measure(mesh, pack_trees_from_all(mesh, 1)).depth == 2);
}

TEST_CASE("packing says what is wrong with a mesh") {
  const auto refuses = [](const Mesh& mesh, const char* cause) {
    CHECK_THROWS_WITH_AS(pack_spanning_trees(mesh), Contains(cause), Error);
    CHECK_THROWS_WITH_AS(pack_trees_from(mesh, 0), Contains(cause), Error);
    CHECK_THROWS_WITH_AS(pack_trees_from_all(mesh), Contains(cause), Error);
    CHECK_THROWS_WITH_AS(all_reduce_limit(mesh), Contains(cause), Error);
    CHECK_THROWS_WITH_AS(broadcast_limit(mesh, 0), Contains(cause), Error);
    CHECK_THROWS_WITH_AS(all_gather_limit(mesh), Contains(cause), Error);
  };
  refuses(uniform(1, 1), "2 to 16 GPUs, not 1");
  refuses(uniform(17, 1), "2 to 16 GPUs, not 17");
  refuses(uniform(2, 19), "GPUs 0 and 1 have 19 lanes, not 0 to 18");
  refuses(uniform(2, -1), "have -1 lanes");
  refuses({{0, 1}, {1}}, "GPU 1 has 1 lane counts");
  refuses({{0, 1}, {2, 0}}, "GPU 1 has 2 lanes to GPU 0, which has 1 back");
  refuses(dgx1v({0, 1, 6, 7}), "no NVLinks lead from GPU 0 to GPU 2");
  CHECK_THROWS_WITH_AS(pack_trees_from(uniform(2, 1), 2), Contains("root 2"), Error);
  CHECK_THROWS_WITH_AS(pack_trees_from_all(uniform(2, 1), -1), Contains("not -1"), Error);
}

}  // namespace
}  // namespace accl::collectives
