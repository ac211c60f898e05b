#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "accl/communicator.h"
#include "plan/topology.h"
#include "runtime/board.h"
#include "runtime/card.h"
#include "runtime/health/health.h"
#include "runtime/p2p_queue.h"
#include "transport/shm_transport.h"

namespace accl::runtime {

class Endpoint;
class Journal;
class Postbox;

struct LaneHistory {
  std::uint64_t number = 0;  // Of the last collective begun. The first is 1.
  Signature signature;
  bool was_single_slice = false;  // On every rank, in the small slots.
};

struct Departure {
  Clock::time_point time;
  std::string loss;  // Empty if the rank left in good order.

  std::string what() const { return loss.empty() ? "has closed the group" : loss; }
};

// One rank's state in a group. What is fixed once it has formed may be read from any thread, as may
// the first block of methods; the rest is the driver's.
class Group final : public transport::GroupListener, public std::enable_shared_from_this<Group> {
 public:
  Group(const std::shared_ptr<Endpoint>& endpoint, std::uint64_t id, Config config);
  ~Group() override;

  std::uint64_t id() const { return id_; }
  const Config& config() const { return config_; }
  Endpoint& endpoint() const { return endpoint_; }
  bool failed() const { return failed_; }
  std::exception_ptr error() const { return failed_ ? error_ : nullptr; }
  // The same for the program, which then knows of the failure.
  std::exception_ptr show_error() {
    if (failed_) error_seen_ = true;
    return error();
  }
  bool is_error_seen() const { return error_seen_; }
  // Whether a rank is known to have died, which fails an idle group only when the program asks.
  bool knows_of_death() const { return knows_of_death_; }
  // Waits for the driver to set `done`, and heeds Config::interrupt. Returns false after `limit`.
  bool wait(const std::atomic<bool>& done, std::optional<std::chrono::milliseconds> limit);
  // Leaves its streams blocked, unless `releases_streams`.
  void abort(const std::string& reason, bool releases_streams = true);
  // As 'all_reduce #4 in group "dp"'.
  std::string place(std::string_view what) const;
  // The error for all ranks, when `what` could not be done on this one.
  Error own_failure(std::string_view what, const Error& cause) const;

  // Starts to connect to the ranks on this host. `formed` finishes when that is done.
  void form(int rank, std::vector<Card> cards, std::shared_ptr<Completion> formed);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(cards_.size()); }
  const plan::Topology& topology() const { return *topology_; }
  const Card& card(int rank) const { return cards_[rank]; }
  std::optional<int> rank_of(transport::PeerId peer) const;
  std::span<const int> local_ranks() const { return local_ranks_; }
  int local_index() const { return topology_->local_index(rank_); }
  bool is_local(int rank) const { return topology_->host_of(rank) == topology_->host_of(rank_); }
  // Whether another process on this machine counts as a different host.
  bool has_hidden_neighbour() const { return has_hidden_neighbour_; }
  std::string describe(int rank) const { return describe_rank(rank, cards_[rank]); }
  std::string describe(const Operation& operation) const { return place(operation.describe()); }

  // These take a rank on this host.
  LaneMarks& marks(int rank, Lane lane) const {
    return board_->marks(topology_->local_index(rank), lane);
  }
  std::byte* small_slots(int rank) const { return board_->slots(topology_->local_index(rank)); }
  Postings& postings(int rank) const { return board_->postings(topology_->local_index(rank)); }
  const transport::Arena& arena(int rank) const;
  // Null for this rank.
  const std::shared_ptr<transport::Neighbour>& neighbour(int rank) const {
    return neighbours_[topology_->local_index(rank)];
  }
  bool has_failed(int rank) const { return board_->failed(topology_->local_index(rank)); }

  bool neighbour_failed() const;
  // Until then, one that was frozen in a call may wake up and use this rank's slots.
  bool neighbours_have_stopped() const;
  void ring_neighbours() const;
  transport::Messenger& messenger() const;
  transport::Request request(int peer, transport::Channel channel, std::uint64_t tag) const;
  // A control note, for its Health, Postbox or RollCall.
  void send_note(int peer, const WireWriter& note) const;
  Health& health() { return health_; }
  Postbox& postbox() const { return *postbox_; }
  Journal& journal() const { return *journal_; }
  bool has_formed() const { return topology_ && !formed_; }
  LaneHistory& history(Lane lane) { return history_[static_cast<std::size_t>(lane)]; }
  const LaneHistory& history(Lane lane) const { return history_[static_cast<std::size_t>(lane)]; }
  const std::map<int, Departure>& departures() const { return departures_; }
  bool has_departed(int rank) const { return departures_.contains(rank); }
  // Whether a rank that seems lost may have left in good order, with no link to say so on.
  bool may_have_closed(int rank) const;

