#include "transport/shm/shm_link.h"

#include <algorithm>
#include <cstring>

#include "base/copy.h"
#include "base/error.h"

namespace accl::transport {
namespace {

// A record is a frame padded to a line, then its payload padded to whole lines.
constexpr std::size_t kLine = 64;
static_assert(sizeof(Frame) <= kLine);
constexpr std::size_t kCursorBytes = 4 * kKiB;

constexpr std::uint16_t kSkip = 1;         // The rest of this lap is unused.
constexpr std::uint16_t kByReference = 2;  // The label holds an offset in the arena, and a size.

std::size_t record_bytes(std::size_t payload) { return kLine + round_up(payload, kLine); }

[[noreturn]] void fail_damaged() { fail(ErrorCode::kPeerLost, "wrote a damaged frame"); }

}  // namespace

std::size_t ShmLink::memory_bytes(std::size_t ring_bytes) {
  return kCursorBytes + (2 * ring_bytes);
}

ShmLink::ShmLink(const Fd& memory, std::size_t ring_bytes, bool first, const Arena& own,
                 std::shared_ptr<Neighbour> peer)
    : mapping_(memory, memory_bytes(ring_bytes)),
      ring_bytes_(ring_bytes),
      own_(own),
      peer_(std::move(peer)) {
  const auto ring = [&](std::size_t side) {
    return Ring{&mapping_.at<Cursors>(side * sizeof(Cursors)),
                mapping_.bytes().data() + kCursorBytes + (side * ring_bytes)};
  };
  out_ = ring(first ? 0 : 1);
  in_ = ring(first ? 1 : 0);
}

bool ShmLink::try_put(Frame frame, std::span<const std::byte> payload) {
  const auto has_room = [&](std::size_t bytes) {
    if (out_.position + bytes - known_read_ <= ring_bytes_) return true;
    known_read_ = out_.cursors->read.load(std::memory_order_acquire);
    return out_.position + bytes - known_read_ <= ring_bytes_;
  };
  const auto put = [&](const Frame& header, std::span<const std::byte> body, std::size_t bytes) {
    std::byte* at = out_.data + (out_.position % ring_bytes_);
    std::memcpy(at, &header, sizeof header);
    copy_for_peer(at + kLine, body.data(), body.size());
    out_.position += bytes;
    out_.cursors->written.store(out_.position, std::memory_order_release);
    Doorbell::fence();
    peer_->doorbell.ring();
  };

  const std::size_t bytes = record_bytes(payload.size());
  const std::size_t rest_of_lap = ring_bytes_ - (out_.position % ring_bytes_);
  if (bytes > rest_of_lap) {
    if (!has_room(rest_of_lap)) return false;
    put({.link_bits = kSkip}, {}, rest_of_lap);
  }
  if (!has_room(bytes)) return false;
  frame.length = static_cast<std::uint32_t>(payload.size());
  put(frame, payload, bytes);
  return true;
}

void ShmLink::post(const Frame& frame, std::span<const std::byte> payload) {
  if (notes_.empty() && try_put(frame, payload)) return;
  notes_.push_back({frame, {payload.begin(), payload.end()}});
}

void ShmLink::write(std::uint64_t message, std::span<const std::byte> data) {
  bulk_.push_back({message, data});
}

void ShmLink::withdraw(std::uint64_t message) {
  std::erase_if(bulk_, [&](const Bulk& bulk) { return bulk.message == message; });
}

bool ShmLink::put_next_piece(Bulk& bulk) {
  Frame frame{.kind = FrameKind::kData, .message = bulk.message, .amount = bulk.sent};
  std::span<const std::byte> piece = bulk.data.subspan(bulk.sent);
  const auto offset = reinterpret_cast<std::uintptr_t>(piece.data()) -
                      reinterpret_cast<std::uintptr_t>(own_.bytes().data());
  const bool in_arena = offset < Arena::kBytes;
  if (in_arena) {
    frame.link_bits = kByReference;
    frame.label = {offset, piece.size()};
  } else {
    // Small enough that the reader empties one while we fill the next.
    piece = piece.first(std::min(piece.size(), (ring_bytes_ / 8) - kLine));
  }
  if (!try_put(frame, in_arena ? piece.first(0) : piece)) return false;
  bulk.sent += piece.size();
  return true;
}

bool ShmLink::send_queued() {
  const std::uint64_t start = out_.position;
  while (!notes_.empty() && try_put(notes_.front().frame, notes_.front().payload)) {
    notes_.pop_front();
  }
  while (notes_.empty() && !bulk_.empty() && out_.position - start < ring_bytes_ / 2 &&
         put_next_piece(bulk_.front())) {
    if (bulk_.front().sent == bulk_.front().data.size()) bulk_.pop_front();
  }
  return out_.position != start;
}

void ShmLink::deliver(const Frame& frame, std::span<const std::byte> payload,
                      LinkListener& listener) {
  if (frame.kind != FrameKind::kData) {
    listener.on_note(frame, payload);
    return;
  }
  if (frame.link_bits == kByReference) {
    const auto [offset, size] = frame.label;
    if (offset > Arena::kBytes || size > Arena::kBytes - offset) fail_damaged();
    payload = peer_->arena.bytes().subspan(offset, size);
  }
  if (std::byte* target = listener.landing(frame.message, frame.amount, payload.size())) {
    copy_bytes(target, payload.data(), payload.size());
    listener.landed(frame.message, payload.size());
  }
}

bool ShmLink::take_frames(LinkListener& listener) {
  const std::uint64_t written = in_.cursors->written.load(std::memory_order_acquire);
  if (written == in_.position) return false;
  if (written - in_.position > ring_bytes_) fail_damaged();
  while (in_.position < written) {
    const std::byte* at = in_.data + (in_.position % ring_bytes_);
    const std::size_t rest_of_lap = ring_bytes_ - (in_.position % ring_bytes_);
    Frame frame;
    std::memcpy(&frame, at, sizeof frame);
    const std::size_t bytes = frame.link_bits == kSkip ? rest_of_lap : record_bytes(frame.length);
    if (bytes > rest_of_lap) fail_damaged();
    if (frame.link_bits != kSkip) deliver(frame, {at + kLine, frame.length}, listener);
    in_.position += bytes;
    in_.cursors->read.store(in_.position, std::memory_order_release);
  }
  Doorbell::fence();
  peer_->doorbell.ring();
  return true;
}

bool ShmLink::progress(LinkListener& listener) {
  const bool took = take_frames(listener);
  if (peer_->gone) fail(ErrorCode::kPeerLost, "has died");
  return send_queued() || took;
}

}  // namespace accl::transport
