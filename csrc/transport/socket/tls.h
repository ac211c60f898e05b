#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/core/poller.h"
#include "transport/socket/openssl.h"
#include "transport/socket/trust.h"

namespace accl::transport {

// TLS 1.3 over a non-blocking stream, with a pre-shared key and an ephemeral key exchange. The ends
// agree within the handshake whether what follows it is encrypted. If not, this can be dropped: it
// reads no byte beyond those that it needs until read_ahead().
class Tls final : public Cipher {
 public:
  enum class Role : std::uint8_t { kCaller, kCallee };

  // AES-GCM is good for 2^24.5 records under one key (RFC 8446, section 5.5).
  static constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 23;

  // The descriptor must outlive it.
  Tls(int fd, Role role, const Digest& key, bool wishes_encryption,
      std::uint64_t records_per_key = kRecordsPerKey);

  // Makes the caller's first message, and reads nothing.
  void start();
  // Takes in what has arrived, and returns whether the peer has proved the key. Its own messages
  // are held until send(). Throws kMismatch for bytes that are not a handshake under this key, and
  // kPeerLost if the stream has ended.
  bool shake_hands();
  // For a callee that has sent nothing: whether it has failed on the proof in the first message.
  bool has_rejected_proof() const;
  // After the handshake: whether either end has wished for encryption.
  bool is_wanted() const { return is_wanted_; }
  void read_ahead();

  ssize_t send(std::span<const iovec> parts) override;
  ssize_t receive(std::span<const iovec> parts) override;
  std::size_t held() const override { return outbox_.size() - sent_; }
  PartialRecord partial_record() const override { return is_starved_ ? record_ : PartialRecord(); }

 private:
  struct Callbacks;
  struct Free {
    void operator()(openssl::Ssl* ssl) const;
  };

  bool flush();
  bool seal(std::span<const char> bytes);
  std::size_t take(std::span<char> bytes);
  std::size_t read_stream(std::span<char> bytes);
  void on_altered();

  const openssl::Library& library_ = openssl::library();
  int fd_;
  Digest key_;
  bool is_wanted_;
  bool has_used_key_ = false;
  std::uint64_t records_per_key_;
  std::uint64_t records_ = 0;
  std::unique_ptr<openssl::Ssl, Free> ssl_;

  std::string outbox_;
  std::size_t sent_ = 0;
  std::vector<char> inbox_;  // Empty until read_ahead().
  std::span<char> unread_;
  PartialRecord record_;  // What OpenSSL has taken since it last gave any bytes.
  bool was_inbox_full_ = false;
  bool may_read_ = true;
  bool has_result_ = false;  // This receive() has bytes to return.
  bool is_drained_ = false;  // By a short read in this receive().
  bool is_starved_ = false;  // OpenSSL has asked for bytes that have not come.
  std::optional<int> end_;   // Why no more will: an errno, or zero for the end of the stream.
};

}  // namespace accl::transport
