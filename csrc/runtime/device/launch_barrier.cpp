#include "runtime/device/launch_barrier.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "base/spin.h"

namespace accl::runtime {

std::unique_ptr<LaunchBarrier> LaunchBarrier::of(const Membership& members,
                                                 const GroupStatus& status) {
  std::size_t siblings = 0;
  std::size_t own = 0;
  for (int rank = 0; rank < members.size(); ++rank) {
    if (rank == members.rank()) own = siblings;
    if (members.is_in_process(rank)) ++siblings;
  }
  if (siblings == 1) return nullptr;

  static std::mutex mutex;
  static auto& shared = *new std::map<std::uint64_t, std::weak_ptr<std::vector<SeqFlag>>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(shared, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<std::vector<SeqFlag>> flags = shared[members.id()].lock();
  if (!flags) shared[members.id()] = flags = std::make_shared<std::vector<SeqFlag>>(siblings);
  return std::make_unique<LaunchBarrier>(status, std::move(flags), own);
}

LaunchBarrier::LaunchBarrier(const GroupStatus& status, std::shared_ptr<std::vector<SeqFlag>> flags,
                             std::size_t own)
    : status_(status), flags_(std::move(flags)), own_(own) {}

void LaunchBarrier::arrive() { meet(1, true); }

void LaunchBarrier::leave(std::size_t calls) {
  call_ += calls;
  meet(0, false);
}

void LaunchBarrier::meet(std::uint32_t round, bool briefly) {
  using std::chrono::microseconds;
  (*flags_)[own_].set(call_, round);
  const Clock::time_point start = Clock::now();
  for (const SeqFlag& flag : *flags_) {
    while (!flag.reached(call_, round) && !status_.failed()) {
      const Clock::duration waited = Clock::now() - start;
      if (briefly && waited > std::chrono::seconds(1)) return;
      if (waited < microseconds(20)) {
        cpu_relax();
      } else if (waited < microseconds(500)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, microseconds(2000)));
      }
    }
  }
}

}  // namespace accl::runtime
