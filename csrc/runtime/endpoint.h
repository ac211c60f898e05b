#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/feeder.h"
#include "runtime/card.h"
#include "runtime/device_queue.h"
#include "runtime/engine.h"
#include "transport/network.h"
#include "transport/shm_transport.h"

namespace accl::runtime {

class Group;
class Monitor;

// What one rank's groups share: the engine, the transports, staging memory and the order of CUDA
// calls. Each thread that makes groups has one, so ranks may be processes or threads.
class Endpoint final : private Engine::Machine {
 public:
  // A new one takes the place of `shunned`. Groups that are `for_gloo` have a second one, if
  // GLOO_SOCKET_IFNAME gives them another network.
  static std::shared_ptr<Endpoint> of_this_thread(const Endpoint* shunned = nullptr,
                                                  bool for_gloo = false);
  // Lets go of an endpoint. One that streams or graphs still refer to is kept until they are done.
  static void release(std::shared_ptr<Endpoint> endpoint);

  explicit Endpoint(Card card, bool for_gloo = false);
  ~Endpoint() override;

  // For any thread.
  const Card& card() const { return card_; }
  bool is_for_gloo() const { return is_for_gloo_; }
  // As Network::listen(), for the thread that owns the endpoint. Its card gets the new contact.
  void listen(transport::Reach reach);
  Engine& engine() { return engine_; }
  cuda::Gates& gates() const { return gates_; }
  // Has the driver run `task`, and returns when it has. Its exception is thrown here.
  void run(const std::function<void()>& task);
  bool inherited() const { return generation_ != fork_generation(); }
  // Throws in a forked child.
  void check_process() const;

  // The callers' side of CUDA calls, under its mutex.
  struct Feeding {
    std::mutex mutex;
    std::unique_ptr<cuda::Feeder> feeder;
    std::uint32_t calls = 0;
    std::uint32_t captured_calls = 0;
    bool has_gpu_direct = false;
  };
  Feeding& feeding() { return feeding_; }

  // For the driver.
  transport::Messenger& messenger() { return messenger_; }
  transport::Network& network() { return network_; }
  transport::ShmTransport& shm() { return shm_; }
  DeviceQueue& device_queue() { return device_queue_; }
  std::vector<const std::byte*>& reduce_inputs() { return reduce_inputs_; }
  void add(const std::shared_ptr<Group>& group);
  const std::vector<std::shared_ptr<Group>>& groups() const { return groups_; }
  Monitor& monitor() { return *monitor_; }
  // The pool is never waited for, since ranks may run their groups in different orders.
  bool borrow_pool() { return !pool_held_for_ && !std::exchange(pool_lent_, true); }
  // After a call that failed, no other gets it until that group's neighbours have stopped.
  void return_pool(std::shared_ptr<const Group> failed = nullptr);
  // Gives queued notes a moment to leave.
  void flush_briefly();

 private:
  bool advance() override;
  void tick(Clock::time_point now) override;
  Engine::Pending pending() const override;
  bool is_throttled() const override;
  bool uses_sockets() const override { return network_.has_links(); }
  std::optional<transport::Contact> contact_of(transport::PeerId peer) const;
  bool advance_transports();
  bool advance_shm();
  void fail_busy_groups(const Error& error);

  std::uint32_t generation_ = fork_generation();
  std::shared_ptr<void> reserved_descriptors_ = reserve_descriptors();
  bool is_for_gloo_;
  Card card_;
  transport::Poller poller_;
  transport::Network network_;
  transport::Messenger messenger_;
  transport::ShmTransport shm_;
  cuda::Gates& gates_;
  Feeding feeding_;
  bool pool_lent_ = false;
  std::vector<const std::byte*> reduce_inputs_;
  std::unique_ptr<Monitor> monitor_;
  DeviceQueue device_queue_;
  std::shared_ptr<const Group> pool_held_for_;
  std::vector<std::shared_ptr<Group>> groups_;
  Engine engine_;  // Last, so that its thread stops first.
};

}  // namespace accl::runtime
