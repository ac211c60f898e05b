#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "accl/export.h"

// What this process's ranks have done and are doing. Any thread may ask, but not from a callback of
// Work::then or Config::on_failure.
namespace accl {

// Bucket k holds the calls that took up to 2^k microseconds and fit no bucket before it. The last
// has no bound.
inline constexpr std::size_t kLatencyBuckets = 28;
// Groups with names beyond the first so many are counted together, under kOtherGroups.
inline constexpr std::size_t kMostCountedGroups = 64;
inline constexpr const char* kOtherGroups = "(other)";

struct CallStats {
  std::string group;
  std::string operation;  // A collective's name, "send" or "receive".
  bool on_device = false;
  std::uint64_t calls = 0;  // That succeeded. The next three count only those.
  std::uint64_t bytes = 0;
  double seconds = 0;
  std::array<std::uint64_t, kLatencyBuckets> latency{};
  std::uint64_t failures = 0;
};

struct PeerStats {
  int rank = 0;  // Its global rank.
  std::string host;
  // A wait for a rank that is itself held up by a third counts against the third.
  double collective_wait_seconds = 0;
  double transfer_wait_seconds = 0;
  // Of messages. Collectives inside a host need none.
  std::uint64_t sent_bytes = 0;
  std::uint64_t received_bytes = 0;
  std::uint64_t saved_bytes = 0;  // Of those sent, what lossless compression kept off the wire.
  std::uint64_t reconnects = 0;
  // Of large messages from it: their bytes, and the time in which both ends were ready and one was
  // under way. Their ratio is the link's rate, however late either rank was.
  std::uint64_t link_bytes = 0;
  double link_seconds = 0;
};

// Sums over the process's ranks since it started. Only the first three fields can fall.
struct Stats {
  int rank = -1;  // Its global rank, in the first of the largest groups that it has joined.
  int open_groups = 0;
  double oldest_call_seconds = 0;  // The age of the oldest collective that is running.
  std::vector<CallStats> calls;
  std::vector<PeerStats> peers;
};

ACCL_API Stats stats();

struct Dump {
  std::string text;  // The verdicts and the last few operations.
  std::string json;  // The whole record.
};

// Asks the ranks of every open group where they stand, which takes a few seconds if some are
// frozen, and returns a dump for each of this process's ranks. With ACCL_DUMP_DIR, every rank that
// is asked writes its record there.
ACCL_API std::vector<Dump> dump();

// The JSON record of each of this process's ranks. It asks no other rank, and writes no file.
ACCL_API std::vector<std::string> records();

}  // namespace accl
