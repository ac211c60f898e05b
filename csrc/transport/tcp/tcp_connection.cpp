#include "transport/tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "transport/socket/handshake.h"

namespace accl::transport {
namespace {

// The kernel doubles its pause from at least 0.2 s, so this many tries take at least 1.4 s.
constexpr int kMostUnansweredTries = 3;
constexpr std::uint32_t kLeastSilenceMs = 1000;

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

TcpConnection::TcpConnection(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours,
                             ThreadPool& threads)
    : socket_(std::move(socket)), purpose_(purpose), is_ours_(is_ours), threads_(threads) {
  sockaddr_storage far{};
  socklen_t size = sizeof far;
  if (getpeername(socket_->fd(), reinterpret_cast<sockaddr*>(&far), &size) == 0) {
    far_address_ = Address::from(reinterpret_cast<const sockaddr&>(far));
  }
  const int on = 1;
  setsockopt(socket_->fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

// No error means the end of the stream, and EPIPE a write after it.
void TcpConnection::on_failure(int error) {
  if (!failure_.empty()) return;
  was_closed_ = error == 0 || error == EPIPE;
  failure_ = was_closed_ ? std::string(kClosedByPeer) : errno_text(error);
  readable_ = hung_up_ = true;  // The peer's last words may still be there.
}

void TcpConnection::take_events() {
  readable_ |= std::exchange(socket_->readable, false);
  writable_ |= std::exchange(socket_->writable, false);
  hung_up_ |= socket_->hung_up;
}

void TcpConnection::lend(LinkListener& listener) {
  is_aimed_ = receives_bulk() && readable_ && !is_over_ && inbox_filled_ == 0;
  if (is_aimed_) aim(listener);
  is_lent_ = is_aimed_ || (sends_bulk() && failure_.empty() && (writable_ || unframed_));
  if (is_lent_) threads_.start(bulk_);
}

// It touches nothing but this connection and its data.
void TcpConnection::move_bulk() {
  has_moved_ = sends_bulk() && send_all();
  if (is_aimed_) read();
}

void TcpConnection::await_helper() {
  if (!is_lent_) return;
  threads_.finish(bulk_);
  std::erase_if(dispatches_, [&](const Dispatch& one) {
    return std::ranges::count(withdrawn_, one.piece.message) != 0;
  });
  withdrawn_.clear();
}

bool TcpConnection::take_back(LinkListener& listener) {
  if (!bulk_.is_done()) return false;
  await_helper();
  is_lent_ = false;
  if (!is_aimed_) return has_moved_;
  // The message may have been revoked, or another connection may have brought the same bytes.
  if (!target_.empty()) target_ = landing(listener);
  land(listener);
  return true;
}

void TcpConnection::await_writer(std::uint64_t message) {
  if (arriving_.message == message) await_helper();
}

void TcpConnection::trim() {
  await_helper();
  if (dispatches_.empty() && idle()) code_out_ = std::vector<std::byte>();
  if (arriving_.length == 0) code_in_ = std::vector<std::byte>();
}

bool TcpConnection::was_held_by_reader() {
  const std::uint64_t limited_us = info_of(socket_->fd()).tcpi_rwnd_limited;
  return std::exchange(window_limited_us_, limited_us) != limited_us;
}

bool TcpConnection::is_stalled() {
  await_helper();
  if (known_to_be_through_ == written_) return false;
  if (unacknowledged() == 0) known_to_be_through_ = written_;
  const tcp_info info = info_of(socket_->fd());
  return std::max(info.tcpi_retransmits, info.tcpi_probes) >= kMostUnansweredTries &&
         info.tcpi_last_ack_recv >= kLeastSilenceMs;
}

TcpConnection::Record TcpConnection::check_record() {
  await_helper();
  const PartialRecord record = socket_->partial_record();
  if (record.size == 0 || queue_size(socket_->fd(), SIOCINQ) != 0 ||
      info_of(socket_->fd()).tcpi_last_data_recv < kLeastSilenceMs) {
    return Record::kSound;
  }
  const PartialRecord before = std::exchange(doubted_, record);
  if (before.size == 0 || before.start != record.start) return Record::kInDoubt;
  return record.size > before.size ? Record::kEndless : Record::kSound;
}

void TcpConnection::close() {
  await_helper();
  is_lent_ = false;  // What the helper has read was not taken, and so is sent again.
  reset_on_close(*socket_);
  socket_.reset();
  if (unframed_) dispatches_.push_back(*std::exchange(unframed_, {}));
  piece_ = {};
  for (auto* buffer : {&pending_, &behind_, &inbox_, &code_out_, &code_in_})
    *buffer = std::vector<std::byte>();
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
