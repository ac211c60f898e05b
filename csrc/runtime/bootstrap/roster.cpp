#include "runtime/bootstrap/roster.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/log.h"
#include "runtime/core/stall.h"

namespace accl::runtime {
namespace {

// After a failure, how long the session stays open so that ranks yet to come learn the cause.
constexpr auto kLinger = std::chrono::milliseconds(1500);

enum class AnswerKind : std::uint8_t { kRoster, kFailure, kTerms };

WireWriter start_answer(AnswerKind kind) {
  WireWriter body;
  body.put(static_cast<std::uint32_t>(kind));
  return body;
}

}  // namespace

Terms Terms::read(WireReader& reader) {
  return {reader.get<std::uint64_t>(), static_cast<transport::Reach>(reader.get_below(3))};
}

void Terms::write(WireWriter& writer) const {
  writer.put(group).put(static_cast<std::uint32_t>(reach));
}

std::string Roster::who(const Entry& entry) const {
  return describe_rank(shown_rank(global_ranks_, entry.rank), entry.info);
}

WireWriter Entry::write() const {
  WireWriter body;
  body.put_text(version)
      .put(rank)
      .put(size)
      .put(timeout_ms)
      .put_text(settings)
      .put(secret_checksum);
  info.write(body);
  ready_for.write(body);
  body.put(network).put_ranks(nearby).put(static_cast<std::uint32_t>(global_ranks.size()));
  body.append(std::as_bytes(std::span(global_ranks))).put(std::uint32_t{failure ? 1U : 0U});
  if (failure) body.put_error(*failure);
  return body;
}

// Throws the rank's own failure too.
void Roster::read_rest(WireReader& reader, Entry& entry, bool is_own) {
  entry.size = reader.get_below(kMostRanks + 1);
  entry.timeout_ms = reader.get<std::uint64_t>();
  entry.settings = reader.get_text();
  entry.secret_checksum = reader.get<std::uint32_t>();
  entry.info = PeerInfo::read(reader);
  entry.ready_for = Terms::read(reader);
  entry.network = reader.get<std::uint64_t>();
  entry.nearby = reader.get_ranks(static_cast<int>(entry.size));
  std::vector<int> listed(reader.get_below(kMostRanks + 1));
  for (int& rank : listed) rank = std::max(reader.get<int>(), 0);
  if (global_ranks_.empty()) global_ranks_ = std::move(listed);
  most_ranks_ = std::max<std::size_t>(most_ranks_, entry.size);
  if (reader.get<std::uint32_t>() == 0) return;

  const Error cause = reader.get_error(kMostRanks);
  if (!first_) first_ = entry;
  std::vector<int> blamed;
  if (entry.rank < entry.size) blamed.push_back(static_cast<int>(entry.rank));
  on_error(Error(cause.code(), concat(who(entry), " cannot start: ", cause.what()), blamed));
  // The rendezvous server ends with its own rank's wait, which only this once is worth prolonging.
  if (entry.rank == 0 || (is_own && entry.rank < entry.size)) {
    deadline_ = Clock::now() + std::chrono::milliseconds(
                                   std::min<std::uint64_t>(entry.timeout_ms, kDeclineTime.count()));
  }
}

std::optional<std::uint32_t> Roster::enter(std::span<const std::byte> record, bool is_own) {
  ++entered_;
  std::optional<std::uint32_t> rank;
  try {
    WireReader reader(record);
    Entry entry{reader.get_text(), reader.get<std::uint32_t>()};
    rank = entry.rank;
    if (first_ && entry.version != first_->version) {
      fail(ErrorCode::kMismatch, "rank ", shown_rank(global_ranks_, entry.rank), " runs ACCL ",
           entry.version, ", ", who(*first_), " runs ", first_->version);
    }
    read_rest(reader, entry, is_own);
    if (!failure_) enrol(entry);
  } catch (const Error& error) {
    on_error(error);
  }
  return rank;
}

void Roster::renew(std::uint32_t rank, std::span<const std::byte> record) {
  if (failure_ || !unready_.contains(static_cast<int>(rank))) return;
  try {
    WireReader reader(record);
    Entry entry{reader.get_text(), reader.get<std::uint32_t>()};
    entry.rank = rank;
    read_rest(reader, entry);
    entries_.at(static_cast<int>(rank)).info = entry.info;
    check_ready(entry);
  } catch (const Error& error) {
    on_error(error);
  }
}

void Roster::check_ready(const Entry& entry) {
  if (entry.ready_for.group == terms_.group && entry.ready_for.reach >= terms_.reach) {
    unready_.erase(static_cast<int>(entry.rank));
  } else {
    unready_.insert(static_cast<int>(entry.rank));
  }
}

void Roster::set_terms() {
  hosts_.resize(entries_.size());
  std::iota(hosts_.begin(), hosts_.end(), 0);
  const auto lowest = [&](int rank) {
    while (hosts_[rank] != rank) rank = hosts_[rank] = hosts_[hosts_[rank]];
    return rank;
  };
  for (const auto& [rank, entry] : entries_) {
    for (const int other : entry.nearby) {
      if (entries_.at(other).network != entry.network) continue;
      const int one = lowest(rank);
      const int another = lowest(other);
      hosts_[std::max(one, another)] = std::min(one, another);
    }
  }
  terms_.group =
      first_->ready_for.group != 0 ? first_->ready_for.group : Token::random().words[0] | 1U;
  for (const auto& [rank, entry] : entries_) {
    hosts_[rank] = lowest(rank);
    if (hosts_[rank] != 0) terms_.reach = transport::Reach::kNetwork;
    // A setting has split the host.
    if (entry.info.host != first_->info.host)
      terms_.reach = std::max(terms_.reach, transport::Reach::kLoopback);
  }
  for (const auto& [rank, entry] : entries_) check_ready(entry);
}

std::optional<WireWriter> Roster::terms_for(std::uint32_t rank) const {
  if (failure_ || !unready_.contains(static_cast<int>(rank))) return {};
  WireWriter body = start_answer(AnswerKind::kTerms);
  terms_.write(body);
  return body;
}

void Roster::enrol(const Entry& entry) {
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
  if (entry.secret_checksum != first_->secret_checksum) {
    const bool is_bare = entry.secret_checksum == 0;
    const bool have_both = !is_bare && first_->secret_checksum != 0;
    fail(ErrorCode::kMismatch, who(is_bare ? *first_ : entry),
         have_both ? " has another secret than " : " has a secret, unlike ",
         who(is_bare ? entry : *first_), "; give all ranks the same ACCL_SECRET");
  }
  if (entry.rank >= entry.size) fail(ErrorCode::kMismatch, who(entry), " is out of range");
  const auto [place, is_new] = entries_.emplace(entry.rank, entry);
  if (!is_new) {
    fail(ErrorCode::kMismatch, "rank ", shown_rank(global_ranks_, entry.rank),
         " was started twice: as ", who(entry), " and as ", who(place->second));
  }
  const std::chrono::milliseconds timeout(
      std::min<std::uint64_t>(entry.timeout_ms, std::uint64_t{1} << 39));
  deadline_ = std::min(deadline_, Clock::now() + timeout);
  if (entries_.size() == entry.size) set_terms();
  if (entries_.size() == 1) {
    first_came_ = Clock::now();
    next_warning_ = first_warning(timeout);
  }
}

void Roster::on_gone(std::uint32_t rank) {
  if (failure_) return;
  const auto number = static_cast<int>(rank);
  on_error(
      Error(ErrorCode::kPeerLost, who(entries_.at(number)) + " has died or given up", {number}));
}

void Roster::on_error(const Error& error) {
  if (failure_) return;
  failure_ = error;
  deadline_ = Clock::now();
  if (error.code() != ErrorCode::kTimeout) deadline_ += kLinger;
}

void Roster::watch_missing(Clock::time_point now) {
  if (now < std::min(deadline_, first_came_ + next_warning_)) return;
  std::vector<int> missing;
  for (int rank = 0; std::cmp_less(rank, first_->size); ++rank) {
    if (!entries_.contains(rank) || unready_.contains(rank)) missing.push_back(rank);
  }
  const std::string names = describe_ranks(
      global_ranks_.size() == first_->size ? renumbered(missing, global_ranks_) : missing);
  if (now >= deadline_) {
    on_error(
        Error(ErrorCode::kTimeout,
              concat("timed out: ", names, " did not join", refusal_.empty() ? "" : "; ", refusal_),
              missing));
    return;
  }
  log_warning(concat("a group's start-up is still waiting for ", names, " after ",
                     to_seconds(next_warning_), " s"));
  next_warning_ *= 2;
}

bool Roster::is_closed(Clock::time_point now) {
  if (failure_) return (first_ && entered_ >= most_ranks_) || now > deadline_;
  if (!first_) return false;
  if (entries_.size() == first_->size && unready_.empty()) return true;
  watch_missing(now);
  return failure_.has_value();
}

WireWriter Roster::answer() const {
  WireWriter body = start_answer(failure_ ? AnswerKind::kFailure : AnswerKind::kRoster);
  if (failure_) return body.put_error(*failure_);
  for (const auto& [rank, entry] : entries_) {
    PeerInfo info = entry.info;
    info.host = hash_of(info.host, hosts_[rank]);
    info.contact.has_seen_nat = has_seen_nat_;
    info.write(body);
  }
  return body;
}

std::optional<Terms> read_terms(std::span<const std::byte> answer) {
  WireReader reader(answer);
  if (reader.get<std::uint32_t>() != static_cast<std::uint32_t>(AnswerKind::kTerms)) return {};
  return Terms::read(reader);
}

std::vector<PeerInfo> read_roster(std::span<const std::byte> answer, std::size_t size) {
  WireReader reader(answer);
  if (reader.get<std::uint32_t>() != 0) throw reader.get_error(kMostRanks);
  std::vector<PeerInfo> infos(size);
  for (PeerInfo& info : infos) info = PeerInfo::read(reader);
  return infos;
}

}  // namespace accl::runtime
