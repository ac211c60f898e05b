// The part of TcpConnection that reads frames.

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/wire.h"
#include "transport/core/compressor.h"
#include "transport/tcp/tcp_connection.h"

namespace accl::transport {
namespace {

constexpr std::size_t kInboxBytes = sizeof(Frame) + kMostNoteBytes;
// Reading far ahead would copy data twice, and reading too little costs a call for each note.
constexpr std::size_t kReadAhead = 2 * kKiB;
// One connection's turn, so that the others and the calls that wait on it get theirs.
constexpr std::size_t kMostBytesAtOnce = 512 * kKiB;

}  // namespace

void TcpConnection::expect(const Frame& frame) {
  arriving_ = frame;
  is_unwanted_ = false;
  if (!arrives_coded()) return;
  if (frame.link_bits > static_cast<int>(codec::Width::kFourBytes) || frame.length == 0 ||
      frame.length >= frame.tag || frame.tag > Compressor::kMostBytes) {
    fail(ErrorCode::kPeerLost, "it sent a compressed frame that makes no sense");
  }
  code_in_.resize(frame.length);
}

std::span<std::byte> TcpConnection::landing(LinkListener& listener) const {
  if (arriving_.length == 0) return {};
  const std::size_t bytes = arrives_coded() ? arriving_.tag : arriving_.length;
  std::byte* target = listener.landing(arriving_.message, arriving_.amount, bytes);
  return {target, target == nullptr ? 0 : bytes};
}

void TcpConnection::aim(LinkListener& listener) {
  target_ = landing(listener);
  place_ =
      arrives_coded() && !target_.empty() ? std::span(code_in_).last(arriving_.length) : target_;
  filled_ = 0;
  is_unwanted_ = target_.empty();
  is_decoded_ = false;
}

// Data goes straight to its place, and whatever follows it to the inbox.
void TcpConnection::read() {
  const bool reads_ahead =
      inbox_filled_ < sizeof(Frame) && (arriving_.length == 0 || !place_.empty());
  // Most of a large job's connections only ever carry short notes.
  inbox_.resize(std::max(inbox_.size(), reads_ahead ? sizeof(Frame) + kReadAhead : kInboxBytes));
  const std::size_t room = reads_ahead ? kReadAhead : inbox_.size() - inbox_filled_;
  const std::array<iovec, 2> parts{
      {{place_.data(), place_.size()}, {inbox_.data() + inbox_filled_, room}}};
  const ssize_t count = socket_->receive(parts);
  if (count == 0 || (count < 0 && errno != EAGAIN)) on_failure(count == 0 ? 0 : errno);
  is_over_ = count <= 0 && !failure_.empty();
  if (count <= 0 || (std::cmp_less(count, place_.size() + room) && !hung_up_)) {
    readable_ = false;
  }
  if (count <= 0) return;
  fill(std::min<std::size_t>(count, place_.size()));
  inbox_filled_ += count - filled_;
}

// That many bytes of the frame have been put in their place, or skipped for want of one.
void TcpConnection::fill(std::size_t bytes) {
  filled_ = bytes;
  if (!arrives_coded() || place_.empty() || bytes != place_.size()) return;
  is_decoded_ = codec::decode(static_cast<codec::Width>(arriving_.link_bits), code_in_, target_);
}

void TcpConnection::land(LinkListener& listener) {
  if (filled_ == 0) return;
  taken_ += filled_;
  arriving_.length -= filled_;
  if (!arrives_coded()) arriving_.amount += filled_;
  if (target_.empty() || (arrives_coded() && arriving_.length != 0)) return;
  if (arrives_coded() && !is_decoded_)
    fail(ErrorCode::kPeerLost, "it sent data that does not decode");
  listener.landed(arriving_.message, arrives_coded() ? target_.size() : filled_);
}

void TcpConnection::parse(Reader& reader, LinkListener& listener) {
  std::span<const std::byte> rest = std::span(inbox_).first(inbox_filled_);
  while (!rest.empty()) {
    if (arriving_.length != 0) {
      const std::size_t bytes = std::min<std::size_t>(rest.size(), arriving_.length);
      aim(listener);
      if (!place_.empty()) std::memcpy(place_.data(), rest.data(), bytes);
      fill(bytes);
      land(listener);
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
      expect(frame);
    } else {
      reader.on_frame(*this, frame, rest.subspan(sizeof frame, payload));
    }
    rest = rest.subspan(sizeof frame + payload);
  }
  if (!rest.empty()) std::memmove(inbox_.data(), rest.data(), rest.size());
  inbox_filled_ = rest.size();
}

bool TcpConnection::receive(Reader& reader, LinkListener& listener) {
  take_events();
  const std::uint64_t before = taken_;
  if (std::exchange(is_aimed_, false)) parse(reader, listener);
  std::size_t total = taken_ - before;
  while (readable_ && !is_over_ && !receives_bulk() && total < kMostBytesAtOnce) {
    const std::size_t held = inbox_filled_;
    aim(listener);
    read();
    total += filled_ + inbox_filled_ - held;
    land(listener);
    parse(reader, listener);
  }
  return total != 0;
}

}  // namespace accl::transport
