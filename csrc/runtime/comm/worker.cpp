#include "runtime/comm/worker.h"

#include <algorithm>
#include <array>
#include <exception>

#include "base/per_process.h"

namespace accl::runtime {
namespace {

PeerInfo with_identity(PeerInfo info) {
  info.worker = Token::random().words[0] | 1U;
  info.secret = Token::random();
  return info;
}

struct Workers {
  std::mutex mutex;
  std::vector<std::weak_ptr<Worker>> all;
};

}  // namespace

std::shared_ptr<Worker> Worker::of_this_thread(bool for_gloo, const transport::Trust& trust) {
  for_gloo = for_gloo && transport::Network::differ(transport::InterfaceFilter(true),
                                                    transport::InterfaceFilter());
  thread_local std::array<std::weak_ptr<Worker>, 2> both;
  std::weak_ptr<Worker>& own = both[for_gloo ? 1 : 0];
  const PeerInfo info = PeerInfo::of_this_thread();
  std::shared_ptr<Worker> worker = own.lock();
  if (worker && !worker->engine_.inherited() && worker->info_.host == info.host &&
      worker->trust() == trust) {
    return worker;
  }
  // A forked child has none of its parent's threads or mappings to clean up.
  worker.reset(new Worker(info, for_gloo, trust), [](const Worker* old) {
    if (!old->engine_.inherited()) delete old;
  });
  worker->engine_.start();
  own = worker;
  auto& workers = per_process<Workers>();
  const std::scoped_lock lock(workers.mutex);
  std::erase_if(workers.all, [](const auto& one) { return one.expired(); });
  workers.all.push_back(worker);
  return worker;
}

std::vector<std::shared_ptr<Worker>> Worker::all() {
  auto& workers = per_process<Workers>();
  std::vector<std::shared_ptr<Worker>> live;
  const std::scoped_lock lock(workers.mutex);
  for (const auto& one : workers.all) {
    if (auto worker = one.lock()) live.push_back(std::move(worker));
  }
  return live;
}

void Worker::release(std::shared_ptr<Worker> worker) {
  if (worker->engine_.inherited()) return;
  static std::mutex mutex;
  static auto& lingering = *new std::vector<std::shared_ptr<Worker>>;
  std::vector<std::shared_ptr<Worker>> unused;  // Destroyed outside the lock.
  const std::scoped_lock lock(mutex);
  if (std::ranges::find(lingering, worker) == lingering.end()) {
    lingering.push_back(std::move(worker));
  }
  const auto idle = std::ranges::partition(lingering, [](const auto& one) {
    return one->engine_.inherited() || !one->channels_.empty();
  });
  std::ranges::move(idle, std::back_inserter(unused));
  lingering.erase(idle.begin(), idle.end());
}

Worker::Worker(PeerInfo info, bool for_gloo, transport::Trust trust)
    : is_for_gloo_(for_gloo),
      info_(with_identity(std::move(info))),
      network_(
          poller_, info_.worker, info_.secret, [this](auto peer) { return contact_of(peer); },
          transport::InterfaceFilter(for_gloo), std::move(trust)),
      messenger_(info_.worker),
      shm_(poller_, messenger_, info_.worker, info_.secret),
      monitor_(info_, messenger_),
      engine_(*this, poller_, shm_.arena().asleep()) {
  info_.contact = network_.contact();
  network_.expose(shm_.arena().pool());
  messenger_.make_link = [this](transport::PeerId peer) { return network_.make_link(peer); };
}

void Worker::listen(transport::Reach reach) {
  engine_.run([&] {
    network_.listen(reach);
    info_.contact = network_.contact();
  });
}

std::optional<transport::Contact> Worker::contact_of(transport::PeerId peer) const {
  for (const auto& group : groups_) {
    const Membership& members = group->members();
    const std::optional<int> rank = members.rank_of(peer);
    if (rank && !members.is_local(*rank) && !members.has_departed(*rank))
      return members.info(*rank).contact;
  }
  return {};
}

Worker::~Worker() = default;

std::shared_ptr<CommState> Worker::open_group(std::uint64_t id, Config config) {
  auto group = std::make_shared<CommState>(id, std::move(config),
                                           CommState::Services{{shared_from_this(), &engine_},
                                                               messenger_,
                                                               network_,
                                                               shm_,
                                                               pool_,
                                                               channels_,
                                                               monitor_,
                                                               [this] { flush_briefly(); }});
  engine_.run([&] {
    group->open();
    groups_.push_back(group);
  });
  return group;
}

void Worker::poll() {
  poller_.poll({});
  advance_transports();
}

void Worker::flush_briefly() {
  const Clock::time_point deadline = Clock::now() + (4 * ProgressEngine::kTick);
  advance_transports();
  while (!messenger_.flushed() && Clock::now() < deadline) {
    poller_.poll(std::chrono::milliseconds(1));
    advance_transports();
  }
}

// Only a group that is waiting for connections can be hurt by a failure to make one.
void Worker::fail_busy_groups(const Error& error) {
  for (const auto& group : groups_) {
    if (!group->busy() || group->status().failed() || !group->members().is_assigned()) continue;
    release_reserved_descriptors();
    group->fail(group->members().own_failure(group->is_forming() ? "start-up" : "a call", error),
                false);
  }
}

bool Worker::advance_shm() {
  bool moved = false;
  try {
    moved = shm_.progress();
  } catch (const Error& error) {
    fail_busy_groups(error);
  }
  for (const auto& [id, error] : shm_.take_failures()) {
    const auto group =
        std::ranges::find(groups_, id, [](const auto& one) { return one->members().id(); });
    if (group != groups_.end()) (*group)->fail(error, (*group)->is_forming());
    moved = true;
  }
  return moved;
}

bool Worker::advance_transports() {
  bool moved = advance_shm();
  try {
    moved |=
        network_.progress([this](transport::PeerId peer, std::unique_ptr<transport::Link> link) {
          messenger_.add(peer, std::move(link));
        });
  } catch (const Error& error) {
    fail_busy_groups(error);
  }
  return messenger_.progress() || moved;
}

bool Worker::advance() {
  bool moved = advance_transports();
  moved |= channels_.advance();
  for (const auto& group : groups_) moved |= group->advance();
  if (moved) {
    // Sends what the calls have just posted, before a caller whose call is done stops driving.
    if (network_.has_links()) messenger_.progress();
    channels_.advance();
    std::erase_if(groups_,
                  [](const auto& group) { return group->status().is_closed && !group->busy(); });
  }
  return moved;
}

void Worker::tick(Clock::time_point now) {
  messenger_.tick();
  pool_.tick();
  for (const auto& group : groups_) group->tick(now);
  if (std::ranges::none_of(groups_, &CommState::is_forming)) shm_.forget_parted();
  monitor_.tick(now);
}

ProgressEngine::Pending Worker::pending() const {
  if (!channels_.empty()) {
    return channels_.awaits_ranks() ? ProgressEngine::Pending::kWakes
                                    : ProgressEngine::Pending::kPolled;
  }
  const bool busy = std::ranges::any_of(groups_, [](const auto& group) { return group->busy(); });
  return busy || messenger_.attention() != transport::Attention::kNone
             ? ProgressEngine::Pending::kWakes
             : ProgressEngine::Pending::kNothing;
}

bool Worker::is_throttled() const {
  return network_.has_links() && messenger_.attention() == transport::Attention::kSoon;
}

}  // namespace accl::runtime
