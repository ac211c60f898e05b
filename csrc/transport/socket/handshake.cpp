#include "transport/socket/handshake.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/wire.h"
#include "transport/socket/tls.h"

namespace accl::transport {
namespace {

// Bytes with a higher number in that place are no Hello.
constexpr std::uint32_t kMostProtocol = 255;

// A new connection's buffer is empty, so each step goes whole, or the connection is no good.
void send_whole(Socket& socket, std::span<const std::byte> bytes) {
  if (send_some(socket, bytes) != bytes.size()) fail_stream(ENOBUFS);
}

void send_whole(Tls& tls, std::span<const std::byte> bytes = {}) {
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const ssize_t sent = tls.send({&part, 1});
  if (sent < 0) fail_stream(errno);
  if (std::cmp_not_equal(sent, bytes.size()) || tls.held() != 0) fail_stream(ENOBUFS);
}

std::unique_ptr<Tls> start_tls(const Socket& socket, Tls::Role role, const Key& key,
                               const Hello& hello) {
  WireWriter message;
  const Digest shared = key.trust.derive("tls", message.put(key.token).put(hello).bytes());
  return std::make_unique<Tls>(socket.fd(), role, shared,
                               key.trust.encrypts_to(peer_address(socket.fd())));
}

void finish_tls(Socket& socket, std::unique_ptr<Tls> tls, bool is_spare) {
  socket.readable = true;
  if (is_spare || !tls->is_wanted()) return;
  tls->read_ahead();
  socket.encrypt(std::move(tls));
}

}  // namespace

Token name_of(const Token& token) { return token_of(keyed_hash(bytes_of(token), "name")); }

CallerHandshake::CallerHandshake(std::unique_ptr<Socket> socket, const Credentials& credentials)
    : socket_(std::move(socket)),
      credentials_(&credentials),
      hello_{.token = name_of(credentials.token),
             .sender = credentials.sender,
             .purpose = credentials.purpose} {}

CallerHandshake::CallerHandshake(std::unique_ptr<Socket> socket, const Hello& hello)
    : socket_(std::move(socket)), hello_(hello) {}

CallerHandshake::~CallerHandshake() = default;

bool CallerHandshake::greet() {
  if (send_some(*socket_, bytes_of(hello_)) == 0) return false;
  has_greeted_ = true;
  if (credentials_ == nullptr) return true;
  tls_ =
      start_tls(*socket_, Tls::Role::kCaller, {credentials_->token, credentials_->trust}, hello_);
  tls_->start();
  send_whole(*tls_);
  return true;
}

bool CallerHandshake::hear_verdict() {
  Verdict verdict = Verdict::kUnknown;
  if (receive_some(*socket_, writable_bytes_of(verdict)) == 0) return false;
  if (verdict == (tls_ ? Verdict::kGoOn : Verdict::kWelcome)) return may_go_on_ = true;
  switch (verdict) {
    case Verdict::kUnknown:
      fail(ErrorCode::kMismatch, "another rank or group listens there");
    case Verdict::kOtherSecret:
      fail(ErrorCode::kMismatch, kOtherSecret);
    case Verdict::kNoOpenSsl:
      fail(ErrorCode::kMismatch, kNoOpenSsl);
    default:
      fail(ErrorCode::kMismatch, "another service answered");
  }
}

bool CallerHandshake::prove() {
  if (!tls_->shake_hands()) {
    send_whole(*tls_);
    return false;
  }
  send_whole(*tls_, bytes_of(Introduction{.token = credentials_->own_token,
                                          .from = own_address(socket_->fd()),
                                          .to = peer_address(socket_->fd()),
                                          .is_spare = std::uint16_t{credentials_->is_spare}}));
  finish_tls(*socket_, std::move(tls_), credentials_->is_spare);
  return true;
}

std::unique_ptr<Socket> CallerHandshake::progress() {
  if ((!has_greeted_ && !greet()) || (!may_go_on_ && !hear_verdict())) return nullptr;
  if (!tls_) {
    send_whole(*socket_, bytes_of(Verdict::kWelcome));
  } else if (!std::exchange(socket_->readable, false) || !prove()) {
    return nullptr;
  }
  return std::move(socket_);
}

CalleeHandshake::CalleeHandshake(std::unique_ptr<Socket> socket, bool is_local)
    : socket_(std::move(socket)), is_local_(is_local) {
  socket_->readable = socket_->writable = true;
}

CalleeHandshake::~CalleeHandshake() = default;

// Closing with bytes unread would reset the connection, and could take the answer with it.
void CalleeHandshake::refuse(std::span<const std::byte> answer) {
  send_whole(*socket_, answer);
  shutdown(socket_->fd(), SHUT_WR);
  socket_->readable = true;
  stage_ = Stage::kRefused;
}

// Such a caller is at a rendezvous. It takes a welcome, and then a record that holds an error.
void CalleeHandshake::refuse_old_protocol(const Admission& admission) {
  const std::string text =
      concat("a rank at ", peer_address(socket_->fd()).text(), " runs an older ACCL (protocol ",
             hello_.protocol, ") than rank 0 (protocol ", kProtocolVersion,
             "); install the same version on all hosts");
  WireWriter body;
  body.put(std::uint32_t{1}).put_error({ErrorCode::kMismatch, text});
  WireWriter answer;
  answer.put(Verdict::kWelcome).put(static_cast<std::uint32_t>(body.bytes().size()));
  refuse(answer.append(body.bytes()).bytes());
  if (admission.on_refusal) admission.on_refusal(*key_, Admission::Refusal::kOldProtocol, text);
}

void CalleeHandshake::judge(const Admission& admission) {
  if (hello_.protocol > kMostProtocol) fail(ErrorCode::kMismatch, "a stranger called");
  const bool is_named = !is_local_ && hello_.protocol >= kFirstProvingProtocol;
  try {
    key_ = admission.key_for({hello_, is_named});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    refuse(bytes_of(Verdict::kNoOpenSsl));
    if (!admission.on_refusal) return;
    admission.on_refusal({}, Admission::Refusal::kNoOpenSsl,
                         concat("a caller at ", peer_address(socket_->fd()).text(),
                                " was refused, because the host that it called ", error.what()));
    return;
  }
  if (!key_ && !is_named) fail(ErrorCode::kMismatch, "a stranger called");
  if (!key_) {
    refuse(bytes_of(Verdict::kUnknown));
  } else if (is_local_) {
    send_whole(*socket_, bytes_of(Verdict::kWelcome));
    stage_ = Stage::kFinishing;
  } else if (is_named) {
    tls_ = start_tls(*socket_, Tls::Role::kCallee, *key_, hello_);
    stage_ = Stage::kProof;
  } else {
    refuse_old_protocol(admission);
  }
}

void CalleeHandshake::check_proof(const Admission& admission) {
  bool is_done = false;
  try {
    is_done = tls_->shake_hands();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch || is_welcomed() || !tls_->has_rejected_proof()) throw;
    refuse(bytes_of(Verdict::kOtherSecret));
    if (!admission.on_refusal) return;
    admission.on_refusal(*key_, Admission::Refusal::kOtherSecret,
                         concat("a caller at ", peer_address(socket_->fd()).text(),
                                " was refused: ", CallerHandshake::kOtherSecret));
    return;
  }
  if (stage_ == Stage::kProof && tls_->held() != 0) {
    send_whole(*socket_, bytes_of(Verdict::kGoOn));
    stage_ = Stage::kFinishing;
  }
  send_whole(*tls_);
  if (is_done) stage_ = Stage::kIntroducing;
}

