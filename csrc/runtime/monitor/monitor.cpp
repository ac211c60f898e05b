#include "runtime/monitor/monitor.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/dump_signal.h"
#include "runtime/monitor/journal.h"
#include "runtime/monitor/ledger.h"
#include "runtime/monitor/per_process.h"

namespace accl::runtime {
namespace {

namespace fs = std::filesystem;

// In a larger job, two ranks of a failed group print, so that the error can still be found.
constexpr std::size_t kAllPrintUpTo = 8;
// The groups of one rank tend to fail together.
constexpr auto kQuietAfterFailure = std::chrono::seconds(10);
// One dump asks in each of a rank's groups.
constexpr auto kBetweenFiles = std::chrono::milliseconds(250);

struct Enlisted {
  std::mutex mutex;
  std::vector<std::weak_ptr<Endpoint>> endpoints;
  std::atomic<std::uint32_t> count{0};
};

// Absolute, since the program may change its directory.
fs::path folder_setting(std::string_view name) {
  const std::string value = setting(name);
  std::error_code error;
  const fs::path folder = fs::absolute(value, error);
  return error ? fs::path(value) : folder;
}

bool is_at_an_end(const Group& group) {
  const auto all_gone = [&](int first, int end) {
    while (first < end && group.has_departed(first)) ++first;
    return first >= end;
  };
  return all_gone(0, group.rank()) || all_gone(group.rank() + 1, group.size());
}

// One write, so that the lines of different ranks do not mix.
void print_dump(const Dump& dump) { (void)std::fputs(dump.text.c_str(), stderr); }

}  // namespace

Monitor::Monitor(Endpoint& endpoint)
    : endpoint_(endpoint),
      number_(per_process<Enlisted>().count++),
      dump_folder_(folder_setting("ACCL_DUMP_DIR")),
      trace_folder_(folder_setting("ACCL_TRACE_DIR")),
      signals_seen_(dump_signals_received()) {
  calibrate_ticks();
  listen_for_dump_signal();
}

void Monitor::enlist(const std::shared_ptr<Endpoint>& endpoint) {
  auto& enlisted = per_process<Enlisted>();
  const std::scoped_lock lock(enlisted.mutex);
  std::erase_if(enlisted.endpoints, [](const auto& one) { return one.expired(); });
  enlisted.endpoints.push_back(endpoint);
}

std::vector<std::shared_ptr<Endpoint>> Monitor::enlisted() {
  auto& enlisted = per_process<Enlisted>();
  std::vector<std::shared_ptr<Endpoint>> live;
  const std::scoped_lock lock(enlisted.mutex);
  for (const auto& one : enlisted.endpoints) {
    if (auto endpoint = one.lock()) live.push_back(std::move(endpoint));
  }
  return live;
}

std::vector<int> Monitor::meet(const Group& group) {
  if (std::cmp_greater(group.size(), job_ranks_.size())) {
    job_ranks_.clear();
    for (int rank = 0; rank < group.size(); ++rank) job_ranks_[group.card(rank).endpoint] = rank;
    job_rank_ = group.rank();
  }
  if (!trace_folder_.empty()) {
    trace_ = TraceFile::open(file_in(std::exchange(trace_folder_, {}), "trace"), job_rank_,
                             endpoint_.card());
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto known = job_ranks_.find(group.card(rank).endpoint);
    ranks.push_back(known != job_ranks_.end() ? known->second : rank);
  }
  return ranks;
}

fs::path Monitor::file_in(const fs::path& folder, std::string_view kind) const {
  std::string host = endpoint_.card().host_name.substr(0, 64);
  std::ranges::replace_if(
      host, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  return folder / concat("rank", job_rank_, "-", host, "-", endpoint_.card().pid, "-", number_, ".",
                         kind, ".json");
}

Report Monitor::report(std::string_view reason) const {
  Report report{.reason = reason,
                .rank = job_rank_,
                .card = endpoint_.card(),
                .recorded = record_.count(),
                .groups = {record_.closed_groups().begin(), record_.closed_groups().end()},
                .calls = record_.calls()};
  const bool has_asked = reason == "signal" || reason == "call";
  for (const auto& group : endpoint_.groups()) {
    if (group->closed()) continue;
    Journal& journal = group->journal();
    GroupFacts& facts = report.groups.emplace_back(journal.facts());
    if (has_asked) facts.verdict = journal.roll_call().verdict();
    std::ranges::copy(journal.unfinished(), std::back_inserter(report.calls));
  }
  std::erase_if(report.calls, [&](const auto& call) { return report.group_of(call) == nullptr; });
  return report;
}

std::string Monitor::write(Report& report) {
  Stats unused;
  post(unused);
  std::string json = report.json(Ledger::of_process().totals());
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
  for (const auto& group : endpoint_.groups()) {
    if (!group->closed()) group->journal().roll_call().ask();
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
  bool is_asking = false;
  for (const auto& group : endpoint_.groups()) {
    if (group->closed()) continue;
    RollCall& roll_call = group->journal().roll_call();
    roll_call.tick(now);
    is_asking |= roll_call.is_asking();
  }
  if (!askers_.empty()) {
    if (!is_asking) answer();
  } else if (is_file_due_ && now - written_ > kBetweenFiles) {
    Report asked = report("peer");
    write(asked);
  }
}

void Monitor::report_failure(const Group& group) {
  if (trace_) trace_->flush();
  const Clock::time_point now = Clock::now();
  const bool is_news = !last_failure_ || now - *last_failure_ > kQuietAfterFailure;
  const bool prints = is_news && record_.count() != 0 && logs_warnings() &&
                      (job_ranks_.size() <= kAllPrintUpTo || is_at_an_end(group));
  if (!prints && dump_folder_.empty()) return;
  Report failure = report("failure");
  failure.failed_group = group.journal().facts().serial;
  if (!dump_folder_.empty()) write(failure);
  if (!prints) return;
  last_failure_ = now;
  print_dump({.text = failure.text()});
}

transport::Traffic Monitor::new_traffic(transport::PeerId peer) {
  const transport::Traffic all = endpoint_.messenger().traffic(peer);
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
  for (const auto& group : endpoint_.groups()) {
    if (group->closed()) continue;
    group->journal().post();
    ++stats.open_groups;
    for (const RecordedCall& call : group->journal().unfinished()) {
      if (call.state != CallState::kRunning || call.is_transfer()) continue;
      const auto age = static_cast<double>(nanoseconds_between(call.began, read_ticks()));
      stats.oldest_call_seconds = std::max(stats.oldest_call_seconds, age * 1e-9);
    }
  }
}

}  // namespace accl::runtime
