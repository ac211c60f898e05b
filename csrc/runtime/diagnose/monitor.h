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
#include "runtime/core/call_sites.h"
#include "runtime/core/membership.h"
#include "runtime/core/stall.h"
#include "runtime/diagnose/journal.h"
#include "runtime/diagnose/record.h"
#include "runtime/diagnose/report.h"
#include "runtime/diagnose/sigterm.h"
#include "runtime/diagnose/status_server.h"
#include "runtime/diagnose/trace_file.h"
#include "transport/core/messenger.h"

namespace accl::runtime {

class Watchdog;

// What a worker's flight recorders share: the record, its files and the dumps. But for its first
// block of methods, only the engine uses it. It never throws for the sake of a file.
class Monitor {
 public:
  Monitor(const PeerInfo& info, const transport::Messenger& messenger);

  std::uint32_t next_serial() { return ++serials_; }
  // For a call that this thread is making.
  CallOrigin next_origin() {
    return {current_call_site(), calls_made_.fetch_add(1, std::memory_order_relaxed)};
  }

  // The groups that are open.
  void add(Watchdog& group) { groups_.push_back(&group); }
  void remove(Watchdog& group);
  const std::vector<Watchdog*>& groups() const { return groups_; }

  CallRecord& record() { return record_; }

  // For a group that knows its ranks.
  void enter(const Membership& members);
  // This rank's global rank in the first of its largest groups so far, and that group's size.
  int job_rank() const { return job_rank_; }
  int job_size() const { return job_size_; }
  int highest_rank() const { return highest_rank_; }
  // Of those that are in an open group.
  std::vector<int> global_ranks_of(const Origins& workers) const;
  StatusServer& server() { return server_; }
  // Null unless a trace is being written.
  TraceFile* trace() const { return trace_.get(); }

  void tick(Clock::time_point now);
  // Calls `deliver` once every group has its verdict.
  void ask(std::string_view reason, std::function<void(const Dump&)> deliver);
  // For another rank's dump.
  void write_soon() { is_file_due_ = !dump_folder_.empty(); }
  void report_failure(const Membership& members, std::uint32_t serial);
  // A rank has died, and a launcher may be about to end this one.
  void on_loss() { prepare_last_words(Clock::now()); }
  // As JSON. The brief one is a line, with only the last few calls.
  std::string whole_record();
  std::string brief_record();
  // Brings the stats table up to date, and adds the present to `stats`.
  void post(Stats& stats);
  // Since it was last asked for, in any group.
  transport::Traffic new_traffic(transport::PeerId peer);

 private:
  // Leaves out the first `skipped` calls that have ever ended.
  Report report(std::string_view reason, std::uint64_t skipped = 0) const;
  Stats totals();
  std::filesystem::path file_in(const std::filesystem::path& folder, std::string_view ending) const;
  std::string write(Report& report);
  void answer();
  bool speaks_for(const Membership& members) const;
  void prepare_last_words(Clock::time_point now);
  void update_journal(Clock::time_point now);

  const PeerInfo& info_;
  const transport::Messenger& messenger_;
  std::vector<Watchdog*> groups_;
  std::atomic<std::uint32_t> serials_{0};
  std::atomic<std::uint32_t> calls_made_{0};
  std::uint32_t number_;  // Among the process's workers.
  int job_rank_ = 0;
  int job_size_ = 0;
  int highest_rank_ = 0;  // Of the global ranks in any group.
  std::unordered_map<transport::PeerId, transport::Traffic> posted_traffic_;

  std::filesystem::path dump_folder_;
  std::filesystem::path trace_folder_;
  std::unique_ptr<TraceFile> trace_;
  std::unique_ptr<Journal> journal_;
  std::uint64_t journaled_ = 0;  // Calls.
  Clock::time_point journaled_at_;

  bool watches_sigterm_;
  LastWords last_words_;  // After the journal, whose file it refers to.
  StatusServer server_{*this};

  std::uint32_t signals_seen_;
  std::string_view reason_;
  std::vector<std::function<void(const Dump&)>> askers_;
  bool is_file_due_ = false;
  Clock::time_point written_;
  std::optional<Clock::time_point> last_failure_;

  CallRecord record_;
};

}  // namespace accl::runtime
