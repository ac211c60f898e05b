#include "runtime/core/membership.h"

#include <set>
#include <utility>

namespace accl::runtime {

void Membership::assign(int rank, std::vector<PeerInfo> infos) {
  rank_ = rank;
  infos_ = std::move(infos);
  std::set<int> distinct;
  for (const PeerInfo& info : infos_) distinct.insert(info.global_rank);
  // As when threads of one process are ranks, and all have its number from the launcher.
  const bool clash = distinct.size() != infos_.size() || *distinct.begin() < 0;
  std::vector<std::uint64_t> hosts;
  for (PeerInfo& info : infos_) {
    if (clash) info.global_rank = static_cast<int>(hosts.size());
    global_ranks_.push_back(info.global_rank);
    ranks_.emplace(info.worker, static_cast<int>(hosts.size()));
    hosts.push_back(info.host);
  }
  local_ranks_ = topology_.emplace(hosts).ranks_beside(rank);
}

std::optional<int> Membership::rank_of(transport::PeerId worker) const {
  const auto found = ranks_.find(worker);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int> Membership::ranks_of(std::span<const transport::PeerId> workers) const {
  std::vector<int> ranks;
  for (const transport::PeerId worker : workers) {
    if (const auto found = rank_of(worker)) ranks.push_back(*found);
  }
  return ranks;
}

bool Membership::note_departure(int rank, const std::string& loss) {
  return departures_.try_emplace(rank, Departure{Clock::now(), loss}).second;
}

std::string Membership::place(std::string_view what) const {
  return concat(what, " in group \"", config_.name, "\"");
}

Error Membership::own_failure(std::string_view what, const Error& cause) const {
  return {cause.code(),
          concat(place(what), " failed on ", describe(rank_), ": ", cause.what()),
          {rank_}};
}

}  // namespace accl::runtime
