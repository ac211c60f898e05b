#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/token.h"
#include "transport/socket/address.h"

namespace accl::transport {

using Digest = std::array<std::byte, 32>;

// HMAC-SHA256, from OpenSSL. What is made for one `use` says nothing of what is made for another.
Digest keyed_hash(std::span<const std::byte> key, std::string_view use,
                  std::span<const std::byte> message = {});
// Its first half.
Token token_of(const Digest& digest);

// The job's secret, and which connections are to be encrypted.
class Trust {
 public:
  // No secret, and ACCL_ENCRYPT=auto.
  Trust() = default;
  // Throws kInvalidArgument if a setting is bad, or the secret's file cannot be read.
  static Trust from_settings();
  // The secret alone, whatever ACCL_ENCRYPT holds.
  static Trust from_secret_setting();
  // The same secret, for connections that carry tokens, and so are always encrypted.
  Trust insisting() const;
  // The same, with the other's secret if it has none.
  Trust or_secret_of(const Trust& other) const;

  bool has_secret() const { return !secret_.empty(); }
  bool always_encrypts() const;
  bool never_encrypts() const { return mode_ == Mode::kNever; }
  // This end's wish. A connection is encrypted if either end wishes it.
  bool encrypts_to(const Address& peer) const;

  // A key that takes both the secret and `message` to make.
  Digest derive(std::string_view use, std::span<const std::byte> message) const;
  // Lets ranks that are already admitted compare their secrets, with no need of OpenSSL. It is zero
  // only if there is none.
  std::uint32_t checksum(std::uint64_t salt) const;

  bool operator==(const Trust&) const = default;

 private:
  enum class Mode : std::uint8_t { kAuto, kNever, kAlways };

  std::string secret_;
  Mode mode_ = Mode::kAuto;
};

}  // namespace accl::transport
