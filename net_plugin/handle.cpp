#include "handle.h"

#include <algorithm>
#include <array>

#include "base/wire.h"
#include "protocol.h"

namespace accl::plugin {
namespace {

// The first four bytes never change their meaning, so that any two versions tell each other apart.
using Magic = std::array<std::uint8_t, 2>;
constexpr Magic kMagic{0xac, 0xc1};
constexpr Magic kVersion{kPluginProtocol, transport::kProtocolVersion};

}  // namespace

Handle Handle::read(std::span<const std::byte, abi::kHandleBytes> bytes) {
  WireReader reader(bytes);
  if (reader.get<Magic>() != kMagic) {
    fail(ErrorCode::kMismatch,
         "the peer does not use ACCL's plugin; give all ranks the same NCCL_NET_PLUGIN");
  }
  if (reader.get<Magic>() != kVersion) {
    fail(ErrorCode::kMismatch, "the peer has another version of ACCL; install the same on all");
  }
  return {.worker = reader.get<transport::PeerId>(),
          .listener = reader.get<std::uint32_t>(),
          .worker_index = reader.get<std::uint8_t>(),
          .contact = transport::Contact::read_compact(reader)};
}

void Handle::write(std::span<std::byte, abi::kHandleBytes> bytes) const {
  WireWriter writer;
  writer.put(kMagic).put(kVersion).put(worker).put(listener).put(worker_index);
  contact.write_compact(writer, bytes.size() - writer.bytes().size());
  require(writer.bytes().size() <= bytes.size(), "a contact fits in a handle");
  std::fill(std::ranges::copy(writer.bytes(), bytes.begin()).out, bytes.end(), std::byte{});
}

}  // namespace accl::plugin
