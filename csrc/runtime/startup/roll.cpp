#include "runtime/startup/roll.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "runtime/health/stall.h"

namespace accl::runtime {
namespace {

// After a failure, how long the point stays open so that ranks yet to come learn the cause.
constexpr auto kLinger = std::chrono::milliseconds(1500);

std::string who(const Entry& entry) {
  return describe_rank(static_cast<int>(entry.rank), entry.card);
}

}  // namespace

WireWriter Entry::write() const {
  WireWriter body;
  body.put_text(version).put(rank).put(size).put(timeout_ms).put_text(settings);
  card.write(body);
  return body;
}

std::optional<std::uint32_t> Roll::enter(std::span<const std::byte> record) {
  ++entered_;
  std::optional<std::uint32_t> rank;
  try {
    WireReader reader(record);
    Entry entry{reader.get_text(), reader.get<std::uint32_t>()};
    rank = entry.rank;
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
  } catch (const Error& error) {
    on_error(error);
  }
  return rank;
}

void Roll::enrol(const Entry& entry) {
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
  const std::chrono::milliseconds timeout(
      std::min<std::uint64_t>(entry.timeout_ms, std::uint64_t{1} << 39));
  deadline_ = std::min(deadline_, Clock::now() + timeout);
  if (cards_.size() == 1) {
    first_came_ = Clock::now();
    next_warning_ = first_warning(timeout);
  }
}

void Roll::on_gone(std::uint32_t rank) {
  if (failure_) return;
  const auto number = static_cast<int>(rank);
  on_error(Error(ErrorCode::kPeerLost,
                 describe_rank(number, cards_.at(number)) + " has died or given up", {number}));
}

void Roll::on_error(const Error& error) {
  if (failure_) return;
  failure_ = error;
  deadline_ = Clock::now();
  if (error.code() != ErrorCode::kTimeout) deadline_ += kLinger;
}

void Roll::watch_missing(Clock::time_point now) {
  if (now < std::min(deadline_, first_came_ + next_warning_)) return;
  std::vector<int> missing;
  for (int rank = 0; std::cmp_less(rank, first_->size); ++rank) {
    if (!cards_.contains(rank)) missing.push_back(rank);
  }
  const std::string names = describe_ranks(missing);
  if (now >= deadline_) {
    on_error(Error(ErrorCode::kTimeout, concat("timed out: ", names, " did not join"), missing));
    return;
  }
  log_warning(concat("a group's start-up is still waiting for ", names, " after ",
                     to_seconds(next_warning_), " s"));
  next_warning_ *= 2;
}

bool Roll::is_closed(Clock::time_point now) {
  if (failure_) return (first_ && entered_ >= most_ranks_) || now > deadline_;
  if (!first_) return false;
  if (cards_.size() == first_->size) return true;
  watch_missing(now);
  return failure_.has_value();
}

WireWriter Roll::answer() const {
  WireWriter body;
  body.put(std::uint32_t{failure_ ? 1U : 0U});
  if (failure_) {
    body.put_error(*failure_);
  } else {
    for (const auto& [rank, card] : cards_) card.write(body);
  }
  return body;
}

std::vector<Card> read_roster(std::span<const std::byte> answer, std::size_t size) {
  WireReader reader(answer);
  if (reader.get<std::uint32_t>() != 0) throw reader.get_error(kMostRanks);
  std::vector<Card> cards(size);
  for (Card& card : cards) card = Card::read(reader);
  return cards;
}

}  // namespace accl::runtime
