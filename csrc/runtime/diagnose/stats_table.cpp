#include "runtime/diagnose/stats_table.h"

#include <ranges>

#include "base/per_process.h"

namespace accl::runtime {

StatsTable& StatsTable::of_process() { return per_process<StatsTable>(); }

std::string StatsTable::enter(const std::string& group, int rank, int size) {
  const std::scoped_lock lock(mutex_);
  if (size > size_) {
    size_ = size;
    rank_ = rank;
  }
  if (groups_.size() < kMostCountedGroups) groups_.insert(group);
  return groups_.contains(group) ? group : kOtherGroups;
}

void StatsTable::post(const CallStats& calls) {
  const std::scoped_lock lock(mutex_);
  const auto [row, is_new] =
      calls_.try_emplace({calls.group, calls.operation, calls.on_device}, calls);
  if (is_new) return;
  CallStats& sum = row->second;
  sum.calls += calls.calls;
  sum.bytes += calls.bytes;
  sum.seconds += calls.seconds;
  sum.failures += calls.failures;
  for (std::size_t bucket = 0; bucket < kLatencyBuckets; ++bucket) {
    sum.latency[bucket] += calls.latency[bucket];
  }
}

void StatsTable::post(const PeerStats& peer) {
  const std::scoped_lock lock(mutex_);
  const auto [row, is_new] = peers_.try_emplace({peer.rank, peer.host}, peer);
  if (is_new) return;
  PeerStats& sum = row->second;
  sum.collective_wait_seconds += peer.collective_wait_seconds;
  sum.transfer_wait_seconds += peer.transfer_wait_seconds;
  sum.sent_bytes += peer.sent_bytes;
  sum.received_bytes += peer.received_bytes;
  sum.saved_bytes += peer.saved_bytes;
  sum.reconnects += peer.reconnects;
  sum.link_bytes += peer.link_bytes;
  sum.link_seconds += peer.link_seconds;
}

Stats StatsTable::totals() const {
  const std::scoped_lock lock(mutex_);
  Stats stats{.rank = rank_};
  for (const CallStats& row : std::views::values(calls_)) stats.calls.push_back(row);
  for (const PeerStats& row : std::views::values(peers_)) stats.peers.push_back(row);
  return stats;
}

}  // namespace accl::runtime
