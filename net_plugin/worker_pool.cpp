#include "worker_pool.h"

#include <pthread.h>

#include <map>
#include <thread>
#include <tuple>
#include <utility>

#include "base/host.h"
#include "base/thread.h"

namespace accl::plugin {
namespace {

// How long a worker that is no longer used waits for its last messages to reach the peers' hosts.
constexpr auto kLingerTime = std::chrono::seconds(3);

struct Entry {
  Worker worker;
  std::atomic<int> users = 0;
};

// A forked child has none of its parent's threads, so it starts afresh.
using Key = std::tuple<std::uint32_t, std::uint64_t, std::uint8_t>;

struct Pool {
  std::mutex mutex;
  std::map<Key, std::shared_ptr<Entry>> entries;
  std::map<std::uint64_t, std::uint8_t> next_indices;
};

Pool& pool() {
  static auto* const kPool = new Pool;  // Leaked, because threads run while the process exits.
  return *kPool;
}

bool may_end(Entry& entry, Clock::time_point last_used) {
  bool delivered = false;
  entry.worker.run([&](ConnectionManager& manager) { delivered = manager.delivered(); });
  return delivered || Clock::now() - last_used > kLingerTime;
}

void serve(const Key& key, std::shared_ptr<Entry> entry) {
  Clock::time_point last_used = Clock::now();
  for (;;) {
    entry->worker.idle(entry->users == 0);
    entry->worker.run_while_active();
    if (entry->users != 0) {
      last_used = Clock::now();
    } else if (may_end(*entry, last_used)) {
      const std::scoped_lock lock(pool().mutex);
      if (entry->users != 0) continue;
      pool().entries.erase(key);
      entry.reset();  // Frees the port before a successor can look for one.
      return;
    }
  }
}

std::shared_ptr<Entry> make_entry() {
  try {
    return std::make_shared<Entry>();
  } catch (const Error& error) {
    if (!std::string_view(error.what()).starts_with("every port")) throw;
    fail(error.code(), error.what(), "; a rank on the NCCL plugin needs ", int{kWorkers});
  }
}

// The thread inherits the caller's namespace. Only serve() keeps the entry, so that it can free it.
void start_thread(const Key& key, const std::shared_ptr<Entry>& entry) {
  std::thread thread =
      thread_without_signals([key, held = entry]() mutable { serve(key, std::move(held)); });
  pthread_setname_np(thread.native_handle(), "accl-net");
  thread.detach();
}

}  // namespace

std::uint8_t next_worker_index() {
  const std::scoped_lock lock(pool().mutex);
  std::uint8_t& next = pool().next_indices[network_namespace()];
  return std::exchange(next, (next + 1) % kWorkers);
}

std::shared_ptr<Worker> worker_at(std::uint8_t index) {
  const Key key{fork_generation(), network_namespace(), index};
  const std::scoped_lock lock(pool().mutex);
  std::shared_ptr<Entry>& entry = pool().entries[key];
  if (!entry) {
    auto made = make_entry();
    start_thread(key, made);
    entry = std::move(made);
  }
  ++entry->users;
  return {&entry->worker, [users = &entry->users](Worker*) { --*users; }};
}

}  // namespace accl::plugin
