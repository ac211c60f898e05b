#include "transport/rdma/negotiation.h"

#include <algorithm>
#include <utility>

namespace accl::transport::rdma {
namespace {

constexpr int kMostAttempts = 4;

std::string describe(std::span<const Rail> rails) {
  std::string text;
  for (const Rail& rail : rails) {
    text += concat(text.empty() ? "" : ", ", rail.describe(),
                   rail.fault.empty() ? "" : ", which " + rail.fault);
  }
  return text;
}

}  // namespace

void Negotiation::on_signal(Signal signal, std::uint32_t number,
                            std::span<const std::byte> payload) {
  if (!connector_.has_met() || peer_has_switched_ || is_over_ != leads_) {
    fail(ErrorCode::kPeerLost, "it sent an RDMA signal out of turn");
  }
  peer_has_switched_ = signal == Signal::kChosen;
  if (leads_) return;
  is_over_ = true;
  WireReader reader(payload);
  Outcome outcome{connector_.take_notes(number)};
  if (signal == Signal::kGivenUp) {
    outcome_ = {.failure = reader.get_text()};
    return;
  }
  outcome.rails.resize(reader.get_below(Rail::kMost));
  for (Pairing& pairing : outcome.rails) {
    const auto theirs = reader.get<Pairing>();
    pairing = {theirs.theirs, theirs.own};
  }
  const bool is_sound =
      std::ranges::all_of(outcome.rails, [&](Pairing one) { return connector_.may_use(one); });
  if (!outcome.notes || outcome.rails.empty() || !is_sound) {
    fail(ErrorCode::kPeerLost, "it chose an RDMA connection that does not exist");
  }
  if (!outcome.notes->is_by_cm()) connector_.avoid_cm();
  outcome_ = std::move(outcome);
}

void Negotiation::give_up() {
  if (connector_.must_encrypt()) {
    failures_ =
        "an address of the link is not private, so it must be encrypted, which RDMA cannot; "
        "ACCL_ENCRYPT=0 on both ends allows RDMA, in the clear";
  } else if (attempts_ == 0) {
    failures_ = concat("no device of one end can reach the other's: one has ",
                       describe(connector_.own_rails()), "; the other has ",
                       describe(connector_.their_rails()));
  }
  outcome_ = {.failure = failures_.substr(0, 4 * kKiB)};
  connector_.signal(Signal::kGivenUp, 0, WireWriter().put_text(outcome_->failure).bytes());
  is_over_ = true;
}

bool Negotiation::progress() {
  if (!leads_ || is_over_ || !connector_.has_met()) return false;
  if (!untried_) untried_ = plan_pairings(connector_.own_rails(), connector_.their_rails());
  if (!attempt_) {
    if (untried_->empty() || attempts_ == kMostAttempts || connector_.must_encrypt()) {
      give_up();
      return true;
    }
    attempt_ = connector_.call(untried_->front(), Opening::kNotes);
    ++attempts_;
  }
  const bool moved = attempt_->progress();
  if (attempt_->failed()) {
    failures_ += concat(failures_.empty() ? "" : "; ", attempt_->failure());
    // A RoCE fabric that was proved with NCCL has never had to carry rdma_cm's packets.
    if (attempt_->is_by_cm() && attempt_->fabric() == Fabric::kRoce) {
      connector_.avoid_cm();
    } else {
      untried_->erase(untried_->begin());
    }
    attempt_.reset();
    return true;
  }
  if (!attempt_->was_ready()) return moved;
  outcome_ = {std::move(attempt_),
              parallel_pairings(connector_.own_rails(), connector_.their_rails(), *untried_)};
  is_over_ = true;
  return true;
}

std::optional<Negotiation::Outcome> Negotiation::take_outcome() {
  if (outcome_ && outcome_->notes) {
    WireWriter choice;
    choice.put(static_cast<std::uint32_t>(outcome_->rails.size()));
    for (const Pairing pairing : outcome_->rails) choice.put(pairing);
    connector_.signal(Signal::kChosen, outcome_->notes->opening().number, choice.bytes());
  }
  return std::exchange(outcome_, {});
}

}  // namespace accl::transport::rdma
