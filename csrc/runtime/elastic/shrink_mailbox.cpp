#include "runtime/elastic/shrink_mailbox.h"

#include <algorithm>
#include <array>
#include <utility>

namespace accl::runtime {
namespace {

// A decision holds every rank's PeerInfo, so notes go in pieces.
constexpr std::size_t kPieceBytes = transport::kMostNoteBytes - sizeof(std::uint32_t);
constexpr std::size_t kMostPostBytes = 64 * kMiB;

void write_proposal(WireWriter& writer, const Proposal& proposal) {
  writer.put(static_cast<std::uint8_t>(proposal.exact))
      .put_ranks(proposal.excluded)
      .put(proposal.number);
}

Proposal read_proposal(WireReader& reader, int size) {
  return {reader.get<std::uint8_t>() != 0, reader.get_ranks(size), reader.get<std::uint32_t>()};
}

bool is_same_request(const Proposal& one, const Proposal& other) {
  return one.exact == other.exact && one.excluded == other.excluded;
}

}  // namespace

bool Proposal::excludes(int rank) const { return std::ranges::binary_search(excluded, rank); }

WireWriter ShrinkMailbox::start(Kind kind) {
  WireWriter writer;
  writer.put(static_cast<std::uint32_t>(kind));
  return writer;
}

void ShrinkMailbox::send(int rank, const WireWriter& note) {
  if (rank == members_.rank() || members_.has_departed(rank) || status_.is_closed) return;
  for (std::span<const std::byte> rest = note.bytes(); !rest.empty();) {
    const std::size_t bytes = std::min(rest.size(), kPieceBytes);
    const Note kind = bytes == rest.size() ? Note::kShrinkLastPiece : Note::kShrinkPiece;
    control_.send_note(rank, start_note(kind).append(rest.first(bytes)));
    rest = rest.subspan(bytes);
  }
}

void ShrinkMailbox::tick(Clock::time_point now) {
  // After this process was stopped, old news arrives for as long again.
  for (const auto& [rank, departure] : members_.departures()) {
    witnessed_.try_emplace(
        rank, members_.is_local(rank) && now - control_.woke() > ControlPlane::kStopGap);
  }
  if (on_tick) on_tick();
}

bool ShrinkMailbox::saw_it_go(int rank) const {
  const auto found = witnessed_.find(rank);
  return found != witnessed_.end() && found->second;
}

Proposal ShrinkMailbox::open(Proposal proposal) {
  if (proposal_) fail(ErrorCode::kInvalidArgument, "another thread is already shrinking the group");
  for (const Decision& earlier : decisions_) {
    if (is_same_request(earlier.proposal, proposal)) proposal.number = earlier.proposal.number + 1;
  }
  proposal_ = proposal;
  return proposal;
}

void ShrinkMailbox::close() {
  proposal_.reset();
  aborted_.reset();
  bid_.reset();
  heard_.clear();
  offers_.clear();
  on_tick = nullptr;
}

void ShrinkMailbox::abort(const Error& error) {
  if (proposal_) aborted_ = error;
}

void ShrinkMailbox::send_bid(int rank, Kind kind) {
  WireWriter note = start(kind);
  note.put(static_cast<std::uint8_t>(bid_.has_value()));
  if (bid_) {
    write_proposal(note, bid_->proposal);
    bid_->info.write(note.put(bid_->ballot));
    note.put_ranks(bid_->unreachable);
  }
  send(rank, note);
}

void ShrinkMailbox::ask(int rank, Clock::time_point now) {
  if (control_.expect_answer(rank, now)) send_bid(rank, Kind::kAsk);
}

void ShrinkMailbox::tell(std::span<const int> ranks, const Decision& decision) {
  WireWriter note = start(Kind::kDecision);
  write_proposal(note, decision.proposal);
  note.put(decision.ballot).put_ranks(decision.members);
  for (const PeerInfo& info : decision.infos) info.write(note);
  for (const int rank : ranks) send(rank, note);
}

void ShrinkMailbox::refuse(int rank, const Proposal& proposal, const Error& error) {
  WireWriter note = start(Kind::kRefusal);
  write_proposal(note, proposal);
  send(rank, note.put_error(error));
}

void ShrinkMailbox::tell_left_out(int rank) {
  send(rank, start(Kind::kLeftOut).put_ranks(decisions_.back().members));
}

void ShrinkMailbox::adopt(const Decision& decision, bool as_leader) {
  std::erase_if(decisions_, [&](const Decision& earlier) {
    return is_same_request(earlier.proposal, decision.proposal);
  });
  decisions_.push_back(decision);
  bid_.reset();
  for (int rank = 0; status_.failed() && rank < members_.size(); ++rank) {
    if (std::ranges::binary_search(decision.members, rank)) continue;
    dropped_.insert(rank);
    control_.messenger().abandon(members_.info(rank).worker);
    // Over every link that will later tell it that we have gone, so that it hears this first.
    if (as_leader || control_.is_connected(rank)) tell_left_out(rank);
  }
}

void ShrinkMailbox::answer(int from, const std::optional<Bid>& theirs) {
  if (dropped_.contains(from)) tell_left_out(from);
  for (const Decision& decision : decisions_) {
    if (theirs && theirs->proposal == decision.proposal) tell(std::array{from}, decision);
  }
  send_bid(from, Kind::kAnswer);
}

void ShrinkMailbox::on_piece(int from, std::span<const std::byte> piece, bool is_last) {
  std::vector<std::byte>& whole = pieces_[from];
  if (whole.size() > kMostPostBytes) fail(ErrorCode::kMismatch, "a peer sent an endless note");
  whole.insert(whole.end(), piece.begin(), piece.end());
  if (!is_last) return;
  const auto taken = pieces_.extract(from);
  WireReader reader(taken.mapped());
  news_ = true;
  status_.engine().notify();
  read(from, reader);
}

void ShrinkMailbox::read(int from, WireReader& reader) {
  const int size = members_.size();
  Heard unheeded;
  Heard& heard = proposal_ ? heard_[from] : unheeded;
  heard.answered = Clock::now();
  const auto kind = static_cast<Kind>(reader.get_below(static_cast<int>(Kind::kLeftOut) + 1));
  switch (kind) {
    case Kind::kAsk:
    case Kind::kAnswer:
      heard.bid.reset();
      if (reader.get<std::uint8_t>() != 0) {
        heard.bid = Bid{read_proposal(reader, size), reader.get<std::uint32_t>(),
                        PeerInfo::read(reader), reader.get_ranks(size)};
      }
      if (kind == Kind::kAsk) answer(from, heard.bid);
      break;
    case Kind::kDecision: {
      Decision decision{read_proposal(reader, size), reader.get<std::uint32_t>(),
                        reader.get_ranks(size)};
      if (decision.proposal != proposal_) break;
      decision.infos.resize(decision.members.size());
      for (PeerInfo& info : decision.infos) info = PeerInfo::read(reader);
      heard.decided = decision.ballot;
      offers_.try_emplace(*heard.decided, std::move(decision));
      break;
    }
    case Kind::kRefusal:
      if (read_proposal(reader, size) == proposal_) heard.refusal = reader.get_error(size);
      break;
    case Kind::kLeftOut:
      left_out_ = Error(ErrorCode::kAborted,
                        concat(members_.describe(members_.rank()), " was left out when ",
                               members_.name(reader.get_ranks(size)), " shrank group \"",
                               members_.config().name, "\"; it must not go on by itself"),
                        {members_.rank()});
      throw *left_out_;
  }
}

}  // namespace accl::runtime
