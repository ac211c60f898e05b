#include "handles.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <ranges>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "errors.h"

namespace accl::nccl::handles {
namespace {

constexpr auto kExitTimeout = std::chrono::milliseconds(2000);

struct Table {
  std::shared_mutex mutex;
  std::map<Handle, std::shared_ptr<Comm>> live;
  std::vector<std::shared_ptr<Comm>> unfreed;
};

// Never destroyed: freeing a communicator calls CUDA, which may be gone at exit.
Table*& table() {
  static auto* current = new Table;
  return current;
}

// A program that just exits must not look like a death to ranks that still need what it owes them.
void leave_at_exit() {
  std::shared_lock lock(table()->mutex);
  const auto live = table()->live;
  lock.unlock();
  for (const auto& comm : std::views::values(live)) comm->limit_waits(kExitTimeout);
  for (const auto& comm : std::views::values(live)) guarded("exit", [&] { comm->close(); });
}

}  // namespace

Handle add(std::shared_ptr<Comm> comm) {
  static std::once_flag once;
  std::call_once(once, [] {
    (void)std::atexit(leave_at_exit);
    // A forked child has none of the threads that the old table's communicators would join.
    pthread_atfork(nullptr, nullptr, [] { table() = new Table; });
  });
  static std::atomic<std::uintptr_t> next{0xacc100000000};
  auto* const handle = reinterpret_cast<Handle>(next += alignof(std::max_align_t));
  const std::scoped_lock lock(table()->mutex);
  table()->live.emplace(handle, std::move(comm));
  return handle;
}

std::shared_ptr<Comm> find(Handle handle) {
  non_null(handle, "the communicator");
  const std::shared_lock lock(table()->mutex);
  const auto found = table()->live.find(handle);
  if (found == table()->live.end()) {
    refuse(handle, " is not a communicator of this process, or has been destroyed or aborted");
  }
  return found->second;
}

void remove(Handle handle) {
  std::unique_lock lock(table()->mutex);
  const auto removed = table()->live.extract(handle);
  lock.unlock();
}

void dispose(std::shared_ptr<Comm> comm, bool may_wait) {
  if (comm->traits().device == kHostMemory) return;
  std::vector<std::shared_ptr<Comm>> freed;  // Destroyed outside the lock.
  const std::scoped_lock lock(table()->mutex);
  table()->unfreed.push_back(std::move(comm));
  const bool may_be_stuck = std::ranges::any_of(table()->live, [&](const auto& entry) {
    Comm& other = *entry.second;
    return other.has_failed() || (!may_wait && other.has_pending_cuda_call());
  });
  if (!may_be_stuck) freed.swap(table()->unfreed);
}

}  // namespace accl::nccl::handles
