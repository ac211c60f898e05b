// The part of TcpConnection that writes frames.

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>

#include "base/wire.h"
#include "transport/tcp/tcp_connection.h"

namespace accl::transport {
namespace {

// Not insert(), in which GCC 12 imagines an overflow.
void append(std::vector<std::byte>& to, std::span<const std::byte> bytes) {
  const std::size_t old_size = to.size();
  to.resize(old_size + bytes.size());
  std::ranges::copy(bytes, to.data() + old_size);
}

}  // namespace

void TcpConnection::queue(std::span<const std::byte> frames) {
  await_helper();
  append(piece_.data.empty() ? pending_ : behind_, frames);
}

void TcpConnection::start(const Piece& piece, std::optional<codec::Width> width,
                          Clock::time_point now) {
  piece_ = piece;
  unframed_ = {piece, std::numeric_limits<std::uint64_t>::max(), width.has_value(), now};
  if (!width) return;
  width_ = *width;
  code_out_.resize(std::max(code_out_.size(), piece.data.size()));
}

void TcpConnection::frame_piece() {
  Dispatch dispatch = *std::exchange(unframed_, {});
  Frame frame{.kind = FrameKind::kData, .message = piece_.message, .amount = piece_.offset};
  if (dispatch.is_coded) {
    const Clock::time_point start = Clock::now();
    const std::size_t bytes = codec::encode(width_, piece_.data, code_out_.data());
    dispatch.started = Clock::now();
    coding_.time += dispatch.started - start;
    dispatch.is_coded = bytes < piece_.data.size();
    if (dispatch.is_coded) {
      coding_.saved_bytes += piece_.data.size() - bytes;
      frame.link_bits = static_cast<std::uint16_t>(width_);
      frame.tag = piece_.data.size();
      piece_.data = std::span(code_out_).first(bytes);
    }
  }
  frame.length = static_cast<std::uint32_t>(piece_.data.size());
  append(pending_, bytes_of(frame));
  dispatch.end = written_ + held() - behind_.size();
  dispatches_.push_back(dispatch);
}

void TcpConnection::withdraw(std::uint64_t message) {
  if (is_lent_ && piece_.message != message) return withdrawn_.push_back(message);
  await_helper();
  std::erase_if(dispatches_, [&](const Dispatch& one) { return one.piece.message == message; });
  if (piece_.data.empty() || piece_.message != message) return;
  if (!std::exchange(unframed_, {})) append(pending_, piece_.data);
  piece_.data = {};
  append(pending_, std::exchange(behind_, {}));
}

bool TcpConnection::send() {
  await_helper();
  take_events();
  return !sends_bulk() && send_all();
}

bool TcpConnection::send_all() {
  if (unframed_) frame_piece();
  const std::uint64_t before = written_;
  while (held() + socket_->held() != 0 && writable_ && failure_.empty()) {
    std::array<iovec, 2> parts{{{pending_.data() + pending_sent_, pending_.size() - pending_sent_},
                                {const_cast<std::byte*>(piece_.data.data()), piece_.data.size()}}};
    const ssize_t sent = socket_->send(parts);
    if (sent < 0 && errno != EAGAIN) {
      on_failure(errno);
      return true;
    }
    if (sent < 0) {
      writable_ = false;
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

Clock::duration TcpConnection::lag(std::uint64_t arrived, Clock::time_point now) const {
  const auto oldest = std::ranges::upper_bound(dispatches_, arrived, {}, &Dispatch::end);
  return oldest == dispatches_.end() ? Clock::duration::zero() : now - oldest->started;
}

std::vector<TcpConnection::Piece> TcpConnection::pieces_after(std::uint64_t taken) const {
  std::vector<Piece> missing;
  for (const Dispatch& dispatch : dispatches_) {
    if (dispatch.end <= taken) continue;
    const Piece& piece = dispatch.piece;
    const std::size_t lacked = std::min<std::uint64_t>(dispatch.end - taken, piece.data.size());
    const std::size_t had = dispatch.is_coded ? 0 : piece.data.size() - lacked;
    missing.push_back({piece.message, piece.offset + had, piece.data.subspan(had)});
  }
  return missing;
}

}  // namespace accl::transport
