#include "stations.h"

#include <pthread.h>

#include <map>
#include <thread>
#include <tuple>

#include "base/host.h"
#include "base/thread.h"

namespace accl::plugin {
namespace {

// How long a station that is no longer used waits for its last messages to reach the peers' hosts.
constexpr auto kFarewellTime = std::chrono::seconds(3);

struct Post {
  Station station;
  std::atomic<int> users = 0;
};

// A forked child has none of its parent's workers, so it starts afresh.
using Place = std::tuple<std::uint32_t, std::uint64_t, std::uint8_t>;

struct Roster {
  std::mutex mutex;
  std::map<Place, std::shared_ptr<Post>> posts;
  std::map<std::uint64_t, std::uint8_t> next_seats;
};

Roster& roster() {
  static auto* const kRoster = new Roster;  // Leaked, because workers run while the process exits.
  return *kRoster;
}

bool may_retire(Post& post, Clock::time_point last_used) {
  bool delivered = false;
  post.station.run([&](Switchboard& switchboard) { delivered = switchboard.delivered(); });
  return delivered || Clock::now() - last_used > kFarewellTime;
}

void serve(const Place& place, std::shared_ptr<Post> post) {
  Clock::time_point last_used = Clock::now();
  for (;;) {
    post->station.rest(post->users == 0);
    post->station.work_a_shift();
    if (post->users != 0) {
      last_used = Clock::now();
    } else if (may_retire(*post, last_used)) {
      const std::scoped_lock lock(roster().mutex);
      if (post->users != 0) continue;
      roster().posts.erase(place);
      post.reset();  // Frees the port before a successor can look for one.
      return;
    }
  }
}

std::shared_ptr<Post> make_post() {
  try {
    return std::make_shared<Post>();
  } catch (const Error& error) {
    if (!std::string_view(error.what()).starts_with("every port")) throw;
    fail(error.code(), error.what(), "; a rank on the NCCL plugin needs ", int{kSeats});
  }
}

// The thread inherits the caller's namespace.
void start_worker(const Place& place, const std::shared_ptr<Post>& post) {
  std::thread worker = thread_without_signals([place, post] { serve(place, post); });
  pthread_setname_np(worker.native_handle(), "accl-net");
  worker.detach();
}

}  // namespace

std::uint8_t next_seat() {
  const std::scoped_lock lock(roster().mutex);
  std::uint8_t& next = roster().next_seats[network_namespace()];
  return std::exchange(next, (next + 1) % kSeats);
}

std::shared_ptr<Station> station_at(std::uint8_t seat) {
  const Place place{fork_generation(), network_namespace(), seat};
  const std::scoped_lock lock(roster().mutex);
  std::shared_ptr<Post>& post = roster().posts[place];
  if (!post) {
    auto made = make_post();
    start_worker(place, made);
    post = std::move(made);
  }
  ++post->users;
  return {&post->station, [users = &post->users](Station*) { --*users; }};
}

}  // namespace accl::plugin
