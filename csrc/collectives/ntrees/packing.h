#pragma once

#include <vector>

// Weighted trees that fill a mesh of NVLinks. The arithmetic is in integers and the search counts
// its work, not time, so every rank gets the same trees.
namespace accl::collectives {

// lanes[a][b]: the NVLinks between two GPUs, each with the same rate both ways. Symmetric and
// connected, 2 to 16 GPUs, at most 18 lanes a pair; anything else throws kInvalidArgument. The
// diagonal is ignored.
using Mesh = std::vector<std::vector<int>>;

struct WeightedTree {
  int root;
  int weight;
  std::vector<int> parent;  // -1 at the root.
};

// A packing meets its limit exactly if the bound on its weights allows, and 98% of it otherwise.
// Among the packings it tries, the search prefers shallow trees, then a small total weight, then
// few trees. The result is sorted by root.

// For allreduce: a tree carries weight/total of the message up and then down, so both ways on each
// edge. Each tree is rooted at its centre. The total is at most 256.
std::vector<WeightedTree> pack_spanning_trees(const Mesh& lanes);

// For broadcast (and reduce, reversed): data flows away from the root only. The total is at most
// 256.
std::vector<WeightedTree> pack_trees_from(const Mesh& lanes, int root);

// For allgather (and reduce-scatter, reversed): trees from every root, and each root's weights have
// the same sum. That sum is at most 32, unless 98% takes more, and never above 68.
// With most_weight from 1 to 256, the best packing in which the sum is exactly most_weight.
std::vector<WeightedTree> pack_trees_from_all(const Mesh& lanes, int most_weight = 0);

// The most that any trees can reach, as algorithm bandwidth in one lane's one-way rate.
double all_reduce_limit(const Mesh& lanes);
double broadcast_limit(const Mesh& lanes, int root);
double all_gather_limit(const Mesh& lanes);

}  // namespace accl::collectives
