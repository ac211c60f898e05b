#pragma once

#include <cstdint>
#include <string>

#include "base/token.h"
#include "base/wire.h"
#include "transport/socket/contact.h"

namespace accl::runtime {

// What the other ranks of a group need to know of one.
struct PeerInfo {
  std::uint64_t worker = 0;
  Token secret;               // Admits connections to the worker.
  std::uint64_t host = 0;     // In a roster, equal for ranks that can map each other's memory.
  std::uint64_t machine = 0;  // Equal for ranks under one kernel, which may share a GPU.
  std::uint64_t process = 0;
  std::string host_name;
  std::uint32_t pid = 0;
  transport::Contact contact;
  std::string cpu;
  std::string profile;  // Rank 0's is the group's: see GroupProfile.
  std::int32_t global_rank = 0;

  // This thread's PeerInfo, without a worker's fields.
  static PeerInfo of_this_thread();
  static PeerInfo read(WireReader& reader);
  void write(WireWriter& writer) const;
};

// As "rank 3 (host b, pid 911)".
std::string describe_rank(int rank, const PeerInfo& info);

}  // namespace accl::runtime
