#pragma once

#include <cstdint>
#include <string_view>

#include "base/numbers.h"
#include "base/wire.h"

// What the ranks of a group tell each other about its health.
namespace accl::runtime {

enum class Note : std::uint8_t {
  kFailure,  // The group has failed.
  kAsk,      // Wants a survey.
  kProbe,    // Wants a status.
  kStatus,
  kFinding,
  kCount,    // What the sender's all_to_all has for the receiver.
  kTrouble,  // Another of the sender's groups has failed.
  kDeath,
  kPing,
  kPong,
};

inline WireWriter start_note(Note kind) {
  WireWriter writer;
  writer.put(static_cast<std::uint32_t>(kind));
  return writer;
}

inline Note read_kind(WireReader& reader) {
  return static_cast<Note>(reader.get_below(static_cast<std::size_t>(Note::kPong) + 1));
}

// Short enough that a note has room for four, and for all the largest group's ranks twice.
inline std::string_view clipped(std::string_view text) { return text.substr(0, 3 * kKiB); }

}  // namespace accl::runtime
