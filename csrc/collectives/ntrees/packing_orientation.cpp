// Gives undirected room a direction, so that spanning trees can be grown like rooted ones.
//
// This is the pebble game. With k trees, each GPU has k places for an incoming edge. Edges that fit
// in k forests leave at least k places free in every set of GPUs, and reversing a path moves a free
// place from its start to its end. Once k trees' edges are in, the k places left are the roots.

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"
#include "collectives/ntrees/packing_stages.h"

namespace accl::collectives::packing {

int reverse_path(Room& room, int from, int to, int most) {
  std::array<int, kMostGpus> before;
  before.fill(-1);
  before[from] = from;
  std::array<int, kMostGpus> queue{from};
  for (int head = 0, tail = 1; head < tail && before[to] < 0; ++head) {
    for (int next = 0; next < std::ssize(room); ++next) {
      if (before[next] >= 0 || room[queue[head]][next] == 0) continue;
      before[next] = queue[head];
      queue[tail++] = next;
    }
  }
  if (before[to] < 0) return 0;
  for (int at = to; at != from; at = before[at]) most = std::min(most, room[before[at]][at]);
  for (int at = to; at != from; at = before[at]) {
    room[before[at]][at] -= most;
    room[at][before[at]] += most;
  }
  return most;
}

Room orient(const Room& shared, const std::vector<int>& roots) {
  const int gpus = std::ssize(shared);
  const int trees = std::reduce(roots.begin(), roots.end());
  Room room(gpus, std::vector<int>(gpus));
  std::vector<int> places(gpus, trees);
  const auto move_places = [&](int from, int to, int most) {
    while (most > 0) {
      const int moved = reverse_path(room, from, to, most);
      if (moved == 0) return;
      places[from] -= moved;
      places[to] += moved;
      most -= moved;
    }
  };

  for (int a = 0; a < gpus; ++a) {
    for (int b = a + 1; b < gpus; ++b) {
      const auto missing = [&] { return trees + shared[a][b] - places[a] - places[b]; };
      if (shared[a][b] == 0) continue;
      for (const int end : {a, b}) {
        for (int from = 0; from < gpus; ++from) {
          if (from != a && from != b) move_places(from, end, std::min(places[from], missing()));
        }
      }
      // Neither end has more than `trees` places, so either has enough for these.
      const int taken = shared[a][b] - std::max(0, missing());
      room[a][b] += taken;
      places[b] -= taken;
    }
  }

  for (int to = 0; to < gpus; ++to) {
    for (int from = 0; from < gpus; ++from) {
      move_places(from, to, std::min(places[from] - roots[from], roots[to] - places[to]));
    }
  }
  require(places == roots, "the room holds the spanning trees");

  // Room to spare gives the trees a choice. Most of it leads away from the end with more roots.
  for (int a = 0; a < gpus; ++a) {
    for (int b = a + 1; b < gpus; ++b) {
      const int spare = shared[a][b] - room[a][b] - room[b][a];
      const int ahead = roots[a] + roots[b] == 0
                            ? spare / 2
                            : (spare * roots[a] + roots[a] / 2) / (roots[a] + roots[b]);
      room[a][b] += ahead;
      room[b][a] += spare - ahead;
    }
  }
  return room;
}

}  // namespace accl::collectives::packing
