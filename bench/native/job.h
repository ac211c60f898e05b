#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "accl/types.h"

// What `accl bench` asks of one driver process. bench/native_job.py writes it, so sizes, layouts
// and expected values have one source for every API. The file has a line of JSON for the job, and
// one for each trial, with the fields' names as keys.
namespace accl::bench {

enum class Call : std::uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kAllToAll,
  kAllToAllUneven,
  kSendReceive,
  kBarrier,
};

// `count` elements of a pattern's row, repeated as needed, from element `phase` on.
struct Segment {
  std::size_t row = 0;
  std::size_t phase = 0;
  std::size_t count = 0;
};

// One rank's part in a trial, in elements. In place, the input too lies in the output allocation.
struct Layout {
  double factor = 1.0;
  std::size_t input_offset = 0;
  std::size_t input_count = 0;
  std::size_t output_offset = 0;
  std::size_t output_count = 0;
  std::size_t extent = 0;  // How much of the output allocation is in use.
  std::vector<std::size_t> send_counts;
  std::vector<std::size_t> receive_counts;
  std::vector<Segment> expected;  // Back to back, from the start of the output.
};

struct Trial {
  std::size_t index = 0;
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  bool in_place = false;
  std::size_t pattern_offset = 0;  // Of row 0, in Job::patterns.
  std::vector<Layout> layouts;     // One for each thread.
};

struct Placement {
  int gpu = kHostMemory;
  std::size_t host = 0;
  bool counts_bytes = false;  // True for one rank of each namespace.
};

struct Host {
  std::string netns;  // A namespace's file, or empty to stay where the process is.
  std::string nccl;   // This host's own copy of the library.
};

struct Job {
  std::string library;
  Call call = Call::kAllReduce;
  int process = 0;
  int processes = 1;
  std::string rendezvous;  // With the next two, the arguments of UniqueId::derive.
  std::string address;
  std::uint16_t port = 0;
  int iterations = 0;
  double seconds = 0;  // If positive, `iterations` is only the most that a repeat may take.
  int warmups = 0;
  int repeats = 0;
  int checks = 0;
  int graph_launches = 0;
  int grouped = 1;  // Calls in one group, or
  int streams = 1;  // on streams of their own. Each has its own buffers.
  bool registered = false;
  std::size_t period = 0;  // Elements in a pattern's row.
  std::size_t guard = 0;   // Elements after the output that must keep the poison.
  int poison = 0;
  Compression compression = Compression::kNone;
  std::size_t p2p_transport = 0;  // If not 0, the symbol's address: NCCL is denied peer access.
  std::string cublas;  // If set, the library for a matrix product to run beside the timed calls.
  std::vector<std::byte> patterns;
  std::vector<Host> hosts;
  std::vector<Placement> placements;  // One for each thread.
  std::vector<Trial> trials;

  int threads() const { return static_cast<int>(placements.size()); }
  int ranks() const { return processes * threads(); }
  int rank_of(int thread) const { return process * threads() + thread; }
};

Job read_job(const std::string& path);

}  // namespace accl::bench
