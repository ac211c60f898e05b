#include "runtime/core/shm_segment.h"

#include <algorithm>

namespace accl::runtime {

void ShmSegment::mark_failed() const {
  if (is_mapped()) header(members_.rank()).failed = true;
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
