#include "transport/tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/wire.h"
#include "transport/socket/handshake.h"

namespace accl::transport {
namespace {

constexpr std::size_t kInboxBytes = sizeof(Frame) + kMostNoteBytes;
// Reading far ahead would copy data twice, and reading too little costs a call for each note.
constexpr std::size_t kReadAhead = 2 * kKiB;
// One connection's turn, so that the others and the calls that wait on it get theirs.
constexpr std::size_t kMostBytesAtOnce = 512 * kKiB;
// The kernel doubles its pause from at least 0.2 s, so this many tries take at least 1.4 s.
constexpr int kMostUnansweredTries = 3;
constexpr std::uint32_t kLeastSilenceMs = 1000;

// Not insert(), in which GCC 12 imagines an overflow.
void append(std::vector<std::byte>& to, std::span<const std::byte> bytes) {
  const std::size_t old_size = to.size();
  to.resize(old_size + bytes.size());
  std::ranges::copy(bytes, to.data() + old_size);
}

std::size_t queue_size(int fd, unsigned long request) {
  int bytes = 0;
  return ioctl(fd, request, &bytes) == 0 ? bytes : 0;
}

tcp_info info_of(int fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

// The kernel would cut a larger size down to its limit, far below what its own tuning reaches.
void fix_buffer(int fd, int option, std::size_t bytes, const char* limit_file) {
  if (bytes == 0) return;
  int limit = 0;
  std::ifstream(limit_file) >> limit;
  if (std::cmp_greater(bytes, limit)) return;
  const int size = static_cast<int>(bytes);
  setsockopt(fd, SOL_SOCKET, option, &size, sizeof size);
}

}  // namespace

TcpConnection::TcpConnection(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours)
    : socket_(std::move(socket)),
      purpose_(purpose),
      is_ours_(is_ours),
      inbox_(sizeof(Frame) + kReadAhead) {
  sockaddr_storage far{};
  socklen_t size = sizeof far;
  if (getpeername(socket_->fd(), reinterpret_cast<sockaddr*>(&far), &size) == 0) {
    far_address_ = Address::from(reinterpret_cast<const sockaddr&>(far));
  }
  const int on = 1;
  setsockopt(socket_->fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  socket_->readable = socket_->writable = true;
}

void TcpConnection::queue(std::span<const std::byte> frames) {
  append(piece_.data.empty() ? pending_ : behind_, frames);
}

void TcpConnection::start(const Piece& piece) {
  queue(bytes_of(Frame{.kind = FrameKind::kData,
                       .length = static_cast<std::uint32_t>(piece.data.size()),
                       .message = piece.message,
                       .amount = piece.offset}));
  dispatches_.push_back({piece, written_ + held()});
  piece_ = piece;
}

void TcpConnection::withdraw(std::uint64_t message) {
  std::erase_if(dispatches_, [&](const Dispatch& one) { return one.piece.message == message; });
  if (piece_.data.empty() || piece_.message != message) return;
  append(pending_, std::exchange(piece_.data, {}));
  append(pending_, std::exchange(behind_, {}));
}

// No error means the end of the stream, and EPIPE a write after it.
void TcpConnection::on_failure(int error) {
  if (!failure_.empty()) return;
  was_closed_ = error == 0 || error == EPIPE;
  failure_ = was_closed_ ? std::string(kClosedByPeer) : errno_text(error);
  socket_->readable = socket_->hung_up = true;  // The peer's last words may still be there.
}

bool TcpConnection::send() {
  const std::uint64_t before = written_;
  while (!idle() && socket_->writable && failure_.empty()) {
    std::array<iovec, 2> parts{{{pending_.data() + pending_sent_, pending_.size() - pending_sent_},
                                {const_cast<std::byte*>(piece_.data.data()), piece_.data.size()}}};
    const ssize_t sent = socket_->send(parts);
    if (sent < 0 && errno != EAGAIN) {
      on_failure(errno);
      return true;
    }
    if (sent < 0) {
      socket_->writable = false;
      break;
    }
    written_ += sent;
    const std::size_t of_pending = std::min<std::size_t>(sent, parts[0].iov_len);
    pending_sent_ += of_pending;
    piece_.data = piece_.data.subspan(sent - of_pending);
    if (pending_sent_ < pending_.size()) continue;
    pending_.clear();
    pending_sent_ = 0;
    if (piece_.data.empty()) pending_.swap(behind_);
  }
  return written_ != before;
}

std::size_t TcpConnection::read(std::span<std::byte> first, std::span<std::byte> second) {
  std::array<iovec, 2> parts{{{first.data(), first.size()}, {second.data(), second.size()}}};
  const ssize_t count = socket_->receive(parts);
  if (count == 0 || (count < 0 && errno != EAGAIN)) on_failure(count == 0 ? 0 : errno);
  is_over_ = count <= 0 && !failure_.empty();
  if (count <= 0 || (std::cmp_less(count, first.size() + second.size()) && !socket_->hung_up)) {
    socket_->readable = false;
  }
  return std::max<ssize_t>(count, 0);
}

void TcpConnection::land(LinkListener& listener, std::size_t bytes, bool wanted) {
  taken_ += bytes;
  arriving_.amount += bytes;
  arriving_.length -= bytes;
  if (wanted && bytes != 0) listener.landed(arriving_.message, bytes);
}

void TcpConnection::parse(Reader& reader, LinkListener& listener) {
  std::span<const std::byte> rest = std::span(inbox_).first(inbox_filled_);
  while (!rest.empty()) {
    if (arriving_.length != 0) {
      const std::size_t bytes = std::min<std::size_t>(rest.size(), arriving_.length);
      std::byte* target = listener.landing(arriving_.message, arriving_.amount, arriving_.length);
      if (target != nullptr) std::memcpy(target, rest.data(), bytes);
      land(listener, bytes, target != nullptr);
      rest = rest.subspan(bytes);
      continue;
    }
    if (rest.size() < sizeof(Frame)) break;
    const auto frame = WireReader(rest).get<Frame>();
    const std::size_t payload = frame.kind == FrameKind::kData ? 0 : frame.length;
    if (payload > kMostNoteBytes) fail(ErrorCode::kPeerLost, "it sent a frame that is too long");
    if (rest.size() < sizeof frame + payload) break;
    taken_ += sizeof frame + payload;
    if (frame.kind == FrameKind::kData) {
      arriving_ = frame;
    } else {
      reader.on_frame(*this, frame, rest.subspan(sizeof frame, payload));
    }
    rest = rest.subspan(sizeof frame + payload);
  }
  std::memmove(inbox_.data(), rest.data(), rest.size());
  inbox_filled_ = rest.size();
}

bool TcpConnection::receive(Reader& reader, LinkListener& listener) {
  std::size_t total = 0;
  while (socket_->readable && !is_over_ && total < kMostBytesAtOnce) {
    // Data goes straight to its place, and whatever follows it to the inbox.
    std::span<std::byte> place;
    if (arriving_.length != 0) {
      std::byte* target = listener.landing(arriving_.message, arriving_.amount, arriving_.length);
      if (target != nullptr) place = {target, arriving_.length};
    }
    const bool reads_ahead =
        inbox_filled_ < sizeof(Frame) && (arriving_.length == 0 || !place.empty());
    // Most of a large job's connections only ever carry short notes.
    if (!reads_ahead) inbox_.resize(kInboxBytes);
    std::span<std::byte> room = std::span(inbox_).subspan(inbox_filled_);
    if (reads_ahead) room = room.first(kReadAhead);
    const std::size_t count = read(place, room);
    total += count;
    land(listener, std::min(count, place.size()), true);
    inbox_filled_ += count - std::min(count, place.size());
    parse(reader, listener);
  }
  return total != 0;
}

bool TcpConnection::is_stalled() {
  if (known_to_be_through_ == written_) return false;
  if (unacknowledged() == 0) known_to_be_through_ = written_;
  const tcp_info info = info_of(socket_->fd());
  return std::max(info.tcpi_retransmits, info.tcpi_probes) >= kMostUnansweredTries &&
         info.tcpi_last_ack_recv >= kLeastSilenceMs;
}

void TcpConnection::close() {
  reset_on_close(*socket_);
  socket_.reset();
  piece_ = {};
  for (auto* buffer : {&pending_, &behind_, &inbox_}) *buffer = std::vector<std::byte>();
}

std::vector<TcpConnection::Piece> TcpConnection::pieces_after(std::uint64_t taken) const {
  std::vector<Piece> missing;
  for (const auto& [piece, at] : dispatches_) {
    const std::uint64_t had = taken - std::min(taken, at);
    if (had >= piece.data.size()) continue;
    missing.push_back({piece.message, piece.offset + had, piece.data.subspan(had)});
  }
  return missing;
}

std::size_t TcpConnection::unacknowledged() const {
  return queue_size(socket_->fd(), SIOCOUTQ) + socket_->held();
}
std::size_t TcpConnection::unsent() const { return queue_size(socket_->fd(), SIOCOUTQNSD); }

double TcpConnection::round_trip() const { return info_of(socket_->fd()).tcpi_min_rtt * 1e-6; }

void TcpConnection::fix_send_buffer(std::size_t bytes) {
  fix_buffer(socket_->fd(), SO_SNDBUF, bytes, "/proc/sys/net/core/wmem_max");
}

void TcpConnection::fix_receive_buffer(std::size_t bytes) {
  fix_buffer(socket_->fd(), SO_RCVBUF, bytes, "/proc/sys/net/core/rmem_max");
}

}  // namespace accl::transport
