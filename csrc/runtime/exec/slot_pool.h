#pragma once

#include <memory>
#include <utility>

#include "runtime/core/shm_segment.h"

namespace accl::runtime {

// Lends a rank's large host slots to one call at a time. No call waits for them, since ranks may
// run their groups in different orders.
class SlotPool {
 public:
  bool borrow() { return !held_for_ && !std::exchange(is_lent_, true); }

  // After a call that failed, no other gets them until that group's neighbours have stopped.
  void give_back(std::shared_ptr<const ShmSegment> failed = nullptr) {
    is_lent_ = false;
    held_for_ = std::move(failed);
  }

  void tick() {
    if (held_for_ && held_for_->neighbours_have_stopped()) held_for_.reset();
  }

 private:
  bool is_lent_ = false;
  std::shared_ptr<const ShmSegment> held_for_;
};

}  // namespace accl::runtime
