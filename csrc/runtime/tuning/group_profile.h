#pragma once

#include <memory>
#include <string>
#include <vector>

#include "accl/tuning.h"
#include "runtime/core/membership.h"

namespace accl::runtime {

// The profile that a group uses. Rank 0 reads it, and it reaches the others in that rank's
// PeerInfo.
class GroupProfile {
 public:
  // What a new group's rank 0 hands round: a valid profile, or nothing. While this thread is in a
  // group that another rank led, it is the one from there, so that a job's groups share one file.
  static std::string offer();

  // For a group that has formed.
  explicit GroupProfile(const Membership& members);

  const std::vector<Rule>& host_rules() const { return host_rules_; }
  // The same on all ranks.
  bool may_have_device_rules() const { return !device_clusters_.empty(); }
  std::vector<Rule> device_rules(const ClusterShape& shape) const;

 private:
  struct Job;
  static std::weak_ptr<const Job>& job_of_this_thread();
  void report_foreign(const ClusterShape& shape) const;

  std::shared_ptr<const Job> job_;
  bool warns_ = false;
  std::vector<Rule> host_rules_;
  std::vector<Profile::Cluster> device_clusters_;  // Those that differ in their GPUs alone.
};

}  // namespace accl::runtime
