#include "runtime/core/shm_segment.h"

#include <algorithm>

namespace accl::runtime {

cuda::Mailbox& ShmSegment::mailbox(int peer, bool sends) const {
  const std::size_t ranks = neighbours_.size();
  const std::size_t from = members_.topology().local_index(sends ? members_.rank() : peer);
  const std::size_t to = members_.topology().local_index(sends ? peer : members_.rank());
  const std::size_t index = (from * (ranks - 1)) + (to > from ? to - 1 : to);
  return mapping_->at<cuda::Mailbox>(first_mailbox(ranks) + (index * cuda::kMailboxBytes));
}

void ShmSegment::set_health(std::uint64_t health) const {
  for (const int peer : members_.local_ranks()) {
    if (!has_mailbox(peer)) continue;
    std::atomic_ref(mailbox(peer, true).sender.health) = health;
    std::atomic_ref(mailbox(peer, false).receiver.health) = health;
  }
}

void ShmSegment::mark_failed() const {
  if (!is_mapped()) return;
  header(members_.rank()).failed = true;
  set_health(cuda::kGroupHasFailed);
}

bool ShmSegment::neighbour_failed() const {
  // Orders our reads of their slots before these.
  std::atomic_thread_fence(std::memory_order_acquire);
  return std::ranges::any_of(members_.local_ranks(),
                             [&](int rank) { return header(rank).failed.load(); });
}

void ShmSegment::mark_stopped() const {
  if (is_mapped()) header(members_.rank()).stopped = true;
}

bool ShmSegment::neighbours_have_stopped() const {
  return std::ranges::all_of(members_.local_ranks(), [&](int rank) {
    return rank == members_.rank() || header(rank).stopped || members_.has_departed(rank) ||
           neighbour(rank)->gone;
  });
}

}  // namespace accl::runtime