  // Host collectives run one after another, and transfers all at once.
  void submit(std::unique_ptr<Operation> operation);
  // Runs a host collective for a few microseconds, and returns whether that was enough.
  bool try_to_finish(Operation& operation);
  // The CUDA call that holds the endpoint's gates, if it is this group's.
  void run_on_device(std::unique_ptr<Operation> operation) { on_device_ = std::move(operation); }
  Operation* running(Lane lane) const;
  void for_each_running(const std::function<void(Operation&)>& visit);
  // The calls that wait for their turn, or for their stream, until `visit` returns false.
  void for_each_queued(const std::function<bool(Operation&)>& visit);
  bool expects_calls(Lane lane) const;
  // Rejected calls that this rank has made, and those that all ranks turned out to have rejected.
  std::uint32_t rejections() const { return rejections_; }
  std::uint32_t settled_rejections() const { return settled_rejections_; }
  // Finishes `drained` once the calls submitted so far have. If `closing`, then leaves the group.
  void drain(std::shared_ptr<Completion> drained, std::optional<CloseOptions> closing);
  // Whether this rank will make no more calls, though it has yet to leave.
  bool is_closing() const;
  // Whether anything waits for the operation. Until then a host transfer cannot be late.
  bool is_awaited(const Operation& operation) const;
  P2pQueue::Progress take_transfer_progress() { return transfers_.take_progress(); }
  void note_death() { knows_of_death_ = true; }
  // A call that the program counts on has failed, so closing must not pass over the error.
  void note_lost_call(Lane lane) { has_lost_call_[static_cast<std::size_t>(lane)] = true; }
  // Fails the group for a rank that has died, unless a collective or CUDA call may yet succeed.
  void fail_if_bereft();
  // For a failed CUDA call whose stream cannot be released.
  [[noreturn]] void end_process(std::string_view why) const;

  bool advance();
  void tick(Clock::time_point now);
  bool is_forming() const { return !failed_ && (cards_.empty() || formed_); }
  bool busy() const;
  bool closed() const { return closed_; }
  // Whether its failed CUDA calls are to keep their streams blocked for now.
  bool holds_streams() const { return config_.holds_streams && !given_up_; }
  // Ends every call with `error`, here and on the other ranks. Only the first failure counts.
  void fail(const Error& error, bool by_own_wish = false);
  // Releases any stream that the failed group holds.
  void give_up();
  // For a CUDA call that was on its way here when the group failed. Its caller saw no error.
  void report_late_cuda_call();

  void on_control(transport::PeerId peer, std::span<const std::byte> note) override;
  void on_departure(transport::PeerId peer, const std::string& loss) override;

 private:
  struct Drain {
    std::shared_ptr<Completion> completion;
    std::optional<CloseOptions> closing;
    Clock::time_point started;
    std::exception_ptr error;
  };

  // Runs `action`, and fails the group with whatever it throws.
  template <typename Action>
  void guarded(const Action& action);
  bool step(Operation& operation);
  bool advance_forming();
  bool advance_calls();
  bool advance_drains();
  void abort_now(const std::string& reason);
  void share_trouble(const Error& error);
  bool has_pending_calls(bool closing) const;
  bool has_said_goodbye(Clock::duration waited) const;
  std::exception_ptr unseen_error(CloseOptions::Occasion occasion) const;
  void end_calls(const std::exception_ptr& error);
  void leave();

  Endpoint& endpoint_;
  std::weak_ptr<Endpoint> weak_endpoint_;
  std::uint64_t id_;
  Config config_;

  int rank_ = 0;
  std::vector<Card> cards_;
  std::unordered_map<transport::PeerId, int> ranks_;
  std::optional<plan::Topology> topology_;
  std::span<const int> local_ranks_;
  std::vector<std::shared_ptr<transport::Neighbour>> neighbours_;
  std::optional<Board> board_;
  bool has_hidden_neighbour_ = false;

  // While it forms.
  std::shared_ptr<Completion> formed_;
  Clock::time_point forming_since_;
  Fd board_memory_;
  std::size_t boards_given_ = 1;
  std::vector<std::function<void()>> early_news_;  // From ranks that formed sooner.

  std::deque<std::unique_ptr<Operation>> collectives_;
  P2pQueue transfers_;
  std::unique_ptr<Operation> on_device_;
  std::list<Drain> drains_;
  std::array<LaneHistory, kLaneCount> history_;
  std::uint32_t rejections_ = 0;
  std::uint32_t settled_rejections_ = 0;

  Health health_{*this};
  std::shared_ptr<Postbox> postbox_;
  std::unique_ptr<Journal> journal_;
  std::map<int, Departure> departures_;
  std::optional<Error> reported_;  // A failure heard inside the messenger, which we act on outside.
  bool is_failing_ = false;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  std::atomic<bool> error_seen_{false};
  std::array<bool, kLaneCount> has_lost_call_{};
  std::atomic<bool> knows_of_death_{false};
  std::optional<Error> unheard_on_stream_;
  bool closed_ = false;
  bool given_up_ = false;  // By abort(), close() or a shrink.
};

}  // namespace accl::runtime
