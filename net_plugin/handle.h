#pragma once

#include <cstdint>
#include <span>

#include "abi/common.h"
#include "transport/socket/contact.h"

namespace accl::plugin {

// What NCCL carries from a listener to whoever is to connect to it.
struct Handle {
  static Handle read(std::span<const std::byte, abi::kHandleBytes> bytes);
  void write(std::span<std::byte, abi::kHandleBytes> bytes) const;

  transport::PeerId worker = 0;
  std::uint32_t listener = 0;
  std::uint8_t worker_index = 0;  // Which of its process's workers that is.
  transport::Contact contact;
};

}  // namespace accl::plugin
