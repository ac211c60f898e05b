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
#include "runtime/monitor/record.h"
#include "runtime/monitor/report.h"
#include "runtime/monitor/trace_file.h"
#include "transport/link.h"

namespace accl::runtime {

class Endpoint;
class Group;

// What an endpoint's journals share: the record, the trace and the dumps. But for its first block
// of methods, only the driver uses it. It never throws for the sake of a file.
class Monitor {
 public:
  explicit Monitor(Endpoint& endpoint);
  // Lets stats() and dump() find the endpoint, for as long as it lasts.
  static void enlist(const std::shared_ptr<Endpoint>& endpoint);
  static std::vector<std::shared_ptr<Endpoint>> enlisted();
  std::uint32_t next_serial() { return ++serials_; }
  CallRecord& record() { return record_; }

  // Returns each rank's number in the job, which is taken to be the first of the largest groups.
  std::vector<int> meet(const Group& group);
  // Null unless a trace is being written.
  TraceFile* trace() const { return trace_.get(); }

  void tick(Clock::time_point now);
  // Calls `deliver` once every group has its verdict.
  void ask(std::string_view reason, std::function<void(const Dump&)> deliver);
  // For another rank's dump.
  void write_soon() { is_file_due_ = !dump_folder_.empty(); }
  void report_failure(const Group& group);
  // Brings the ledger up to date, and adds the present to `stats`.
  void post(Stats& stats);
  // Since it was last asked for, in any group.
  transport::Traffic new_traffic(transport::PeerId peer);

 private:
  Report report(std::string_view reason) const;
  std::filesystem::path file_in(const std::filesystem::path& folder, std::string_view kind) const;
  std::string write(Report& report);
  void answer();

  Endpoint& endpoint_;
  std::atomic<std::uint32_t> serials_{0};
  std::uint32_t number_;  // Among the process's endpoints.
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
