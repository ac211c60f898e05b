#include "runtime/endpoint.h"

#include <algorithm>
#include <array>
#include <exception>

#include "runtime/group.h"
#include "runtime/monitor/monitor.h"

namespace accl::runtime {
namespace {

Card with_identity(Card card) {
  card.endpoint = Token::random().words[0] | 1U;
  card.secret = Token::random();
  return card;
}

}  // namespace

std::shared_ptr<Endpoint> Endpoint::of_this_thread(const Endpoint* shunned, bool for_gloo) {
  for_gloo = for_gloo && transport::Network::differ(transport::InterfaceFilter(true),
                                                    transport::InterfaceFilter());
  thread_local std::array<std::weak_ptr<Endpoint>, 2> both;
  std::weak_ptr<Endpoint>& own = both[for_gloo ? 1 : 0];
  const Card card = Card::of_this_thread();
  std::shared_ptr<Endpoint> endpoint = own.lock();
  if (endpoint && endpoint.get() != shunned && !endpoint->inherited() &&
      endpoint->card_.host == card.host && !endpoint->device_queue_.spoiled()) {
    return endpoint;
  }
  // A forked child has none of its parent's threads or mappings to clean up.
  endpoint.reset(new Endpoint(card, for_gloo), [](const Endpoint* old) {
    if (!old->inherited()) delete old;
  });
  endpoint->engine_.start();
  Monitor::enlist(endpoint);
  own = endpoint;
  return endpoint;
}

void Endpoint::release(std::shared_ptr<Endpoint> endpoint) {
  if (endpoint->inherited()) return;
  static std::mutex mutex;
  static auto& lingering = *new std::vector<std::shared_ptr<Endpoint>>;
  std::vector<std::shared_ptr<Endpoint>> unused;  // Destroyed outside the lock.
  const std::scoped_lock lock(mutex);
  if (std::ranges::find(lingering, endpoint) == lingering.end()) {
    lingering.push_back(std::move(endpoint));
  }
  const auto idle = std::ranges::partition(
      lingering, [](const auto& one) { return one->inherited() || !one->device_queue_.empty(); });
  std::ranges::move(idle, std::back_inserter(unused));
  lingering.erase(idle.begin(), idle.end());
}

Endpoint::Endpoint(Card card, bool for_gloo)
    : is_for_gloo_(for_gloo),
      card_(with_identity(std::move(card))),
      network_(
          poller_, card_.endpoint, card_.secret, [this](auto peer) { return contact_of(peer); },
          transport::InterfaceFilter(for_gloo)),
      messenger_(card_.endpoint),
      shm_(poller_, messenger_, card_.endpoint, card_.secret),
      gates_(*reinterpret_cast<cuda::Gates*>(shm_.arena().pinned().data())),
      monitor_(std::make_unique<Monitor>(*this)),
      device_queue_(gates_),
      engine_(*this, poller_, shm_.arena().asleep()) {
  card_.contact = network_.contact();
  network_.expose(shm_.arena().device_ring());
  network_.expose(shm_.arena().pool());
  messenger_.make_link = [this](transport::PeerId peer) { return network_.make_link(peer); };
}

void Endpoint::listen(transport::Reach reach) {
  run([&] {
    network_.listen(reach);
    card_.contact.port = network_.contact().port;
    card_.contact.addresses = network_.contact().addresses;
  });
}

std::optional<transport::Contact> Endpoint::contact_of(transport::PeerId peer) const {
  for (const auto& group : groups_) {
    const std::optional<int> rank = group->rank_of(peer);
    if (!rank || group->is_local(*rank) || group->has_departed(*rank)) continue;
    return group->card(*rank).contact;
  }
  return {};
}

Endpoint::~Endpoint() = default;

void Endpoint::check_process() const {
  if (inherited()) {
    fail(ErrorCode::kInvalidArgument,
         "this group belongs to the parent process, and cannot be used after a fork");
  }
}

void Endpoint::run(const std::function<void()>& task) {
  check_process();
  std::atomic<bool> done = false;
  std::exception_ptr error;
  engine_.post(
      [&, this] {
        try {
          task();
        } catch (...) {
          error = std::current_exception();
        }
        Engine& engine = engine_;  // The caller's frame may be gone once it sees `done`.
        done = true;
        engine.notify();
      },
      true);
  while (!engine_.wait(done, Engine::kTick)) {
  }
  if (error) std::rethrow_exception(error);
}

void Endpoint::add(const std::shared_ptr<Group>& group) {
  messenger_.open(group->id(), *group);
  groups_.push_back(group);
}

void Endpoint::return_pool(std::shared_ptr<const Group> failed) {
  pool_lent_ = false;
  pool_held_for_ = std::move(failed);
}

void Endpoint::flush_briefly() {
  const Clock::time_point deadline = Clock::now() + (4 * Engine::kTick);
  advance_transports();
  while (!messenger_.flushed() && Clock::now() < deadline) {
    poller_.poll(std::chrono::milliseconds(1));
    advance_transports();
  }
}

// Only a group that is waiting for connections can be hurt by a failure to make one.
void Endpoint::fail_busy_groups(const Error& error) {
  for (const auto& group : groups_) {
    if (!group->busy() || group->failed() || group->size() == 0) continue;
    release_reserved_descriptors();
    group->fail(group->own_failure(group->is_forming() ? "start-up" : "a call", error));
  }
}

bool Endpoint::advance_shm() {
  bool moved = false;
  try {
    moved = shm_.progress();
  } catch (const Error& error) {
    fail_busy_groups(error);
  }
  for (const auto& [id, error] : shm_.take_failures()) {
    const auto group = std::ranges::find(groups_, id, &Group::id);
    if (group != groups_.end()) (*group)->fail(error, (*group)->is_forming());
    moved = true;
  }
  return moved;
}

bool Endpoint::advance_transports() {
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

bool Endpoint::advance() {
  bool moved = advance_transports();
  moved |= device_queue_.advance();
  for (const auto& group : groups_) moved |= group->advance();
  if (moved) {
    // Sends what the calls have just posted, before a caller whose call is done stops driving.
    if (network_.has_links()) messenger_.progress();
    device_queue_.advance();
    std::erase_if(groups_, [](const auto& group) { return group->closed() && !group->busy(); });
  }
  return moved;
}

void Endpoint::tick(Clock::time_point now) {
  messenger_.tick();
  if (pool_held_for_ && pool_held_for_->neighbours_have_stopped()) pool_held_for_.reset();
  for (const auto& group : groups_) group->tick(now);
  if (std::ranges::none_of(groups_, &Group::is_forming)) shm_.forget_parted();
  monitor_->tick(now);
}

Engine::Pending Endpoint::pending() const {
  if (!device_queue_.empty()) {
    return device_queue_.awaits_rank() ? Engine::Pending::kWakes : Engine::Pending::kPolled;
  }
  const bool busy = std::ranges::any_of(groups_, [](const auto& group) { return group->busy(); });
  return busy || messenger_.attention() != transport::Attention::kNone ? Engine::Pending::kWakes
                                                                       : Engine::Pending::kNothing;
}

bool Endpoint::is_throttled() const {
  return network_.has_links() && messenger_.attention() == transport::Attention::kSoon;
}

}  // namespace accl::runtime
