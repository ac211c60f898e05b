#include "runtime/shrink/postbox.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"

namespace accl::runtime {
namespace {

// A decision holds every rank's card, so notes go in pieces. Each starts with one of these words.
constexpr std::uint32_t kLastPiece = 0x80000000;
constexpr std::uint32_t kMorePieces = kLastPiece + 1;
constexpr std::size_t kPieceBytes = transport::kMostNoteBytes - sizeof kLastPiece;
constexpr std::size_t kMostPostBytes = 64 * kMiB;
// Ticks this far apart mean that the process was stopped, and old news arrives for as long again.
constexpr auto kStopGap = std::chrono::seconds(1);

void write_motion(WireWriter& writer, const Motion& motion) {
  writer.put(static_cast<std::uint8_t>(motion.exact)).put_ranks(motion.excluded).put(motion.number);
}

Motion read_motion(WireReader& reader, int size) {
  return {reader.get<std::uint8_t>() != 0, reader.get_ranks(size), reader.get<std::uint32_t>()};
}

bool is_same_request(const Motion& one, const Motion& other) {
  return one.exact == other.exact && one.excluded == other.excluded;
}

}  // namespace

bool Motion::excludes(int rank) const { return std::ranges::binary_search(excluded, rank); }

bool Postbox::takes(std::span<const std::byte> note) {
  return note.size() >= sizeof kLastPiece && WireReader(note).get<std::uint32_t>() >= kLastPiece;
}

WireWriter Postbox::start(Note kind) {
  WireWriter writer;
  writer.put(static_cast<std::uint32_t>(kind));
  return writer;
}

void Postbox::send(int rank, const WireWriter& note) {
  if (rank == group_.rank() || group_.has_departed(rank) || group_.closed()) return;
  for (std::span<const std::byte> rest = note.bytes(); !rest.empty();) {
    const std::size_t bytes = std::min(rest.size(), kPieceBytes);
    WireWriter piece;
    piece.put(bytes == rest.size() ? kLastPiece : kMorePieces).append(rest.first(bytes));
    group_.send_note(rank, piece);
    rest = rest.subspan(bytes);
  }
}

void Postbox::tick(Clock::time_point now) {
  if (now - std::exchange(last_tick_, now) > kStopGap) {
    woke_ = now;
    for (auto& [rank, heard] : heard_) heard.unanswered_since.reset();
  }
  for (const auto& [rank, departure] : group_.departures()) {
    witnessed_.try_emplace(rank, group_.is_local(rank) && now - woke_ > kStopGap);
  }
  if (on_tick) on_tick();
}

bool Postbox::saw_it_go(int rank) const {
  const auto found = witnessed_.find(rank);
  return found != witnessed_.end() && found->second;
}

Motion Postbox::open(Motion motion) {
  if (motion_) fail(ErrorCode::kInvalidArgument, "another thread is already shrinking the group");
  for (const Decision& earlier : decisions_) {
    if (is_same_request(earlier.motion, motion)) motion.number = earlier.motion.number + 1;
  }
  motion_ = motion;
  return motion;
}

void Postbox::close() {
  motion_.reset();
  aborted_.reset();
  bid_.reset();
  heard_.clear();
  offers_.clear();
  on_tick = nullptr;
}

void Postbox::abort(const Error& error) {
  if (motion_) aborted_ = error;
}

void Postbox::send_bid(int rank, Note kind) {
  WireWriter note = start(kind);
  note.put(static_cast<std::uint8_t>(bid_.has_value()));
  if (bid_) {
    write_motion(note, bid_->motion);
    bid_->card.write(note.put(bid_->ballot));
    note.put_ranks(bid_->unreachable);
  }
  send(rank, note);
}

void Postbox::ask(int rank, Clock::time_point now) {
  // Notes are not lost, so asking a silent rank again would only fill its buffers.
  if (Heard& heard = heard_[rank]; !heard.unanswered_since) {
    heard.unanswered_since = now;
    send_bid(rank, Note::kAsk);
  }
}

void Postbox::tell(std::span<const int> ranks, const Decision& decision) {
  WireWriter note = start(Note::kDecision);
  write_motion(note, decision.motion);
  note.put(decision.ballot).put_ranks(decision.members);
  for (const Card& card : decision.cards) card.write(note);
  for (const int rank : ranks) send(rank, note);
}

void Postbox::refuse(int rank, const Motion& motion, const Error& error) {
  WireWriter note = start(Note::kRefusal);
  write_motion(note, motion);
  send(rank, note.put_error(error));
}

void Postbox::tell_left_out(int rank) {
  send(rank, start(Note::kLeftOut).put_ranks(decisions_.back().members));
}

void Postbox::adopt(const Decision& decision, bool as_leader) {
  std::erase_if(decisions_, [&](const Decision& earlier) {
    return is_same_request(earlier.motion, decision.motion);
  });
  decisions_.push_back(decision);
  bid_.reset();
  for (int rank = 0; group_.failed() && rank < group_.size(); ++rank) {
    if (std::ranges::binary_search(decision.members, rank)) continue;
    dropped_.insert(rank);
    group_.messenger().abandon(group_.card(rank).endpoint);
    // Over every link that will later tell it that we have gone, so that it hears this first.
    if (as_leader || group_.messenger().knows(group_.card(rank).endpoint)) tell_left_out(rank);
  }
}

void Postbox::answer(int from, const std::optional<Bid>& theirs) {
  if (dropped_.contains(from)) tell_left_out(from);
  for (const Decision& decision : decisions_) {
    if (theirs && theirs->motion == decision.motion) tell(std::array{from}, decision);
  }
  send_bid(from, Note::kAnswer);
}

void Postbox::on_note(int from, std::span<const std::byte> note) {
  std::vector<std::byte>& whole = pieces_[from];
  if (whole.size() > kMostPostBytes) fail(ErrorCode::kMismatch, "a peer sent an endless note");
  whole.insert(whole.end(), note.begin() + sizeof kLastPiece, note.end());
  if (WireReader(note).get<std::uint32_t>() != kLastPiece) return;
  const auto taken = pieces_.extract(from);
  WireReader reader(taken.mapped());
  news_ = true;
  group_.endpoint().engine().notify();
  read(from, reader);
}

void Postbox::read(int from, WireReader& reader) {
  const int size = group_.size();
  Heard unheeded;
  Heard& heard = motion_ ? heard_[from] : unheeded;
  heard.answered = Clock::now();
  heard.unanswered_since.reset();
  const auto kind = static_cast<Note>(reader.get_below(static_cast<int>(Note::kLeftOut) + 1));
  switch (kind) {
    case Note::kAsk:
    case Note::kAnswer:
      heard.bid.reset();
      if (reader.get<std::uint8_t>() != 0) {
        heard.bid = Bid{read_motion(reader, size), reader.get<std::uint32_t>(), Card::read(reader),
                        reader.get_ranks(size)};
      }
      if (kind == Note::kAsk) answer(from, heard.bid);
      break;
    case Note::kDecision: {
      Decision decision{read_motion(reader, size), reader.get<std::uint32_t>(),
                        reader.get_ranks(size)};
      if (decision.motion != motion_) break;
      decision.cards.resize(decision.members.size());
      for (Card& card : decision.cards) card = Card::read(reader);
      heard.decided = decision.ballot;
      offers_.try_emplace(*heard.decided, std::move(decision));
      break;
    }
    case Note::kRefusal:
      if (read_motion(reader, size) == motion_) heard.refusal = reader.get_error(size);
      break;
    case Note::kLeftOut:
      left_out_ = Error(ErrorCode::kAborted,
                        concat(group_.describe(group_.rank()), " was left out when ",
                               describe_ranks(reader.get_ranks(size)), " shrank group \"",
                               group_.config().name, "\"; it must not go on by itself"),
                        {group_.rank()});
      throw *left_out_;
  }
}

}  // namespace accl::runtime
