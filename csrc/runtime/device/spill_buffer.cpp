#include "runtime/device/spill_buffer.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace accl::runtime {
namespace {

bool is_over(const PieceMessage& message) {
  return message.request.state == transport::Request::State::kDone;
}

// Until then the link has not been shown the data, which may thus be moved.
bool awaits_grant(const PieceMessage& message) {
  return !is_over(message) && !message.request.granted;
}

bool is_on_host(const SpillBuffer::Piece& piece) { return !piece.stays_on_gpu && !piece.is_direct; }

}  // namespace

bool SpillBuffer::spill(std::span<const Piece> pieces,
                        std::span<std::unique_ptr<PieceMessage>> messages, std::uint32_t next_slice,
                        bool stalled) {
  const auto is_stuck = [&](std::size_t index) {
    return messages[index] && awaits_grant(*messages[index]) && is_on_host(pieces[index]);
  };
  if (stalled) {
    late_.clear();
    for (const Unsent& one : unsent_) late_.insert(one.peer);
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      if (is_stuck(index)) late_.insert(pieces[index].transfer->peer);
    }
  }
  const auto is_held_up = [&](const Transfer& transfer) {
    return sends(transfer) && !late_.contains(transfer.peer) &&
           batch_.end_of(transfer) > next_slice;
  };
  if (late_.empty() || std::ranges::none_of(batch_.transfers(), is_held_up)) return false;

  const std::size_t before = unsent_.size();
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const int peer = pieces[index].transfer->peer;
    if (!is_stuck(index) || !late_.contains(peer)) continue;
    PieceMessage& message = *messages[index];
    message.spill.assign(message.request.data.begin(), message.request.data.end());
    message.request.data = message.spill;
    unsent_.push_back({peer, std::move(messages[index])});
  }
  return unsent_.size() != before;
}

bool SpillBuffer::sweep() {
  return unsent_.remove_if([](const Unsent& one) { return is_over(*one.message); }) != 0;
}

bool SpillBuffer::read_ahead(std::uint32_t next_slice, const Post& post) {
  for (const Transfer& transfer : batch_.transfers()) {
    if (!sends(transfer)) ahead_.try_emplace(transfer.peer);
  }
  if (ahead_.size() < 2) return false;
  bool moved = false;
  for (auto& entry : ahead_) {
    Ahead& ahead = entry.second;
    ahead.slice = std::max(ahead.slice, next_slice);
    if (ahead.slice == batch_.slices()) continue;
    if (!ahead.messages.empty() && !is_over(*ahead.messages.back())) continue;
    const std::vector<Piece> pieces = batch_.pieces(ahead.slice);
    const auto piece = std::ranges::find_if(pieces, [&](const Piece& one) {
      return !sends(*one.transfer) && one.transfer->peer == entry.first;
    });
    // A peer's pieces match in order, so none can pass one that has to wait for its cell.
    if (piece == pieces.end() || !is_on_host(*piece)) continue;
    PieceMessage& message = *ahead.messages.emplace_back(std::make_unique<PieceMessage>());
    message.spill.resize(piece->cell.size());
    post(message.request, *piece->transfer, message.spill);
    ++ahead.slice;
    moved = true;
  }
  return moved;
}

std::unique_ptr<PieceMessage> SpillBuffer::take(int peer) {
  const auto found = ahead_.find(peer);
  if (found == ahead_.end() || found->second.messages.empty()) return nullptr;
  std::unique_ptr<PieceMessage> oldest = std::move(found->second.messages.front());
  found->second.messages.pop_front();
  return oldest;
}

void SpillBuffer::for_each(const std::function<void(const transport::Request&)>& visit) const {
  for (const Unsent& one : unsent_) visit(one.message->request);
  for (const Ahead& ahead : std::views::values(ahead_)) {
    if (!ahead.messages.empty()) visit(ahead.messages.back()->request);
  }
}

}  // namespace accl::runtime
