#include "transport/socket/tls.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "transport/socket/stream.h"

namespace accl::transport {
namespace {

using openssl::Guard;

// ALPN's lists, in which each name follows its length. The handshake authenticates the choice.
constexpr std::string_view kEither = "\012accl-clear\010accl-tls";
constexpr std::string_view kOnlyClear = kEither.substr(0, 11);
constexpr std::string_view kOnlyEncrypted = kEither.substr(11);
constexpr std::string_view kKeyIdentity = "accl";

constexpr std::size_t kRecordBytes = 16 * kKiB;
// For one system call. Much more would leave the cache between OpenSSL's pass and the kernel's.
constexpr std::size_t kBatchBytes = 128 * kKiB;
// Most of a large job's connections only ever carry short notes.
constexpr std::size_t kFirstInboxBytes = 4 * kKiB;

const unsigned char* as_octets(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string_view as_text(const unsigned char* octets, unsigned size) {
  return {reinterpret_cast<const char*>(octets), size};
}

// Other users of OpenSSL on this thread must not find our errors in its queue.
std::string take_reason(const openssl::Library& library) {
  const char* reason = library.ERR_reason_error_string(library.ERR_peek_last_error());
  library.ERR_clear_error();
  return reason != nullptr ? reason : "it gives no reason";
}

ssize_t failure(int number) {
  errno = number;
  return -1;
}

}  // namespace

// What OpenSSL calls, and the settings that all connections share.
struct Tls::Callbacks {
  static Tls& of(openssl::Bio* bio) {
    return *static_cast<Tls*>(openssl::library().BIO_get_data(bio));
  }
  static Tls& of(openssl::Ssl* ssl) { return of(openssl::library().SSL_get_rbio(ssl)); }

  // The end of the stream is kept from OpenSSL, so that any error of its own means bad bytes.
  static int read(openssl::Bio* bio, char* bytes, int size) {
    Tls& tls = of(bio);
    const std::size_t count = tls.take({bytes, static_cast<std::size_t>(size)});
    if (count != 0) return static_cast<int>(count);
    tls.is_starved_ = true;
    tls.library_.BIO_set_flags(bio, openssl::kBioRetryRead);
    return -1;
  }

  static int write(openssl::Bio* bio, const char* bytes, int size) {
    of(bio).outbox_.append(bytes, size);
    return size;
  }

  static long control(openssl::Bio*, int command, long, void*) {
    return command == openssl::kBioFlush ? 1 : 0;
  }

  static unsigned callee_key(openssl::Ssl* ssl, const char*, unsigned char* key, unsigned room) {
    Tls& tls = of(ssl);
    if (room < tls.key_.size()) return 0;
    std::memcpy(key, tls.key_.data(), tls.key_.size());
    tls.has_used_key_ = true;
    return tls.key_.size();
  }

  static unsigned caller_key(openssl::Ssl* ssl, const char*, char* identity, unsigned identity_room,
                             unsigned char* key, unsigned room) {
    if (identity_room <= kKeyIdentity.size()) return 0;
    *std::ranges::copy(kKeyIdentity, identity).out = 0;
    return callee_key(ssl, identity, key, room);
  }

  static int choose(openssl::Ssl* ssl, const unsigned char** chosen, unsigned char* size,
                    const unsigned char* offered, unsigned offered_size, void*) {
    const std::string_view offer = as_text(offered, offered_size);
    if (offer != kEither && offer != kOnlyEncrypted) return openssl::kAlpnFatal;
    const bool is_clear = offer == kEither && !of(ssl).is_wanted_;
    const std::string_view name = (is_clear ? kOnlyClear : kOnlyEncrypted).substr(1);
    *chosen = as_octets(name);
    *size = name.size();
    return openssl::kAlpnChosen;
  }

  static bio_method_st* make_method(const openssl::Library& library) {
    bio_method_st* method = library.BIO_meth_new(openssl::kBioSourceSink, "ACCL's stream");
    if (method == nullptr) fail(ErrorCode::kSystem, "OpenSSL fails: ", take_reason(library));
    library.BIO_meth_set_read(method, read);
    library.BIO_meth_set_write(method, write);
    library.BIO_meth_set_ctrl(method, control);
    return method;
  }

