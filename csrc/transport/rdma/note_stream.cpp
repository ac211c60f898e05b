#include "transport/rdma/note_stream.h"

#include <algorithm>
#include <utility>

namespace accl::transport::rdma {
namespace {

void append(std::vector<std::byte>& to, std::span<const std::byte> bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
}

// Returns what is left after the whole frames.
std::span<const std::byte> parse(std::span<const std::byte> bytes,
                                 const NoteStream::Reader& reader) {
  while (bytes.size() >= sizeof(Frame)) {
    const auto frame = WireReader(bytes).get<Frame>();
    if (frame.length > kMostNoteBytes) fail(ErrorCode::kPeerLost, "sent a frame that is too long");
    if (bytes.size() < sizeof frame + frame.length) break;
    reader(frame, bytes.subspan(sizeof frame, frame.length));
    bytes = bytes.subspan(sizeof frame + frame.length);
  }
  return bytes;
}

}  // namespace

void NoteStream::post(Frame frame, std::span<const std::byte> payload) {
  frame.length = static_cast<std::uint32_t>(payload.size());
  append(outbox_, bytes_of(frame));
  append(outbox_, payload);
  // These may be a rank's last words, and iWARP completes a send before the peer has it.
  wants_answer_ |= frame.kind == FrameKind::kClosed && connection_->fabric() == Fabric::kIwarp;
}

void NoteStream::send_packet(std::size_t bytes) {
  const std::span<const std::byte> data = std::span(outbox_).subspan(outbox_sent_, bytes);
  outbox_sent_ += bytes;
  const bool has_more = outbox_sent_ < outbox_.size();
  const bool wants_answer = !has_more && std::exchange(wants_answer_, false);
  const Header header{std::exchange(owed_, 0), static_cast<std::uint8_t>(has_more),
                      static_cast<std::uint8_t>(wants_answer)};
  owes_answer_ = false;
  QueuePair& pair = connection_->pair();
  std::ranges::copy(data, std::ranges::copy(bytes_of(header), pair.next_cell().begin()).out);
  const QueuePair::Ticket ticket =
      pair.send(sizeof header + bytes, bytes != 0 ? IBV_SEND_SIGNALED : 0);
  ++sent_;
  if (bytes != 0) last_ticket_ = ticket;
  if (wants_answer) to_confirm_ = sent_;
}

bool NoteStream::send() {
  const std::uint64_t before = sent_;
  const QueuePair& pair = connection_->pair();
  // The last credit is kept for a packet that only repays, or both ends could run out at once.
  while (outbox_sent_ < outbox_.size() && credits() > 1 && pair.has_room()) {
    send_packet(std::min(outbox_.size() - outbox_sent_, pair.next_cell().size() - sizeof(Header)));
  }
  if ((owed_ >= QueuePair::kCells / 2 || owes_answer_) && credits() > 0 && pair.has_room()) {
    send_packet(0);
  }
  if (outbox_sent_ > outbox_.size() / 2) {
    outbox_.erase(outbox_.begin(), outbox_.begin() + std::exchange(outbox_sent_, 0));
  }
  return sent_ != before;
}

bool NoteStream::receive(const Reader& reader) {
  bool moved = false;
  QueuePair& pair = connection_->pair();
  while (const auto packet = pair.peek()) {
    const auto header = WireReader(*packet).get<Header>();
    if (header.credits > sent_ - repaid_) fail(ErrorCode::kPeerLost, "repaid more than it owed");
    repaid_ += header.credits;
    peer_has_more_ = header.has_more != 0;
    owes_answer_ |= header.wants_answer != 0;
    if (inbox_.empty()) {
      append(inbox_, parse(packet->subspan(sizeof header), reader));
    } else {
      append(inbox_, packet->subspan(sizeof header));
      inbox_.erase(inbox_.begin(), inbox_.end() - parse(inbox_, reader).size());
    }
    pair.release();
    ++owed_;
    moved = true;
  }
  return moved;
}

}  // namespace accl::transport::rdma
