#include "runtime/pacer.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "base/spin.h"
#include "runtime/group.h"

namespace accl::runtime {

std::unique_ptr<Pacer> Pacer::of(Group& group) {
  std::size_t siblings = 0;
  std::size_t own = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) own = siblings;
    if (group.card(rank).process == group.card(group.rank()).process) ++siblings;
  }
  if (siblings == 1) return nullptr;

  static std::mutex mutex;
  static auto& shared = *new std::map<std::uint64_t, std::weak_ptr<std::vector<Mark>>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(shared, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<std::vector<Mark>> marks = shared[group.id()].lock();
  if (!marks) shared[group.id()] = marks = std::make_shared<std::vector<Mark>>(siblings);
  return std::make_unique<Pacer>(group, std::move(marks), own);
}

Pacer::Pacer(Group& group, std::shared_ptr<std::vector<Mark>> marks, std::size_t own)
    : group_(group), marks_(std::move(marks)), own_(own) {}

void Pacer::arrive() { meet(1, true); }

void Pacer::leave() {
  ++call_;
  meet(0, false);
}

void Pacer::meet(std::uint32_t round, bool briefly) {
  using std::chrono::microseconds;
  (*marks_)[own_].set(call_, round);
  const Clock::time_point start = Clock::now();
  for (const Mark& mark : *marks_) {
    while (!mark.reached(call_, round) && !group_.failed()) {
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
