#include "transport/socket/trust.h"

#include "accl/info.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/wire.h"
#include "transport/socket/openssl.h"

namespace accl::transport {

Digest keyed_hash(std::span<const std::byte> key, std::string_view use,
                  std::span<const std::byte> message) {
  const openssl::Library& library = openssl::library();
  WireWriter writer;
  const std::span<const std::byte> text = writer.put_text(use).append(message).bytes();
  Digest digest{};
  const openssl::Guard guard;
  if (openssl::Guard::is_gone()) fail(ErrorCode::kAborted, "this process is exiting");
  if (library.HMAC(library.EVP_sha256(), key.data(), static_cast<int>(key.size()),
                   reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                   reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    library.ERR_clear_error();
    fail(ErrorCode::kSystem, "OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

Token token_of(const Digest& digest) { return WireReader(digest).get<Token>(); }

Trust Trust::from_secret_setting() {
  Trust trust;
  trust.secret_ = secret_setting();
  return trust;
}

Trust Trust::from_settings() {
  Trust trust = from_secret_setting();
  const std::string mode = setting("ACCL_ENCRYPT");
  if (mode != "auto") trust.mode_ = mode == "1" ? Mode::kAlways : Mode::kNever;
  return trust;
}

Trust Trust::insisting() const {
  Trust trust = *this;
  trust.mode_ = Mode::kAlways;
  return trust;
}

Trust Trust::or_secret_of(const Trust& other) const {
  Trust trust = *this;
  if (!has_secret()) trust.secret_ = other.secret_;
  return trust;
}

bool Trust::always_encrypts() const {
  return mode_ == Mode::kAlways || (mode_ == Mode::kAuto && has_secret());
}

bool Trust::encrypts_to(const Address& peer) const {
  return always_encrypts() || (mode_ == Mode::kAuto && !peer.is_private());
}

Digest Trust::derive(std::string_view use, std::span<const std::byte> message) const {
  // With the prefix it is never empty, nor shorter than FIPS allows a key to be.
  WireWriter key;
  return keyed_hash(key.put_text("ACCL's secret").put_text(secret_).bytes(), use, message);
}

std::uint32_t Trust::checksum(std::uint64_t salt) const {
  return has_secret() ? static_cast<std::uint32_t>(hash_text(secret_, salt)) | 1U : 0;
}

}  // namespace accl::transport
