#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "accl/export.h"
#include "accl/types.h"

// Rules that overrule the cost model, and the profiles that store them.
namespace accl {

// How a plan is run. Zero leaves a knob at its default.
struct Knobs {
  static constexpr std::size_t kLeastSliceBytes = 4096;
  static constexpr std::size_t kMostSliceBytes = std::size_t{1} << 30;
  static constexpr std::uint32_t kMostChannels = 64;
  static constexpr std::uint32_t kMostConnections = 32;
  static constexpr std::size_t kLeastSocketBufferBytes = 16384;
  static constexpr std::size_t kMostSocketBufferBytes = std::size_t{1} << 28;

  // Of each block. Less is used if a slot cannot hold it.
  std::size_t slice_bytes = 0;
  // Slices in flight, or thread blocks if one kernel runs the call. See Candidate::most_channels.
  std::uint32_t channels = 0;
  // TCP connections that carry data to each peer.
  std::uint32_t connections = 0;
  // Of each of those. It belongs to the connections, so it lasts until a call names another size.
  std::size_t socket_buffer_bytes = 0;

  bool operator==(const Knobs&) const = default;
};

// Of a group's rules, a call follows the first that covers it and whose algorithm may serve it.
struct Rule {
  static constexpr std::size_t kNoLimit = std::numeric_limits<std::size_t>::max();

  Collective collective = Collective::kAllReduce;
  bool on_device = false;
  // A block's size, or the message's where there are no blocks. The range is widened to whole
  // doublings. Ranks do not know each other's sizes in all_to_all, so its rules take no range.
  std::size_t min_bytes = 0;
  std::size_t max_bytes = kNoLimit;
  std::string algorithm;  // As in a Candidate. Empty: the cost model's choice.
  Knobs knobs;

  bool operator==(const Rule&) const = default;
};

inline constexpr std::size_t kMostRules = 1024;

// Throws kInvalidArgument for a rule that no group could follow.
ACCL_API void check_rule(const Rule& rule);

// An algorithm that may serve a call, and how it would run under no rule.
struct Candidate {
  std::string algorithm;  // As "direct+one_shot", "hybrid:ring" or "flat:halving".
  double seconds = 0;     // Modelled.
  std::size_t slice_bytes = 0;
  std::uint32_t channels = 0;
  std::uint32_t most_channels = 0;
  bool in_kernel = false;  // One kernel runs the call, so its channels are thread blocks.
  bool uses_tcp = false;
};

// What tells clusters apart, in words. It names no host, and their order does not count.
struct ClusterShape {
  std::string hosts;
  std::string cpu;
  std::string transport;
  std::string gpus;  // Empty for calls on host memory.

  bool operator==(const ClusterShape&) const = default;
};

struct Profile {
  static constexpr int kVersion = 1;
  static constexpr std::size_t kMostBytes = std::size_t{256} * 1024;

  struct Cluster {
    ClusterShape shape;
    std::vector<Rule> rules;  // For CUDA calls if the shape has GPUs.
  };
  std::vector<Cluster> clusters;
};

// Throws kUnsupported for a newer version, and kInvalidArgument for anything else that is not a
// profile. The message goes on from the file's name, as "is corrupt: line 3: ...".
ACCL_API Profile parse_profile(std::string_view bytes);

// Where groups look for a profile under the present settings. Empty if they do not.
ACCL_API std::string profile_path();

}  // namespace accl
