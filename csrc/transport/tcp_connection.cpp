#include "transport/tcp_connection.h"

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
#include <utility>

#include "base/error.h"
#include "base/wire.h"

namespace accl::transport {
namespace {

constexpr std::size_t kInboxBytes = sizeof(Frame) + kMostNoteBytes;
// Reading far ahead would copy data twice, and reading too little costs a call for each note.
constexpr std::size_t kReadAhead = 2 * kKiB;
// One connection's turn, so that the others and the calls that wait on it get theirs.
constexpr std::size_t kMostBytesAtOnce = 512 * kKiB;

void append(std::vector<std::byte>& to, std::span<const std::byte> bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
}

std::size_t queue_size(int fd, unsigned long request) {
  int bytes = 0;
  return ioctl(fd, request, &bytes) == 0 ? bytes : 0;
}

}  // namespace

TcpConnection::TcpConnection(std::unique_ptr<Socket> socket)
    : socket_(std::move(socket)), inbox_(kInboxBytes) {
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
  piece_ = piece;
}

void TcpConnection::withdraw(std::uint64_t message) {
  if (piece_.data.empty() || piece_.message != message) return;
  append(pending_, std::exchange(piece_.data, {}));
  append(pending_, std::exchange(behind_, {}));
}

bool TcpConnection::send() {
  const std::uint64_t before = written_;
  while (socket_->writable && !idle()) {
    std::array<iovec, 2> parts{{{pending_.data() + pending_sent_, pending_.size() - pending_sent_},
                                {const_cast<std::byte*>(piece_.data.data()), piece_.data.size()}}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t sent = sendmsg(socket_->fd(), &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) fail(ErrorCode::kPeerLost, errno_text(errno));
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
  const ssize_t count = readv(socket_->fd(), parts.data(), parts.size());
  if (count == 0) fail(ErrorCode::kPeerLost, "Connection closed by peer");
  if (count < 0 && errno != EAGAIN) fail(ErrorCode::kPeerLost, errno_text(errno));
  if (count < 0 || (std::cmp_less(count, first.size() + second.size()) && !socket_->hung_up)) {
    socket_->readable = false;
  }
  return std::max<ssize_t>(count, 0);
}

void TcpConnection::land(LinkListener& listener, std::size_t bytes, bool wanted) {
  arriving_.amount += bytes;
  arriving_.length -= bytes;
  if (wanted && bytes != 0) listener.landed(arriving_.message, bytes);
}

void TcpConnection::parse(LinkListener& listener) {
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
    if (frame.kind == FrameKind::kData) {
      arriving_ = frame;
    } else {
      listener.on_note(frame, rest.subspan(sizeof frame, payload));
    }
    rest = rest.subspan(sizeof frame + payload);
  }
  std::memmove(inbox_.data(), rest.data(), rest.size());
  inbox_filled_ = rest.size();
}

bool TcpConnection::receive(LinkListener& listener) {
  std::size_t total = 0;
  while (socket_->readable && total < kMostBytesAtOnce) {
    // Data goes straight to its place, and whatever follows it to the inbox.
    std::span<std::byte> place;
    if (arriving_.length != 0) {
      std::byte* target = listener.landing(arriving_.message, arriving_.amount, arriving_.length);
      if (target != nullptr) place = {target, arriving_.length};
    }
    std::span<std::byte> room = std::span(inbox_).subspan(inbox_filled_);
    if (inbox_filled_ < sizeof(Frame) && (arriving_.length == 0 || !place.empty())) {
      room = room.first(kReadAhead);
    }
    const std::size_t count = read(place, room);
    total += count;
    land(listener, std::min(count, place.size()), true);
    inbox_filled_ += count - std::min(count, place.size());
    parse(listener);
  }
  return total != 0;
}

std::size_t TcpConnection::unacknowledged() const { return queue_size(socket_->fd(), SIOCOUTQ); }
std::size_t TcpConnection::unsent() const { return queue_size(socket_->fd(), SIOCOUTQNSD); }

double TcpConnection::round_trip() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  return getsockopt(socket_->fd(), IPPROTO_TCP, TCP_INFO, &info, &size) == 0
             ? info.tcpi_min_rtt * 1e-6
             : 0;
}

}  // namespace accl::transport