bool CalleeHandshake::hear_introduction() {
  while (received_ < sizeof introduction_) {
    const std::span<std::byte> rest = writable_bytes_of(introduction_).subspan(received_);
    const iovec part{rest.data(), rest.size()};
    const ssize_t count = tls_->receive({&part, 1});
    if (count < 0 && errno == EAGAIN) return false;
    if (count <= 0) fail_stream(count == 0 ? 0 : errno);
    received_ += count;
  }
  return true;
}

std::optional<Accepted> CalleeHandshake::progress(const Admission& admission) {
  while (stage_ == Stage::kHello && socket_->readable) {
    received_ += receive_some(*socket_, writable_bytes_of(hello_).subspan(received_));
    if (received_ != sizeof hello_) continue;
    received_ = 0;
    judge(admission);
  }
  if (!socket_->readable) return {};

  Accepted accepted{.hello = hello_};
  if (is_local_) {
    std::byte echo{};
    if (receive_some(*socket_, {&echo, 1}) == 0) return {};
  } else {
    if (stage_ == Stage::kProof || stage_ == Stage::kFinishing) check_proof(admission);
    if (stage_ == Stage::kRefused) {
      std::array<std::byte, 4 * kKiB> ignored{};
      while (received_ < sizeof ignored && socket_->readable) {
        received_ += receive_some(*socket_, ignored);
      }
      if (socket_->readable) fail(ErrorCode::kMismatch, "a stranger went on talking");
      return {};
    }
    socket_->readable = false;  // TLS reads until it has to wait.
    if (stage_ != Stage::kIntroducing || !hear_introduction()) return {};
    accepted.callers_token = introduction_.token;
    accepted.is_translated = !introduction_.from.same_host_as(peer_address(socket_->fd())) ||
                             !introduction_.to.same_host_as(own_address(socket_->fd()));
    accepted.is_spare = introduction_.is_spare != 0;
    finish_tls(*socket_, std::move(tls_), accepted.is_spare);
  }
  accepted.hello.token = key_->token;
  accepted.socket = std::move(socket_);
  return accepted;
}

}  // namespace accl::transport
