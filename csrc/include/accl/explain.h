#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "accl/export.h"
#include "accl/types.h"

namespace accl {

// A call on paper. A rooted one has rank 0 as its root, and a reduction sums.
struct Question {
  Collective collective = Collective::kAllReduce;
  std::size_t block_bytes = 0;  // One rank's block where there is one for each, else the message.
  DataType type = DataType::kFloat32;
  std::string machine;  // Of each host, as Config::machine. Its i-th rank is on the i-th GPU.
  int ranks_per_host = 1;
  int hosts = 1;
  bool on_device = false;
  Compression compression = Compression::kNone;

  // In bytes a second. They change the times and the bound, but not the choice, which a job makes
  // at the nominal rates. Zero stands for the nominal one.
  struct Rates {
    double network = 0;  // Of a host, one way.
    double memory = 0;   // At which one rank copies host memory.
    double pcie = 0;     // Of one rank, one way.
    double lane = 0;     // Of one NVLink, one way.
    double gpu = 0;      // At which one rank's kernel reads and writes its GPU's memory.
    double cache = 0;    // At which one rank copies within the caches. Zero stands for `memory`.
    double cache_bytes = 0;   // Not a rate: a rank's share of the caches.
    double socket = 0;        // At which one rank's CPU can both send and receive.
    double conversion = 0;    // At which it rounds float32 for the network, or widens it.
    double call_seconds = 0;  // Not a rate: what the caller's API adds to each call.
  } rates;
};

// All times and volumes are modelled.
struct Explanation {
  struct Bid {
    std::string algorithm;  // A value of ACCL_ALGO.
    std::string description;
    double seconds = 0;
  };
  struct Link {
    std::string kind;  // "nvlink", "nvswitch", "pcie", "network" or "memory".
    int source = -1;  // A GPU's place on the first host, or -1 for the switch, the host or the NIC.
    int target = -1;
    int lanes = 1;
    double bytes = 0;
  };
  struct Tree {
    double share = 0;  // Of the whole message.
    int root = 0;
    std::vector<std::pair<int, int>> edges;  // A parent and its child.
  };

  std::vector<Bid> bids;  // The chosen one first.
  double bound_seconds = 0;
  Link busiest_link;        // The one that is busy for longest.
  std::vector<Tree> trees;  // If the chosen algorithm is N-trees.
};

// What the selector would do under the present settings. It needs no GPU and no other rank.
ACCL_API Explanation explain(const Question& question);

// Writes every rank's part of the chosen plan, and proves on paper that it gives the right result
// with no race or deadlock. Returns how many steps there are over all ranks. Throws kInternal with
// the rank and the step of a fault, and kInvalidArgument for more than 128 ranks.
ACCL_API std::size_t check_plan(const Question& question);

// What the chosen plan needs of a rank. Each figure is the most among the first two hosts' ranks.
struct Footprint {
  int peers = 0;  // Ranks of other hosts that it exchanges messages with.
  // TCP connections to them, if each pair calls at once and no link has yet added more for speed.
  int connections = 0;
  std::size_t messages = 0;  // That it sends in the call.
  // Host memory, without the kernel's socket buffers and what waits in a link's queues.
  std::size_t staging_bytes = 0;  // Slots.
  std::size_t plan_bytes = 0;     // The plan, and the requests of the slices in flight.
  std::size_t table_bytes = 0;    // What the group keeps about each of its ranks.
  std::size_t link_bytes = 0;
};

ACCL_API Footprint footprint(const Question& question);

}  // namespace accl
