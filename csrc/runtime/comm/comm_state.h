#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/bootstrap/segment_setup.h"
#include "runtime/device/channel_set.h"
#include "runtime/diagnose/watchdog.h"
#include "runtime/elastic/grow_mailbox.h"
#include "runtime/elastic/shrink_mailbox.h"

namespace accl::runtime {

// One rank's state in a group. It owns the parts, advances them, and takes them through start-up,
// failure and closing. But for abort(), only the engine calls it.
class CommState final : public GroupStatus::Owner, public transport::GroupListener {
 public:
  // What it shares with the rank's other groups.
  struct Services {
    std::shared_ptr<ProgressEngine> engine;
    transport::Messenger& messenger;
    transport::Network& network;
    transport::ShmTransport& shm;
    SlotPool& pool;
    ChannelSet& channels;
    Monitor& monitor;
    std::function<void()> flush;  // Gives queued notes a moment to leave.
  };

  CommState(std::uint64_t id, Config config, const Services& services);

  const Membership& members() const { return members_; }
  GroupStatus& status() { return status_; }
  ControlPlane& control() { return control_; }
  ExecContext& context() { return context_; }
  ShrinkMailbox& mailbox() { return mailbox_; }
  GrowMailbox& grow_mailbox() { return grow_mailbox_; }

  // From here on, it gets the group's messages.
  void open();
  // Starts to connect to the ranks on this host. `formed` finishes when that is done.
  void form(int rank, std::vector<PeerInfo> infos, Clock::duration timeout,
            std::shared_ptr<Completion> formed);
  bool is_forming() const { return !status_.failed() && !status_.has_formed; }

  bool advance();
  void tick(Clock::time_point now);
  bool busy() const { return formed_ || calls_.is_busy(); }
  // Runs a host collective for a few microseconds, and returns whether that was enough.
  bool try_to_finish(Operation& operation);

  void fail(const Error& cause, bool by_own_wish) override;
  void abort(const std::string& reason, bool releases_streams) override;
  // Releases any stream that the failed group holds.
  void give_up();
  // Whether a rank is known to have died, which fails an idle group only when the program asks.
  bool knows_of_death() { return watchdog_.blame().knows_of_death(); }
  // Fails the group for that death, unless a collective or CUDA call may yet succeed.
  void fail_if_bereft();

  void on_control(transport::PeerId peer, std::span<const std::byte> note) override;
  void on_departure(transport::PeerId peer, const std::string& loss) override;

 private:
  // Runs `action`, and fails the group with whatever it throws.
  template <typename Action>
  void guarded(const Action& action);
  bool step(Operation& operation);
  bool advance_drain(Drain& drain);
  void give_up_waiting(const Drain& drain);
  bool has_said_goodbye(Clock::duration waited) const;
  void abort_now(const std::string& reason);
  void end_calls(const Error& error);
  void leave(const std::string& failure);

  transport::ShmTransport& shm_;
  ChannelSet& channels_;
  Monitor& monitor_;
  std::function<void()> flush_;

  Membership members_;
  GroupStatus status_;
  ShmSegment segment_;
  ControlPlane control_;
  CallQueue calls_;
  WaitTimers waits_{segment_, calls_};
  ExecContext context_;
  FlightRecorder recorder_;
  Watchdog watchdog_;
  ShrinkMailbox mailbox_{members_, control_, status_};
  GrowMailbox grow_mailbox_{members_, control_};

  std::shared_ptr<const transport::Trust> held_secret_;  // While it is open.

  // While it forms.
  std::optional<SegmentSetup> setup_;
  std::shared_ptr<Completion> formed_;
  std::vector<std::function<void()>> early_news_;  // From ranks that formed sooner.

  std::optional<Error> reported_;  // A failure heard inside the messenger, which we act on outside.
  bool is_failing_ = false;
};

}  // namespace accl::runtime
