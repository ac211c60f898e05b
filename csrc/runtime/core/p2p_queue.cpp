#include "runtime/core/p2p_queue.h"

#include <algorithm>

#include "transport/core/link.h"

namespace accl::runtime {

void P2pQueue::add(std::unique_ptr<Operation> operation) {
  const std::uint64_t sequence = operation->sequence = ++posted_;
  operation->on_ready = [this, sequence] { ready_.push_back(sequence); };
  operation->on_ready();
  operation->completion->transfer = operation.get();
  if (!operation->is_only_listening()) sending_.insert(sending_.end(), sequence);
  pending_.emplace_hint(pending_.end(), sequence, std::move(operation));
}

bool P2pQueue::advance(const std::function<bool(Operation&)>& step) {
  bool moved = false;
  // NOLINTNEXTLINE(modernize-loop-convert): a step may add to the list.
  for (std::size_t next = 0; next < ready_.size(); ++next) {
    const auto found = pending_.find(ready_[next]);
    if (found == pending_.end()) continue;
    Operation& operation = *found->second;
    moved |= step(operation);
    if (operation.is_only_listening()) sending_.erase(operation.sequence);
    if (!operation.finished) continue;
    progress_.earliest = std::min(progress_.earliest, operation.sequence);
    progress_.has_bulk |= std::ranges::any_of(operation.transfers(), [](const Transfer& transfer) {
      return transfer.buffer.bytes() > transport::kMostNoteBytes;
    });
    pending_.erase(found);
  }
  ready_.clear();
  return moved;
}

const Operation* P2pQueue::oldest(bool sends_only) const {
  if (sends_only) return sending_.empty() ? nullptr : pending_.at(*sending_.begin()).get();
  return pending_.empty() ? nullptr : pending_.begin()->second.get();
}

void P2pQueue::for_each(const std::function<void(Operation&)>& visit) const {
  for (const auto& [sequence, operation] : pending_) visit(*operation);
}

void P2pQueue::clear() {
  pending_.clear();
  sending_.clear();
  ready_.clear();
}

}  // namespace accl::runtime
