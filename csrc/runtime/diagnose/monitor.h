#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "accl/monitor.h"
#include "runtime/core/membership.h"
#include "runtime/diagnose/record.h"
#include "runtime/diagnose/report.h"
#include "runtime/diagnose/trace_file.h"
#include "transport/core/messenger.h"

namespace accl::runtime {

class Watchdog;

// What a worker's flight recorders share: the record, the trace and the dumps. But for its first
// block of methods, only the engine uses it. It never throws for the sake of a file.
class Monitor {
 public:
  Monitor(const PeerInfo& info, const transport::Messenger& messenger);

  std::uint32_t next_serial() { return ++serials_; }
  // The groups that are open.
  void add(Watchdog& group) { groups_.push_back(&group); }
  void remove(Watchdog& group) { std::erase(groups_, &group); }
  const std::vector<Watchdog*>& groups() const { return groups_; }

  CallRecord& record() { return record_; }

  // Returns each rank's number in the job, which is taken to be the first of the largest groups.
  std::vector<int> enter(const Membership& members);
  // Null unless a trace is being written.
  TraceFile* trace() const { return trace_.get(); }

  void tick(Clock::time_point now);
  // Calls `deliver` once every group has its verdict.
  void ask(std::string_view reason, std::function<void(const Dump&)> deliver);
  // For another rank's dump.
  void write_soon() { is_file_due_ = !dump_folder_.empty(); }
  void report_failure(const Membership& members, std::uint32_t serial);
  // Brings the stats table up to date, and adds the present to `stats`.
  void post(Stats& stats);
  // Since it was last asked for, in any group.
  transport::Traffic new_traffic(transport::PeerId peer);

 private:
  Report report(std::string_view reason) const;
  std::filesystem::path file_in(const std::filesystem::path& folder, std::string_view kind) const;
  std::string write(Report& report);
  void answer();

  const PeerInfo& info_;
  const transport::Messenger& messenger_;
  std::vector<Watchdog*> groups_;
  std::atomic<std::uint32_t> serials_{0};
  std::uint32_t number_;  // Among the process's workers.
  int job_rank_ = 0;
  std::unordered_map<transport::PeerId, int> job_ranks_;
  std::unordered_map<transport::PeerId, transport::Traffic> posted_traffic_;

  std::filesystem::path dump_folder_;
  std::filesystem::path trace_folder_;
  std::unique_ptr<TraceFile> trace_;

  std::uint32_t signals_seen_;
  std::string_view reason_;
  std::vector<std::function<void(const Dump&)>> askers_;
  bool is_file_due_ = false;
  Clock::time_point written_;
  std::optional<Clock::time_point> last_failure_;

  CallRecord record_;
};

}  // namespace accl::runtime
