#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/bootstrap/held_secret.h"
#include "runtime/comm/comm_state.h"
#include "runtime/device/channel_set.h"
#include "runtime/diagnose/monitor.h"

namespace accl::runtime {

// What one rank's groups share: the engine, the transports, staging memory and the channels. Each
// thread that makes groups has one, so ranks may be processes or threads.
class Worker final : private ProgressEngine::Machine, public std::enable_shared_from_this<Worker> {
 public:
  // Groups that are `for_gloo` have a second one, if GLOO_SOCKET_IFNAME gives them another network.
  static std::shared_ptr<Worker> of_this_thread(
      bool for_gloo = false, const transport::Trust& trust = trust_for_new_group());
  // Those of this process that are still there.
  static std::vector<std::shared_ptr<Worker>> all();
  // Lets go of a worker. One that streams or graphs still refer to is kept until they are done.
  static void release(std::shared_ptr<Worker> worker);

  explicit Worker(PeerInfo info, bool for_gloo = false,
                  transport::Trust trust = transport::Trust::from_settings());
  ~Worker() override;

  // For any thread.
  const PeerInfo& info() const { return info_; }
  bool is_for_gloo() const { return is_for_gloo_; }
  // A group that is made from another keeps this, whatever has become of the settings.
  const transport::Trust& trust() const { return network_.trust(); }
  // As Network::listen(), for the thread that owns the worker. Its PeerInfo gets the new contact.
  void listen(transport::Reach reach);
  ProgressEngine& engine() { return engine_; }
  ChannelSet& channels() { return channels_; }
  // From here on, the group's early messages are kept.
  std::shared_ptr<CommState> open_group(std::uint64_t id, Config config);

  // For the engine.
  transport::ShmTransport& shm() { return shm_; }
  Monitor& monitor() { return monitor_; }
  // Takes in what has arrived. An engine with nothing pending does that only once a tick.
  void poll();

 private:
  bool advance() override;
  void tick(Clock::time_point now) override;
  ProgressEngine::Pending pending() const override;
  bool is_throttled() const override;
  bool uses_sockets() const override { return network_.has_links(); }
  std::optional<transport::Contact> contact_of(transport::PeerId peer) const;
  void flush_briefly();
  bool advance_transports();
  bool advance_shm();
  void fail_busy_groups(const Error& error);

  std::shared_ptr<void> reserved_descriptors_ = reserve_descriptors();
  bool is_for_gloo_;
  PeerInfo info_;
  transport::Poller poller_;
  transport::Network network_;
  transport::Messenger messenger_;
  transport::ShmTransport shm_;
  Monitor monitor_;
  ChannelSet channels_;
  SlotPool pool_;
  std::vector<std::shared_ptr<CommState>> groups_;
  ProgressEngine engine_;  // Last, so that its thread stops first.
};

}  // namespace accl::runtime
