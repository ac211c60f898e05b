#include "runtime/startup/meeting.h"

#include <algorithm>
#include <utility>

#include "accl/tuning.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostEntryBytes = (64 * kKiB) + Profile::kMostBytes;
constexpr auto kDeliveryTime = std::chrono::seconds(60);
// How long a rank that has been sent its answer has to hang up, or to call again for it.
constexpr auto kReturnTime = std::chrono::milliseconds(500);

}  // namespace

bool Meeting::takes(const transport::Hello& hello, bool is_remote) const {
  return stage_ == Stage::kGathering ||
         (stage_ == Stage::kAnsweringOthers && is_remote &&
          std::ranges::count(visitors_, hello.sender, &Visitor::number) != 0);
}

void Meeting::admit(transport::Doorman::Guest guest, bool is_remote) {
  auto visitor = std::ranges::find(visitors_, guest.hello.sender, &Visitor::number);
  if (!is_remote || visitor == visitors_.end()) {
    visitor = visitors_.insert(visitors_.end(), {guest.hello.sender, is_remote});
  }
  if (visitor->socket) transport::reset_on_close(*visitor->socket);
  visitor->socket = std::move(guest.socket);
  visitor->reader.emplace(kMostEntryBytes);
  visitor->sent = 0;
}

bool Meeting::advance() {
  if (stage_ == Stage::kOver || !(stage_ == Stage::kGathering ? gather() : answer())) return false;
  stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
  stage_began_ = last_work_ = Clock::now();
  return true;
}

bool Meeting::gather() {
  visitors_.remove_if([&](Visitor& visitor) { return !hear(visitor); });
  for (Visitor& visitor : visitors_) send_terms(visitor);
  const bool is_closed = roll_.is_closed(Clock::now());
  if (!answer_ && (is_closed || roll_.has_failed())) answer_ = make_record(roll_.answer());
  if (is_closed) {
    visitors_.remove_if([](const Visitor& visitor) { return !visitor.rank; });
  } else if (answer_) {
    // A failed meeting stays open for ranks yet to come. Those that are here need not wait for
    // them.
    visitors_.remove_if([&](Visitor& one) { return one.rank.value_or(0) != 0 && deliver(one); });
  }
  return is_closed;
}

// Returns whether the visitor is still there, or may come back.
bool Meeting::hear(Visitor& visitor) {
  if (!visitor.socket) return true;
  try {
    if (visitor.reader && visitor.reader->read(*visitor.socket)) {
      if (visitor.rank) {
        roll_.renew(*visitor.rank, visitor.reader->record());
      } else {
        visitor.rank = roll_.enter(visitor.reader->record());
      }
      visitor.reader.reset();
    }
    std::byte unexpected{};
    return visitor.reader || transport::receive_some(*visitor.socket, {&unexpected, 1}) == 0;
  } catch (const Error& error) {
    // A rank that dies here has nothing unread, so its kernel closes and does not reset.
    visitor.socket.reset();
    if (!visitor.rank) return false;
    if (visitor.is_remote && error.what() != transport::kClosedByPeer) return true;
    // Later on, ranks hang up because they have their answer.
    if (stage_ == Stage::kGathering) roll_.on_gone(*visitor.rank);
    return false;
  }
}

void Meeting::send_terms(Visitor& visitor) {
  if (!visitor.socket || visitor.reader || !visitor.rank) return;
  const std::optional<WireWriter> terms = roll_.terms_for(*visitor.rank);
  try {
    // The connection's buffer is empty, so they go whole or not at all.
    if (terms && transport::send_some(*visitor.socket, make_record(*terms).bytes()) != 0) {
      visitor.reader.emplace(kMostEntryBytes);
    }
  } catch (const Error&) {
    visitor.socket.reset();
    if (!visitor.is_remote) roll_.on_gone(*visitor.rank);
  }
}

bool Meeting::answer() {
  const auto is_due = [&](const Visitor& one) {
    return (one.rank == 0U) == (stage_ == Stage::kAnsweringRank0);
  };
  // One that has not answered the terms has most likely caused the failure, and is not waited for.
  const auto is_under_way = [&](const Visitor& one) {
    return is_due(one) && one.socket && one.sent < answer_->bytes().size() &&
           !(one.reader && roll_.has_failed());
  };
  const Clock::time_point now = Clock::now();
  if (std::ranges::any_of(visitors_, is_under_way)) last_work_ = now;
  visitors_.remove_if([&](Visitor& one) { return is_due(one) && deliver(one); });
  return std::ranges::none_of(visitors_, is_due) ||
         now > std::min(stage_began_ + kDeliveryTime, last_work_ + kReturnTime);
}

// Returns whether there is nothing more to do for the visitor.
bool Meeting::deliver(Visitor& visitor) {
  const std::span<const std::byte> record = answer_->bytes();
  const bool may_return = visitor.is_remote && stage_ != Stage::kAnsweringRank0;
  if (!hear(visitor)) return true;
  try {
    while (visitor.socket && !visitor.reader && visitor.sent < record.size()) {
      const std::size_t more = transport::send_some(*visitor.socket, record.subspan(visitor.sent));
      if (more == 0) break;
      visitor.sent += more;
    }
  } catch (const Error&) {
    visitor.socket.reset();
  }
  return !may_return && (!visitor.socket || visitor.sent == record.size());
}

}  // namespace accl::runtime
