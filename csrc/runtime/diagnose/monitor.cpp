#include "runtime/diagnose/monitor.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "runtime/diagnose/dump_signal.h"
#include "runtime/diagnose/flight_recorder.h"
#include "runtime/diagnose/per_process.h"
#include "runtime/diagnose/stats_table.h"
#include "runtime/diagnose/watchdog.h"

namespace accl::runtime {
namespace {

namespace fs = std::filesystem;

// In a larger job, two ranks of a failed group print, so that the error can still be found.
constexpr std::size_t kAllPrintUpTo = 8;
// The groups of one rank tend to fail together.
constexpr auto kQuietAfterFailure = std::chrono::seconds(10);
// One dump asks in each of a rank's groups.
constexpr auto kBetweenFiles = std::chrono::milliseconds(250);

struct Monitors {
  std::atomic<std::uint32_t> count{0};
};

// Absolute, since the program may change its directory.
fs::path folder_setting(std::string_view name) {
  const std::string value = setting(name);
  std::error_code error;
  const fs::path folder = fs::absolute(value, error);
  return error ? fs::path(value) : folder;
}

bool is_at_an_end(const Membership& members) {
  const auto all_gone = [&](int first, int end) {
    while (first < end && members.has_departed(first)) ++first;
    return first >= end;
  };
  return all_gone(0, members.rank()) || all_gone(members.rank() + 1, members.size());
}

// One write, so that the lines of different ranks do not mix.
void print_dump(const Dump& dump) { (void)std::fputs(dump.text.c_str(), stderr); }

}  // namespace

Monitor::Monitor(const PeerInfo& info, const transport::Messenger& messenger)
    : info_(info),
      messenger_(messenger),
      number_(per_process<Monitors>().count++),
      dump_folder_(folder_setting("ACCL_DUMP_DIR")),
      trace_folder_(folder_setting("ACCL_TRACE_DIR")),
      signals_seen_(dump_signals_received()) {
  calibrate_ticks();
  listen_for_dump_signal();
}

std::vector<int> Monitor::enter(const Membership& members) {
  if (std::cmp_greater(members.size(), job_ranks_.size())) {
    job_ranks_.clear();
    for (int rank = 0; rank < members.size(); ++rank) job_ranks_[members.info(rank).worker] = rank;
    job_rank_ = members.rank();
  }
  if (!trace_folder_.empty()) {
    trace_ = TraceFile::open(file_in(std::exchange(trace_folder_, {}), "trace"), job_rank_, info_);
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < members.size(); ++rank) {
    const auto known = job_ranks_.find(members.info(rank).worker);
    ranks.push_back(known != job_ranks_.end() ? known->second : rank);
  }
  return ranks;
}

fs::path Monitor::file_in(const fs::path& folder, std::string_view kind) const {
  std::string host = info_.host_name.substr(0, 64);
  std::ranges::replace_if(
      host, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  return folder /
         concat("rank", job_rank_, "-", host, "-", info_.pid, "-", number_, ".", kind, ".json");
}

Report Monitor::report(std::string_view reason) const {
  Report report{.reason = reason,
                .rank = job_rank_,
                .info = info_,
                .recorded = record_.count(),
                .groups = {record_.closed_groups().begin(), record_.closed_groups().end()},
                .calls = record_.calls()};
  const bool has_asked = reason == "signal" || reason == "call";
  for (Watchdog* group : groups_) {
    FlightRecorder& recorder = group->recorder();
    GroupFacts& facts = report.groups.emplace_back(recorder.facts());
    if (has_asked) facts.verdict = group->query().verdict();
    std::ranges::copy(recorder.unfinished(), std::back_inserter(report.calls));
  }
  std::erase_if(report.calls, [&](const auto& call) { return report.group_of(call) == nullptr; });
  return report;
}

std::string Monitor::write(Report& report) {
  Stats unused;
  post(unused);
  std::string json = report.json(StatsTable::of_process().totals());
  is_file_due_ = false;
  if (dump_folder_.empty()) return json;

  // A reader must never find half a file.
  const fs::path file = file_in(dump_folder_, "record");
  const fs::path draft = fs::path(file) += ".part";
  std::error_code error;
  fs::create_directories(dump_folder_, error);
  if (!error && !(std::ofstream(draft) << json << std::flush))
    error = {errno, std::generic_category()};
  if (!error) fs::rename(draft, file, error);
  if (error) {
    log_warning(concat("cannot write ", file.string(), " (ACCL_DUMP_DIR): ", error.message()));
    fs::remove(draft, error);
  } else {
    report.file = file.string();
  }
  written_ = Clock::now();
  return json;
}

void Monitor::ask(std::string_view reason, std::function<void(const Dump&)> deliver) {
  reason_ = reason;
  askers_.push_back(std::move(deliver));
  for (Watchdog* group : groups_) {
    group->query().ask_for_dump();
  }
}

void Monitor::answer() {
  Report answer = report(reason_);
  Dump dump{.json = write(answer)};
  dump.text = answer.text();
  for (const auto& deliver : std::exchange(askers_, {})) deliver(dump);
}

void Monitor::tick(Clock::time_point now) {
  if (const std::uint32_t signals = dump_signals_received();
      std::exchange(signals_seen_, signals) != signals) {
    ask("signal", print_dump);
  }
  const auto is_asking = [](Watchdog* group) { return group->query().awaits_verdict(); };
  if (!askers_.empty()) {
    if (std::ranges::none_of(groups_, is_asking)) answer();
  } else if (is_file_due_ && now - written_ > kBetweenFiles) {
    Report asked = report("peer");
    write(asked);
  }
}

void Monitor::report_failure(const Membership& members, std::uint32_t serial) {
  if (trace_) trace_->flush();
  const Clock::time_point now = Clock::now();
  const bool is_news = !last_failure_ || now - *last_failure_ > kQuietAfterFailure;
  const bool prints = is_news && record_.count() != 0 && logs_warnings() &&
                      (job_ranks_.size() <= kAllPrintUpTo || is_at_an_end(members));
  if (!prints && dump_folder_.empty()) return;
  Report failure = report("failure");
  failure.failed_group = serial;
  if (!dump_folder_.empty()) write(failure);
  if (!prints) return;
  last_failure_ = now;
  print_dump({.text = failure.text()});
}

transport::Traffic Monitor::new_traffic(transport::PeerId peer) {
  const transport::Traffic all = messenger_.traffic(peer);
  if (all.sent_bytes + all.received_bytes + all.reconnects == 0) {
    posted_traffic_.erase(peer);  // The messenger may have forgotten the peer.
    return {};
  }
  const transport::Traffic posted = std::exchange(posted_traffic_[peer], all);
  const auto since = [&](auto field) { return all.*field - std::min(all.*field, posted.*field); };
  return {since(&transport::Traffic::sent_bytes), since(&transport::Traffic::received_bytes),
          since(&transport::Traffic::reconnects)};
}

void Monitor::post(Stats& stats) {
  for (Watchdog* group : groups_) {
    group->recorder().post();
    ++stats.open_groups;
    for (const RecordedCall& call : group->recorder().unfinished()) {
      if (call.state != CallState::kRunning || call.is_transfer()) continue;
      const auto age = static_cast<double>(nanoseconds_between(call.began, read_ticks()));
      stats.oldest_call_seconds = std::max(stats.oldest_call_seconds, age * 1e-9);
    }
  }
}

}  // namespace accl::runtime
