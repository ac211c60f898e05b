#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "accl/communicator.h"
#include "base/error.h"
#include "base/numbers.h"
#include "plan/topology.h"
#include "runtime/core/peer_info.h"

namespace accl::runtime {

struct Departure {
  Clock::time_point time;
  std::string loss;  // Empty if the rank left in good order.

  std::string what() const { return loss.empty() ? "has closed the group" : loss; }
};

// Who is in a group, and where. Once the ranks are assigned, any thread may read all but the
// departures.
class Membership {
 public:
  Membership(std::uint64_t id, Config config) : id_(id), config_(std::move(config)) {}

  std::uint64_t id() const { return id_; }
  const Config& config() const { return config_; }

  void assign(int rank, std::vector<PeerInfo> infos);
  // Until then the size is zero.
  bool is_assigned() const { return topology_.has_value(); }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(infos_.size()); }
  const plan::Topology& topology() const { return *topology_; }
  const PeerInfo& info(int rank) const { return infos_[rank]; }
  const PeerInfo& own_info() const { return infos_[rank_]; }
  std::optional<int> rank_of(transport::PeerId worker) const;
  // Of the workers that are in this group.
  std::vector<int> ranks_of(std::span<const transport::PeerId> workers) const;
  std::span<const int> local_ranks() const { return local_ranks_; }
  int local_index() const { return topology_->local_index(rank_); }
  bool is_local(int rank) const { return topology_->host_of(rank) == topology_->host_of(rank_); }
  bool is_in_process(int rank) const { return infos_[rank].process == own_info().process; }

  // Returns whether that is news.
  bool note_departure(int rank, const std::string& loss);
  const std::map<int, Departure>& departures() const { return departures_; }
  bool has_departed(int rank) const { return departures_.contains(rank); }

  // Messages name ranks by these. Before the ranks are assigned, a rank stands for itself.
  std::span<const int> global_ranks() const { return global_ranks_; }
  int global_rank(int rank) const {
    return rank >= 0 && rank < size() ? global_ranks_[rank] : rank;
  }
  int global_rank() const { return global_rank(rank_); }
  // As "rank 3 (host b, pid 911)".
  std::string describe(int rank) const { return describe_rank(global_rank(rank), infos_[rank]); }
  // As "rank 3", and "ranks 0-2".
  std::string name(int rank) const { return concat("rank ", global_rank(rank)); }
  std::string name(std::span<const int> ranks) const {
    return describe_ranks(renumbered(ranks, global_ranks_));
  }
  // As 'all_reduce #4 in group "dp"'.
  std::string place(std::string_view what) const;
  // The error for all ranks, when `what` could not be done on this one.
  Error own_failure(std::string_view what, const Error& cause) const;

 private:
  std::uint64_t id_;
  Config config_;
  int rank_ = 0;
  std::vector<PeerInfo> infos_;
  std::vector<int> global_ranks_;
  std::unordered_map<transport::PeerId, int> ranks_;
  std::optional<plan::Topology> topology_;
  std::span<const int> local_ranks_;
  std::map<int, Departure> departures_;
};

}  // namespace accl::runtime
