// What bounds a packing: the tightest cut or partition, and the rounding of weights to whole
// numbers. Sixteen GPUs have few enough subsets to tabulate them all, indexed by bit mask.

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <span>

#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives::packing {
namespace {

// sums[set] = the sum of the set's values.
void tabulate_sums(std::span<const int> values, std::span<int> sums) {
  sums[0] = 0;
  int known = 1;
  for (const int value : values) {
    for (int set = 0; set < known; ++set) sums[known + set] = sums[set] + value;
    known *= 2;
  }
}

// For each set, the lanes with both ends in it.
std::vector<int> lanes_inside(const Mesh& lanes) {
  const int gpus = std::ssize(lanes);
  std::vector<int> inside(1 << gpus);
  for (int gpu = 0; gpu < gpus; ++gpu) {
    const int known = 1 << gpu;
    tabulate_sums(std::span(lanes[gpu]).first(gpu), std::span(inside).subspan(known));
    for (int set = 0; set < known; ++set) inside[known + set] += inside[set];
  }
  return inside;
}

// A set must send out one copy of the data of each root in it. Links are symmetric, so a single
// root meets the same cuts wherever it is.
Bottleneck tightest_cut(const Mesh& lanes, bool from_all) {
  const std::vector<int> inside = lanes_inside(lanes);
  const unsigned all = inside.size() - 1;
  const auto crossings = [&](unsigned set) { return from_all ? std::popcount(set) : 1; };
  unsigned best = 0;
  Ratio least{inside[all] + 1, 1};
  for (unsigned set = 1; set < all; ++set) {
    const Ratio rate{inside[all] - inside[set] - inside[all ^ set], crossings(set)};
    if (rate < least) {
      least = rate;
      best = set;
    }
  }
  Bottleneck cut{{}, crossings(best)};
  for (int gpu = 0; gpu < std::ssize(lanes); ++gpu) cut.group_of.push_back(best >> gpu & 1);
  return cut;
}

// The partition that minimizes (lanes between groups) - price * (groups). A group's worth, the
// lanes inside it plus the price, is supermodular, so GPUs can be taken one at a time: each is
// charged the most that it adds to any set of earlier ones, and merges with that set.
Bottleneck cheapest_partition(std::span<const int> inside, int gpus, Ratio price) {
  const int per_lane = price.under;
  std::vector<int> charged(inside.size());
  std::vector<int> group_of(gpus);
  std::iota(group_of.begin(), group_of.end(), 0);
  int groups = gpus;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    const int known = 1 << gpu;
    int best = 0;
    int gain = 0;
    for (int set = 1; set < known; ++set) {
      if (const int adds = per_lane * inside[known + set] - charged[set]; adds > gain) {
        gain = adds;
        best = set;
      }
    }
    const int charge = gain + price.over;
    for (int set = 0; set < known; ++set) charged[known + set] = charged[set] + charge;
    for (int other = 0; other < gpu; ++other) {
      const int group = group_of[other];
      if ((best >> other & 1) == 0 || group == gpu) continue;
      std::ranges::replace(group_of, group, gpu);
      --groups;
    }
  }
  return {group_of, groups - 1};
}

// Newton's method on the ratio: each partition's rate is the price at which to seek the next.
Bottleneck tightest_partition(const Mesh& lanes) {
  const int gpus = std::ssize(lanes);
  const std::vector<int> inside = lanes_inside(lanes);
  Bottleneck best{std::vector<int>(gpus), gpus - 1};
  std::iota(best.group_of.begin(), best.group_of.end(), 0);
  while (true) {
    const Bottleneck next = cheapest_partition(inside, gpus, best.rate(lanes));
    if (next.crossings == 0 || next.rate(lanes) >= best.rate(lanes)) return best;
    best = next;
  }
}

// How many links have each number of lanes.
using Widths = std::map<int, int>;

// The least weight a lane, from `start` up, at which these links have room for `needed` trees.
Ratio raised(Ratio start, const Widths& widths, int needed) {
  int lanes = 0;
  for (const auto& [width, links] : widths) lanes += width * links;
  for (Ratio per_lane = std::max(start, Ratio{needed, lanes});;) {
    std::int64_t room = 0;
    Ratio next{needed + 1, 1};
    for (const auto& [width, links] : widths) {
      const std::int64_t each = width * per_lane.over / per_lane.under;
      room += each * links;
      next = std::min(next, Ratio{each + 1, width});
    }
    if (room >= needed) return per_lane;
    per_lane = next;
  }
}

}  // namespace

std::vector<int> Bottleneck::links(const Mesh& lanes) const {
  std::vector<int> found;
  for (int a = 0; a < std::ssize(lanes); ++a) {
    for (int b = 0; b < a; ++b) {
      if (group_of[a] != group_of[b] && lanes[a][b] > 0) found.push_back(lanes[a][b]);
    }
  }
  return found;
}

Ratio Bottleneck::rate(const Mesh& lanes) const {
  const std::vector<int> widths = links(lanes);
  return {std::reduce(widths.begin(), widths.end()), crossings};
}

Bottleneck tightest(const Mesh& lanes, Pattern pattern) {
  if (pattern == Pattern::kSpanning) return tightest_partition(lanes);
  return tightest_cut(lanes, pattern == Pattern::kFromAll);
}

Room Scale::room(const Mesh& lanes) const {
  Room scaled = lanes;
  for (int a = 0; a < std::ssize(scaled); ++a) {
    scaled[a][a] = 0;
    for (int& width : scaled[a]) width = width * per_lane.over / per_lane.under;
  }
  return scaled;
}

// Rounding down can make any cut the tightest. So take the best scale that the bottlenecks met so
// far allow, and look for one more that forbids it.
Scale best_scale(const Mesh& lanes, Pattern pattern, int least, int most) {
  std::vector<Scale> scales;
  for (int weight = least; weight <= most; ++weight) scales.push_back({weight, {}});
  for (Bottleneck bottleneck = tightest(lanes, pattern);;) {
    Widths widths;
    for (const int width : bottleneck.links(lanes)) ++widths[width];
    for (Scale& scale : scales) {
      scale.per_lane = raised(scale.per_lane, widths, scale.weight * bottleneck.crossings);
    }
    const Scale best = std::ranges::max(scales, std::less{}, &Scale::rate);
    const Room room = best.room(lanes);
    bottleneck = tightest(room, pattern);
    if (bottleneck.rate(room) >= Ratio{best.weight, 1}) return best;
  }
}

}  // namespace accl::collectives::packing
