// The part of Group that connects it to the ranks on its host, and shares their board.

#include <algorithm>
#include <cerrno>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/journal.h"

namespace accl::runtime {

void Group::form(int rank, std::vector<Card> cards, std::shared_ptr<Completion> formed) {
  if (failed_) {
    formed->finish(*this, error_);
    return;
  }
  rank_ = rank;
  cards_ = std::move(cards);
  std::vector<std::uint64_t> hosts;
  for (const Card& card : cards_) {
    ranks_.emplace(card.endpoint, static_cast<int>(hosts.size()));
    hosts.push_back(card.host);
    const Card& own = cards_[rank];
    has_hidden_neighbour_ |=
        card.machine == own.machine && card.host != own.host && card.process != own.process;
  }
  topology_.emplace(hosts);
  local_ranks_ = topology_->ranks_beside(rank);
  neighbours_.resize(local_ranks_.size());
  formed_ = std::move(formed);
  forming_since_ = Clock::now();
  journal_->open();
  for (const std::function<void()>& news : std::exchange(early_news_, {})) news();
}

bool Group::advance_forming() {
  const auto blame = [&](ErrorCode code, int rank, const std::string& what) {
    if (reported_) throw *reported_;  // The first to fall has said why.
    fail_for({rank}, code, place("start-up"), ": ", describe(rank), " ", what);
  };
  const auto blame_self = [&](const Error& error) {
    release_reserved_descriptors();
    throw own_failure("start-up", error);
  };
  transport::ShmTransport& shm = endpoint_.shm();
  for (int rank = 0; topology_->host_count() > 1 && rank < size(); ++rank) {
    const transport::Contact& contact = cards_[rank].contact;
    if (endpoint_.network().requires_rdma() && !contact.no_rdma.empty()) {
      blame(ErrorCode::kSystem, rank, contact.no_rdma + "; ACCL_TRANSPORT=rdma forbids TCP");
    }
  }
  std::optional<int> awaited;
  for (std::size_t local = 0; local < local_ranks_.size(); ++local) {
    const int rank = local_ranks_[local];
    if (rank == rank_ || neighbours_[local]) continue;
    if (has_departed(rank) ? departures_.at(rank).loss.empty()
                           : messenger().knows(cards_[rank].endpoint)) {
      neighbours_[local] = shm.parted(cards_[rank].endpoint);
      if (neighbours_[local]) continue;
    }
    try {
      neighbours_[local] =
          shm.connect(cards_[rank].endpoint, cards_[rank].secret, local_ranks_.size());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kPeerLost) blame_self(error);
      blame(ErrorCode::kPeerLost, rank, error.what());
    }
    if (!neighbours_[local]) awaited = rank;
  }

  if (!awaited && !board_) {
    try {
      std::optional<Fd> memory =
          local_index() == 0
              ? create_shared_memory("accl-board", Board::bytes_for(local_ranks_.size()))
              : shm.take(id_);
      if (memory && !*memory) fail_errno("receive the group's shared memory", EMFILE);
      if (memory) {
        board_memory_ = std::move(*memory);
        board_.emplace(board_memory_, local_ranks_.size());
      }
    } catch (const Error& error) {
      blame_self(error);
    }
    if (!board_) awaited = local_ranks_.front();
  }
  while (!awaited && local_index() == 0 && boards_given_ < neighbours_.size()) {
    if (transport::ShmTransport::give(*neighbours_[boards_given_], id_, board_memory_)) {
      ++boards_given_;
    } else {
      awaited = local_ranks_[boards_given_];
    }
  }

  if (!awaited) {
    board_memory_ = {};
    std::exchange(formed_, nullptr)->finish(*this);
    return true;
  }
  // The board may still be in the socket of a rank that has closed the group in good order.
  if (const auto gone = departures_.find(*awaited);
      gone != departures_.end() && Clock::now() - gone->second.time > 2 * Engine::kTick) {
    blame(ErrorCode::kPeerLost, *awaited, gone->second.what());
  }
  if (Clock::now() - forming_since_ > config_.timeout) {
    blame(ErrorCode::kTimeout, *awaited, "did not share its memory in time");
  }
  return false;
}

}  // namespace accl::runtime
