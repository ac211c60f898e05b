// The meeting point's side of the rendezvous.

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "base/log.h"
#include "runtime/rendezvous.h"
#include "runtime/stall.h"

namespace accl::runtime {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kMostEntryBytes = (64 * kKiB) + Profile::kMostBytes;
// After a failure, how long the point stays open so that ranks yet to come learn the cause.
constexpr auto kLinger = milliseconds(1500);
constexpr auto kDeliveryTime = std::chrono::seconds(60);

class Meeting {
 public:
  Meeting(const Token& token, Fd local, Fd tcp) : doorman_(std::in_place, poller_, token) {
    doorman_->guard(std::move(local));
    if (tcp) doorman_->guard(std::move(tcp));
  }

  void hold() {
    while (!is_over()) {
      poller_.poll(milliseconds(50));
      try {
        while (auto guest = doorman_->admit()) visitors_.push_back({std::move(guest->socket)});
        for (auto visitor = visitors_.begin(); visitor != visitors_.end();) {
          visitor = hear(*visitor) ? std::next(visitor) : visitors_.erase(visitor);
        }
        watch_missing();
      } catch (const Error& error) {
        if (failure_) continue;
        failure_ = error;
        deadline_ = Clock::now() + (error.code() == ErrorCode::kTimeout ? milliseconds() : kLinger);
      }
    }
    // Frees the name and the port first, for a group that follows at once.
    doorman_.reset();
    answer();
  }

 private:
  struct Visitor {
    std::unique_ptr<transport::Socket> socket;
    RecordReader reader{kMostEntryBytes};
    std::optional<Entry> entry;
    std::size_t sent = 0;
  };

  bool is_over() const {
    if (failure_) return (first_ && entered_ >= most_ranks_) || Clock::now() > deadline_;
    return first_ && cards_.size() == first_->size;
  }

  static std::string who(const Entry& entry) {
    return describe_rank(static_cast<int>(entry.rank), entry.card);
  }

  // Returns whether the visitor is still there.
  bool hear(Visitor& visitor) {
    try {
      std::byte unexpected{};
      if (visitor.entry) return transport::receive_some(*visitor.socket, {&unexpected, 1}) == 0;
      if (!visitor.reader.read(*visitor.socket)) return true;
    } catch (const Error&) {
      if (visitor.entry && !failure_) {
        failure_ = Error(ErrorCode::kPeerLost, who(*visitor.entry) + " has died or given up",
                         {static_cast<int>(visitor.entry->rank)});
        deadline_ = Clock::now() + kLinger;
      }
      return false;
    }
    ++entered_;
    WireReader reader(visitor.reader.record());
    Entry& entry = visitor.entry.emplace(Entry{reader.get_text(), reader.get<std::uint32_t>()});
    if (first_ && entry.version != first_->version) {
      fail(ErrorCode::kMismatch, "rank ", entry.rank, " runs ACCL ", entry.version, ", ",
           who(*first_), " runs ", first_->version);
    }
    entry.size = reader.get_below(kMostRanks + 1);
    entry.timeout_ms = reader.get<std::uint64_t>();
    entry.settings = reader.get_text();
    entry.card = Card::read(reader);
    most_ranks_ = std::max<std::size_t>(most_ranks_, entry.size);
    if (!failure_) enrol(entry);
    return true;
  }

  void enrol(const Entry& entry) {
    if (!first_) first_ = entry;
    if (entry.size != first_->size) {
      fail(ErrorCode::kMismatch, who(entry), " has world size ", entry.size, ", ", who(*first_),
           " has world size ", first_->size);
    }
    if (entry.settings != first_->settings) {
      fail(ErrorCode::kMismatch,
           "settings that shape plans must be the same on all ranks: ", who(entry), " has ",
           entry.settings, ", ", who(*first_), " has ", first_->settings);
    }
    if (entry.rank >= entry.size) fail(ErrorCode::kMismatch, who(entry), " is out of range");
    const auto [place, is_new] = cards_.emplace(entry.rank, entry.card);
    if (!is_new) {
      fail(ErrorCode::kMismatch, "rank ", entry.rank, " was started twice: as ", who(entry),
           " and as ", describe_rank(place->first, place->second));
    }
    const milliseconds timeout(std::min<std::uint64_t>(entry.timeout_ms, std::uint64_t{1} << 39));
    deadline_ = std::min(deadline_, Clock::now() + timeout);
    if (cards_.size() == 1) {
      first_came_ = deadline_ - timeout;
      next_warning_ = first_warning(timeout);
    }
  }

  void watch_missing() {
    const Clock::time_point now = Clock::now();
    if (failure_ || cards_.empty() || now < std::min(deadline_, first_came_ + next_warning_))
      return;
    std::vector<int> missing;
    for (int rank = 0; std::cmp_less(rank, first_->size); ++rank) {
      if (!cards_.contains(rank)) missing.push_back(rank);
    }
    if (missing.empty()) return;
    if (now >= deadline_) {
      fail_for(missing, ErrorCode::kTimeout, "timed out: ", describe_ranks(missing),
               " did not join");
    }
    log_warning(concat("a group's start-up is still waiting for ", describe_ranks(missing),
                       " after ", to_seconds(next_warning_), " s"));
    next_warning_ *= 2;
  }

  void answer() {
    WireWriter body;
    body.put(std::uint32_t{failure_ ? 1U : 0U});
    if (failure_) {
      body.put_error(*failure_);
    } else {
      for (const auto& [rank, card] : cards_) card.write(body);
    }
    const WireWriter record = make_record(body);
    // Rank 0 hears last, because its process, and this thread with it, may then end at once.
    const auto is_host = [](const Visitor& one) { return one.entry && one.entry->rank == 0; };
    const Clock::time_point deadline = Clock::now() + kDeliveryTime;
    for (const bool to_host : {false, true}) {
      const auto is_due = [&](const Visitor& one) { return is_host(one) == to_host; };
      for (;;) {
        visitors_.remove_if(
            [&](Visitor& one) { return is_due(one) && deliver(one, record.bytes()); });
        if (std::ranges::none_of(visitors_, is_due) || Clock::now() > deadline) break;
        poller_.poll(milliseconds(50));
      }
    }
  }

  // Returns whether there is nothing more to do for the visitor.
  static bool deliver(Visitor& visitor, std::span<const std::byte> record) {
    try {
      while (visitor.entry && visitor.sent < record.size()) {
        const std::size_t more =
            transport::send_some(*visitor.socket, record.subspan(visitor.sent));
        if (more == 0) return false;
        visitor.sent += more;
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its peers will name it.
    }
    return true;
  }

  transport::Poller poller_;
  std::optional<transport::Doorman> doorman_;
  std::list<Visitor> visitors_;
  std::optional<Entry> first_;
  std::map<int, Card> cards_;
  std::size_t entered_ = 0;
  std::size_t most_ranks_ = 1;
  std::optional<Error> failure_;
  Clock::time_point deadline_ = Clock::time_point::max();
  Clock::time_point first_came_;
  Clock::duration next_warning_{};
};

}  // namespace

void open_meeting(const Token& token, Fd local, Fd tcp) {
  auto meeting = std::make_unique<Meeting>(token, std::move(local), std::move(tcp));
  std::thread([meeting = std::move(meeting)] {
    try {
      meeting->hold();
    } catch (const std::exception& error) {
      log_warning(concat("a group's meeting point has failed: ", error.what()));
    }
  }).detach();
}

}  // namespace accl::runtime
