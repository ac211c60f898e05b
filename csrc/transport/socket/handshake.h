#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/token.h"
#include "transport/core/link.h"
#include "transport/socket/stream.h"
#include "transport/socket/trust.h"

// How every stream connection starts. Over TCP:
//
//   caller: a Hello, and TLS's ClientHello
//   callee: a Verdict, and the rest of its side of TLS's handshake
//   caller: TLS's Finished, and an encrypted Introduction
//
// TLS's pre-shared key is made from the job's secret, the callee's token and the Hello. So both
// ends prove the first two, and the third cannot be altered. Unless an end wishes for encryption,
// the stream then goes on in the clear.
//
// Over a Unix socket the kernel has vouched for the user. The Hello holds the token itself, the
// callee answers kWelcome, and the caller repeats that.
//
// A caller may be trying several routes, and takes the last step only on the one that it keeps. So
// the end of the others is no bad news.
namespace accl::transport {

class Tls;

// The first version of the protocol that proves a token. Those before it sent the token.
inline constexpr std::uint32_t kFirstProvingProtocol = 8;

// Its layout never changes, so that any two versions can tell each other apart.
struct Hello {
  Token token;  // Over TCP, only its name_of().
  std::uint64_t sender = 0;
  std::uint32_t protocol = kProtocolVersion;
  std::uint32_t purpose = 0;  // The caller's and the callee's own business.
};

// Tells tokens apart, and gives none away.
Token name_of(const Token& token);

// Nothing vouches for a refusal, so it may end a call, but never weaken one.
enum class Verdict : std::uint8_t {
  kWelcome = 0xac,
  kGoOn,
  kUnknown,  // The callee has no such token, or no use for the call.
  kOtherSecret,
  kNoOpenSsl,
};

struct Introduction {
  Token token;  // The caller's own, by which it can be called back.
  // The two ends as the caller sees them.
  Address from;
  Address to;
  std::uint16_t is_spare = 0;
  std::uint32_t unused = 0;
};

// What a caller needs for a call over TCP.
struct Credentials {
  Token token;  // The callee's.
  std::uint64_t sender = 0;
  std::uint32_t purpose = 0;
  Token own_token;
  Trust trust;
  bool is_spare = false;  // See Spare.
};

// A connection that a peer behind NAT has opened, and left for us to call it on. That call starts
// with a handshake of its own, in the other direction.
struct Spare {
  std::unique_ptr<Socket> socket;  // Null until the peer's next has come.
  bool is_taken = false;           // By a call that the peer has not yet noticed.
  bool was_closed = false;         // In good order, as when the peer's process ends.
};

// The caller's side of the handshake, on one connection.
class CallerHandshake {
 public:
  // The verdicts that refuse, and a callee that fails to prove the key, are thrown as kMismatch.
  static constexpr std::string_view kOtherSecret =
      "it has another secret, or only one of the two has any; give all ranks the same ACCL_SECRET";
  static constexpr std::string_view kNoOpenSsl =
      "it cannot load OpenSSL; install libssl3 or openssl-libs there";

  // Over TCP. The credentials must outlive it.
  CallerHandshake(std::unique_ptr<Socket> socket, const Credentials& credentials);
  // Over a Unix socket.
  CallerHandshake(std::unique_ptr<Socket> socket, const Hello& hello);
  ~CallerHandshake();

  // The connection, once it is made. Throws kPeerLost if the stream ends.
  std::unique_ptr<Socket> progress();
  // Whether the callee's host has taken the Hello.
  bool has_greeted() const { return has_greeted_; }

 private:
  bool greet();
  bool hear_verdict();
  bool prove();

  std::unique_ptr<Socket> socket_;
  const Credentials* credentials_ = nullptr;
  Hello hello_;
  std::unique_ptr<Tls> tls_;
  bool has_greeted_ = false;
  bool may_go_on_ = false;
};

// A Hello as it has arrived.
struct Claim {
  Hello hello;
  bool is_named = false;  // It holds a token's name, and not the token.

  bool is_for(const Token& token) const {
    return hello.token == (is_named ? name_of(token) : token);
  }
};

// What a callee wants proved.
struct Key {
  Token token;
  Trust trust;
};

struct Accepted {
  std::unique_ptr<Socket> socket;
  Hello hello;  // With the token that was proved.
  // These are for TCP.
  Token callers_token;
  bool is_translated = false;  // The ends see different addresses, as across NAT.
  bool is_spare = false;
};

// A callee's rules.
struct Admission {
  enum class Refusal : std::uint8_t { kOtherSecret, kOldProtocol, kNoOpenSsl };

  // Nothing for a stranger. Anyone can make any claim, so this should change nothing.
  std::function<std::optional<Key>(const Claim&)> key_for;
  // May be empty. Hears of a caller that seems to be of this job, and was told why it cannot come.
  // Without OpenSSL no claim can be read, so the key is then blank.
  std::function<void(const Key&, Refusal, const std::string& text)> on_refusal;
};

// The callee's side of the handshake, on one connection.
class CalleeHandshake {
 public:
  CalleeHandshake(std::unique_ptr<Socket> socket, bool is_local);
  ~CalleeHandshake();

  // The connection, once the caller has taken the last step. Throws if it is to be dropped.
  std::optional<Accepted> progress(const Admission& admission);
  // Whether its first message was right. Over TCP, that may have been a recording.
  bool is_welcomed() const { return stage_ == Stage::kFinishing || stage_ == Stage::kIntroducing; }
  const Hello& hello() const { return hello_; }
  const Socket& socket() const { return *socket_; }

 private:
  enum class Stage : std::uint8_t { kHello, kProof, kFinishing, kIntroducing, kRefused };

  void judge(const Admission& admission);
  void refuse(std::span<const std::byte> answer);
  void refuse_old_protocol(const Admission& admission);
  void check_proof(const Admission& admission);
  bool hear_introduction();

  std::unique_ptr<Socket> socket_;
  bool is_local_;
  Stage stage_ = Stage::kHello;
  Hello hello_;
  Introduction introduction_;
  std::size_t received_ = 0;  // Of whichever of the two is arriving.
  std::optional<Key> key_;
  std::unique_ptr<Tls> tls_;
};

}  // namespace accl::transport
