#include "base/fd.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/per_process.h"

namespace accl {
namespace {

std::atomic<std::uint32_t> generation{0};

struct Registry {
  std::mutex mutex;
  std::vector<bool> owned;
};

Registry& registry();

void close_all_in_child() {
  std::vector<bool>& owned = registry().owned;
  for (std::size_t number = 0; number < owned.size(); ++number) {
    if (owned[number]) ::close(static_cast<int>(number));
  }
  owned.clear();
  ++generation;
  registry().mutex.unlock();
}

Registry& registry() {
  // Leaked, because descriptors are closed while the process exits.
  static auto* const kRegistry = [] {
    auto* made = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   close_all_in_child);
    return made;
  }();
  return *kRegistry;
}

struct Reserve {
  std::mutex mutex;
  std::vector<Fd> fds;
  std::size_t holders = 0;
  std::uint32_t made_at = generation;
};

Fd open_placeholder() {
  return Fd::try_open([] { return eventfd(0, EFD_CLOEXEC); });
}

}  // namespace

std::uint32_t fork_generation() { return generation.load(std::memory_order_relaxed); }

Fd Fd::try_open(const std::function<int()>& open) {
  const std::scoped_lock lock(registry().mutex);
  Fd fd;
  fd.number_ = open();
  fd.generation_ = fork_generation();
  if (fd) {
    std::vector<bool>& owned = registry().owned;
    const auto index = static_cast<std::size_t>(fd.number_);
    if (index >= owned.size()) owned.resize(index + 1);
    owned[index] = true;
  }
  return fd;
}

Fd Fd::open(std::string_view action, const std::function<int()>& open) {
  Fd fd = try_open(open);
  if (!fd) fail_errno(action);
  return fd;
}

Fd& Fd::operator=(Fd&& other) noexcept {
  Fd old(std::move(other));
  std::swap(number_, old.number_);
  std::swap(generation_, old.generation_);
  return *this;
}

Fd::~Fd() {
  if (number_ < 0 || generation_ != fork_generation()) return;
  const int saved = errno;
  const std::scoped_lock lock(registry().mutex);
  registry().owned[number_] = false;
  ::close(number_);
  errno = saved;
}

// A new descriptor gets the lowest free number.
bool descriptors_are_scarce() {
  const Fd probe = open_placeholder();
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return !probe || std::cmp_greater_equal(probe.get(), limit.rlim_cur / 4 * 3);
}

std::shared_ptr<void> reserve_descriptors() {
  constexpr std::size_t kReserved = 8;  // Enough to open a rendezvous and to call it.
  auto& own = per_process<Reserve>();
  const std::scoped_lock lock(own.mutex);
  while (own.fds.size() < kReserved) {
    Fd fd = open_placeholder();
    if (!fd) break;
    own.fds.push_back(std::move(fd));
  }
  ++own.holders;
  return {&own, [](Reserve* held) {
            if (held->made_at != generation) return;
            const std::scoped_lock again(held->mutex);
            if (--held->holders == 0) held->fds.clear();
          }};
}

void release_reserved_descriptors() {
  if (!descriptors_are_scarce()) return;
  auto& own = per_process<Reserve>();
  const std::scoped_lock lock(own.mutex);
  own.fds.clear();
}

}  // namespace accl