  static openssl::Context* make_context(const openssl::Library& library) {
    openssl::Context* context = library.SSL_CTX_new(library.TLS_method());
    if (context == nullptr ||
        library.SSL_CTX_ctrl(context, openssl::kSetLeastVersion, openssl::kTls13, nullptr) != 1 ||
        library.SSL_CTX_ctrl(context, openssl::kSetMostVersion, openssl::kTls13, nullptr) != 1 ||
        library.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
        library.SSL_CTX_set_num_tickets(context, 0) != 1) {
      fail(ErrorCode::kSystem, "OpenSSL cannot set up TLS 1.3: ", take_reason(library));
    }
    library.SSL_CTX_ctrl(context, openssl::kSetSessionCacheMode, 0, nullptr);
    library.SSL_CTX_set_psk_client_callback(context, caller_key);
    library.SSL_CTX_set_psk_server_callback(context, callee_key);
    library.SSL_CTX_set_alpn_select_cb(context, choose, nullptr);
    return context;
  }
};

void Tls::Free::operator()(openssl::Ssl* ssl) const {
  const Guard guard;
  if (!Guard::is_gone()) openssl::library().SSL_free(ssl);
}

Tls::Tls(int fd, Role role, const Digest& key, bool wishes_encryption,
         std::uint64_t records_per_key)
    : fd_(fd), key_(key), is_wanted_(wishes_encryption), records_per_key_(records_per_key) {
  const Guard guard;
  if (Guard::is_gone()) return;
  static openssl::Context* const kContext = Callbacks::make_context(library_);
  static const bio_method_st* const kMethod = Callbacks::make_method(library_);
  ssl_.reset(library_.SSL_new(kContext));
  openssl::Bio* bio = ssl_ ? library_.BIO_new(kMethod) : nullptr;
  if (bio == nullptr) fail(ErrorCode::kSystem, "OpenSSL fails: ", take_reason(library_));
  library_.BIO_set_data(bio, this);
  library_.BIO_set_init(bio, 1);
  library_.SSL_set_bio(ssl_.get(), bio, bio);
  if (role == Role::kCallee) {
    library_.SSL_set_accept_state(ssl_.get());
    return;
  }
  library_.SSL_set_connect_state(ssl_.get());
  // No authority is trusted, so a callee that shows a certificate in place of the key fails.
  library_.SSL_set_verify(ssl_.get(), openssl::kVerifyPeer, nullptr);
  const std::string_view offer = is_wanted_ ? kOnlyEncrypted : kEither;
  if (library_.SSL_set_alpn_protos(ssl_.get(), as_octets(offer), offer.size()) != 0) {
    fail(ErrorCode::kSystem, "OpenSSL fails: ", take_reason(library_));
  }
}

void Tls::start() {
  may_read_ = false;
  shake_hands();
  may_read_ = true;
}

bool Tls::shake_hands() {
  const Guard guard;
  if (Guard::is_gone()) return false;
  is_starved_ = false;
  if (library_.SSL_do_handshake(ssl_.get()) != 1) {
    if (!is_starved_) {
      fail(ErrorCode::kMismatch, "it did not prove the key (", take_reason(library_), ")");
    }
    if (end_) fail_stream(*end_);
    return false;
  }
  if (library_.SSL_session_reused(ssl_.get()) != 1) {
    fail(ErrorCode::kMismatch, "it did not prove the key (it did not use it)");
  }
  const unsigned char* chosen = nullptr;
  unsigned size = 0;
  library_.SSL_get0_alpn_selected(ssl_.get(), &chosen, &size);
  is_wanted_ |= as_text(chosen, size) != kOnlyClear.substr(1);
  return true;
}

bool Tls::has_rejected_proof() const {
  constexpr char kAlert = 21;  // The type of record that takes the place of a ServerHello.
  return has_used_key_ && outbox_.starts_with(kAlert);
}

void Tls::read_ahead() { inbox_.resize(kFirstInboxBytes); }

// Sets errno if any bytes are still held.
bool Tls::flush() {
  while (held() != 0) {
    const ssize_t sent = ::send(fd_, outbox_.data() + sent_, held(), MSG_NOSIGNAL);
    if (sent < 0) return false;
    sent_ += sent;
  }
  outbox_.clear();
  sent_ = 0;
  return true;
}

bool Tls::seal(std::span<const char> bytes) {
  const Guard guard;
  if (Guard::is_gone()) return false;
  bool is_sound = true;
  if (records_ >= records_per_key_) {
    is_sound = library_.SSL_key_update(ssl_.get(), openssl::kUpdateOwnKey) == 1;
    records_ = 0;
  }
  records_ += divide_up(bytes.size(), kRecordBytes);
  std::size_t written = 0;
  if (is_sound && library_.SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &written) == 1 &&
      written == bytes.size()) {
    return true;
  }
  library_.ERR_clear_error();
  return false;
}

ssize_t Tls::send(std::span<const iovec> parts) {
  if (end_ == EBADMSG) return failure(EBADMSG);
  if (!flush()) return -1;
  ssize_t total = 0;
  for (const iovec& part : parts) {
    std::span rest(static_cast<const char*>(part.iov_base), part.iov_len);
    while (!rest.empty()) {
      const std::size_t size =
          std::min(rest.size(), round_up(kBatchBytes - outbox_.size(), kRecordBytes));
      if (!seal(rest.first(size))) return failure(ECONNABORTED);
      rest = rest.subspan(size);
      total += static_cast<ssize_t>(size);
      if (outbox_.size() >= kBatchBytes && !flush()) return errno == EAGAIN ? total : -1;
    }
  }
  return flush() || errno == EAGAIN ? total : -1;
}

std::size_t Tls::read_stream(std::span<char> bytes) {
  if (end_ || !may_read_) return 0;
  const ssize_t count = recv(fd_, bytes.data(), bytes.size(), 0);
  if (count == 0 || (count < 0 && errno != EAGAIN)) end_ = count == 0 ? 0 : errno;
  return std::max<ssize_t>(count, 0);
}

std::size_t Tls::take(std::span<char> bytes) {
  if (inbox_.empty()) return read_stream(bytes);
  // After a short read the next would most likely find nothing. But only it can show the end of the
  // stream, which a caller that gets no bytes will not look for.
  if (unread_.empty() && !(is_drained_ && has_result_)) {
    if (was_inbox_full_) inbox_.resize(std::min(4 * inbox_.size(), kBatchBytes));
    unread_ = std::span(inbox_).first(read_stream(inbox_));
    was_inbox_full_ = unread_.size() == inbox_.size();
    is_drained_ = !was_inbox_full_;
  }
  const std::size_t count = std::min(bytes.size(), unread_.size());
  if (count != 0) std::memcpy(bytes.data(), unread_.data(), count);
  unread_ = unread_.subspan(count);
  record_.size += count;
  return count;
}

void Tls::on_altered() {
  end_ = EBADMSG;
  log_warning_once(concat("data from ", peer_address(fd_).text(), " was altered on its way (",
                          take_reason(library_), "); it is dropped, with its connection"));
}

ssize_t Tls::receive(std::span<const iovec> parts) {
  const Guard guard;
  if (Guard::is_gone()) return failure(EAGAIN);
  ssize_t total = 0;
  has_result_ = is_drained_ = is_starved_ = false;
  for (const iovec& part : parts) {
    std::span rest(static_cast<char*>(part.iov_base), part.iov_len);
    while (!rest.empty() && !is_starved_ && end_ != EBADMSG) {
      std::size_t count = 0;
      if (library_.SSL_read_ex(ssl_.get(), rest.data(), rest.size(), &count) == 1) {
        rest = rest.subspan(count);
        total += static_cast<ssize_t>(count);
        has_result_ = true;
        record_ = {.start = record_.start + record_.size};
      } else if (!is_starved_) {
        on_altered();
      }
    }
  }
  // At once, though sound bytes came before: no event would bring the caller back for it.
  if (end_ == EBADMSG) return failure(EBADMSG);
  if (total != 0 || end_ == 0) return total;
  return failure(end_.value_or(EAGAIN));
}

}  // namespace accl::transport
