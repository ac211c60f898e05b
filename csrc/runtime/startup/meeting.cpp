// The meeting point's side of the rendezvous.

#include <algorithm>
#include <list>
#include <optional>
#include <utility>

#include "accl/tuning.h"
#include "base/log.h"
#include "base/thread.h"
#include "runtime/startup/roll.h"

namespace accl::runtime {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kMostEntryBytes = (64 * kKiB) + Profile::kMostBytes;
constexpr auto kDeliveryTime = std::chrono::seconds(60);
// How long a rank that has been sent its answer has to hang up, or to call again for it.
constexpr auto kReturnTime = milliseconds(500);

class Meeting {
 public:
  Meeting(const Token& token, Fd local, Fd tcp)
      : local_(std::in_place, poller_, token), tcp_(std::in_place, poller_, token) {
    local_->guard(std::move(local));
    if (tcp) tcp_->guard(std::move(tcp));
  }

  void hold() {
    while (!roll_.is_closed(Clock::now())) {
      poller_.poll(milliseconds(50));
      admit(*local_, true);
      admit(*tcp_, true);
      visitors_.remove_if([&](Visitor& visitor) { return !hear(visitor); });
    }
    // The name and the port are freed before rank 0 hears, for a group that follows at once. It
    // hears last, because its process, and this thread with it, may then end.
    local_.reset();
    visitors_.remove_if([](const Visitor& visitor) { return !visitor.rank; });
    const WireWriter record = make_record(roll_.answer());
    answer(record.bytes(), false);
    tcp_.reset();
    answer(record.bytes(), true);
  }

 private:
  struct Visitor {
    std::uint64_t number = 0;  // Its own choice, by which it is known if it must call again.
    bool is_remote = false;
    std::unique_ptr<transport::Socket> socket;  // Null after a reset.
    std::optional<RecordReader> reader;         // Until its entry is whole.
    std::optional<std::uint32_t> rank;
    std::size_t sent = 0;
  };

  void admit(transport::Doorman& doorman, bool takes_newcomers) {
    try {
      while (auto guest = doorman.admit()) {
        const bool is_remote = &doorman == &*tcp_;
        auto visitor = std::ranges::find(visitors_, guest->hello.sender, &Visitor::number);
        if (!is_remote || visitor == visitors_.end()) {
          if (!takes_newcomers) continue;
          visitor = visitors_.insert(visitors_.end(), {guest->hello.sender, is_remote});
        }
        if (visitor->socket) transport::reset_on_close(*visitor->socket);
        visitor->socket = std::move(guest->socket);
        visitor->reader.emplace(kMostEntryBytes);
        visitor->sent = 0;
      }
    } catch (const Error& error) {
      roll_.on_error(error);
    }
  }

  // Returns whether the visitor is still there, or may come back.
  bool hear(Visitor& visitor) {
    if (!visitor.socket) return true;
    try {
      if (visitor.reader && visitor.reader->read(*visitor.socket)) {
        if (!visitor.rank) visitor.rank = roll_.enter(visitor.reader->record());
        visitor.reader.reset();
      }
      std::byte unexpected{};
      return visitor.reader || transport::receive_some(*visitor.socket, {&unexpected, 1}) == 0;
    } catch (const Error& error) {
      // A rank that dies here has nothing unread, so its kernel closes and does not reset.
      visitor.socket.reset();
      if (!visitor.rank) return false;
      if (visitor.is_remote && error.what() != transport::kClosedByPeer) return true;
      roll_.on_gone(*visitor.rank);
      return false;
    }
  }

  void answer(std::span<const std::byte> record, bool to_rank_0) {
    const auto is_due = [&](const Visitor& one) { return (one.rank == 0U) == to_rank_0; };
    const auto is_under_way = [&](const Visitor& one) {
      return is_due(one) && one.socket && one.sent < record.size();
    };
    const Clock::time_point deadline = Clock::now() + kDeliveryTime;
    for (Clock::time_point last_work = Clock::now();; poller_.poll(milliseconds(50))) {
      if (tcp_) admit(*tcp_, false);
      const Clock::time_point now = Clock::now();
      if (std::ranges::any_of(visitors_, is_under_way)) last_work = now;
      visitors_.remove_if([&](Visitor& one) { return is_due(one) && deliver(one, record); });
      if (std::ranges::none_of(visitors_, is_due) ||
          now > std::min(deadline, last_work + kReturnTime)) {
        return;
      }
    }
  }

  // Returns whether there is nothing more to do for the visitor.
  bool deliver(Visitor& visitor, std::span<const std::byte> record) {
    const bool may_return = visitor.is_remote && tcp_;
    if (!hear(visitor)) return true;
    try {
      while (visitor.socket && !visitor.reader && visitor.sent < record.size()) {
        const std::size_t more =
            transport::send_some(*visitor.socket, record.subspan(visitor.sent));
        if (more == 0) break;
        visitor.sent += more;
      }
    } catch (const Error&) {
      visitor.socket.reset();
    }
    return !may_return && (!visitor.socket || visitor.sent == record.size());
  }

  transport::Poller poller_;
  std::optional<transport::Doorman> local_;
  std::optional<transport::Doorman> tcp_;
  std::list<Visitor> visitors_;
  Roll roll_;
};

}  // namespace

void open_meeting(const Token& token, Fd local, Fd tcp) {
  auto meeting = std::make_unique<Meeting>(token, std::move(local), std::move(tcp));
  thread_without_signals([meeting = std::move(meeting)] {
    pthread_setname_np(pthread_self(), "accl-meeting");
    try {
      meeting->hold();
    } catch (const std::exception& error) {
      log_warning(concat("a group's meeting point has failed: ", error.what()));
    }
  }).detach();
}

}  // namespace accl::runtime
