#include "runtime/diagnose/monitor.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <set>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "base/per_process.h"
#include "runtime/diagnose/dump_signal.h"
#include "runtime/diagnose/flight_recorder.h"
#include "runtime/diagnose/private_file.h"
#include "runtime/diagnose/stats_table.h"
#include "runtime/diagnose/watchdog.h"

namespace accl::runtime {
namespace {

namespace fs = std::filesystem;

// In a larger job, two ranks of a failed group print, so that the error can still be found.
constexpr int kAllPrintUpTo = 8;
// The groups of one rank tend to fail together.
constexpr auto kQuietAfterFailure = std::chrono::seconds(10);
// One dump asks in each of a rank's groups.
constexpr auto kBetweenFiles = std::chrono::milliseconds(250);
// A journal is renewed this often if calls have ended, and if not, to show that the rank is alive.
constexpr auto kBusyJournalTime = std::chrono::milliseconds(90);
constexpr auto kIdleJournalTime = std::chrono::milliseconds(240);
constexpr std::uint64_t kCallsInBrief = 128;
// Of a report that is made again and again.
constexpr std::string_view kLive = "live";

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
      watches_sigterm_(setting("ACCL_DUMP_SIGNAL") != "none"),
      signals_seen_(dump_signals_received()) {
  calibrate_ticks();
  listen_for_dump_signal();
}

void Monitor::enter(const Membership& members) {
  const bool is_first = job_size_ == 0;
  if (members.size() > job_size_) {
    job_size_ = members.size();
    job_rank_ = members.global_rank();
  }
  highest_rank_ = std::max(highest_rank_, std::ranges::max(members.global_ranks()));
  if (!is_first) return;
  if (!trace_folder_.empty()) {
    trace_ = TraceFile::open(file_in(trace_folder_, "trace.json"), job_rank_, info_);
  }
  if (!dump_folder_.empty()) journal_ = Journal::open(file_in(dump_folder_, "journal"));
  if (journal_) {
    last_words_.note_in(journal_->file(), Journal::kSigtermOffset);
    if (watches_sigterm_) watch_for_sigterm();
    update_journal(Clock::now());
  }
}

void Monitor::remove(Watchdog& group) {
  std::erase(groups_, &group);
  prepare_last_words(Clock::now());
  if (!journal_ || !groups_.empty()) return;
  update_journal(Clock::now());
  journal_->flush();  // The process may end at once.
}

std::vector<int> Monitor::global_ranks_of(const Origins& workers) const {
  std::set<int> found;
  for (const Watchdog* group : groups_) {
    const Membership& members = group->members();
    for (const int rank : members.ranks_of(workers)) found.insert(members.global_rank(rank));
  }
  return {found.begin(), found.end()};
}

fs::path Monitor::file_in(const fs::path& folder, std::string_view ending) const {
  std::string host = info_.host_name.substr(0, 64);
  std::ranges::replace_if(
      host, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  return folder / concat("rank", job_rank_, "-", host, "-", info_.pid, "-", number_, ".", ending);
}

Report Monitor::report(std::string_view reason, std::uint64_t skipped) const {
  Report report{.reason = reason,
                .rank = job_rank_,
                .info = info_,
                .recorded = record_.count(),
                .groups = {record_.closed_groups().begin(), record_.closed_groups().end()},
                .calls = record_.calls(skipped)};
  // It takes system calls, and says little of a rank whose calls are moving.
  if (reason != kLive || report.calls.empty()) report.main_thread = where_is_main_thread();
  if (reason == kLive) {
    for (GroupFacts& closed : report.groups) closed.members.clear();
  }
  const bool has_asked = reason == "signal" || reason == "call";
  for (Watchdog* group : groups_) {
    FlightRecorder& recorder = group->recorder();
    GroupFacts& facts = report.groups.emplace_back(
        recorder.facts(reason != kLive || group->members().size() == job_size_));
    if (has_asked) facts.verdict = group->query().verdict();
    std::ranges::copy(recorder.unfinished(), std::back_inserter(report.calls));
  }
  return report;
}

Stats Monitor::totals() {
  for (Watchdog* group : groups_) group->recorder().post();
  return StatsTable::of_process().totals();
}

std::string Monitor::whole_record() { return report("call").json(totals()); }

std::string Monitor::brief_record() {
  const std::uint64_t skipped = record_.count() - std::min(record_.count(), kCallsInBrief);
  Report brief = report(kLive, skipped);
  brief.main_thread = where_is_main_thread();
  return brief.json(totals(), Report::Layout::kLine);
}

void Monitor::update_journal(Clock::time_point now) {
  journal_->add(report(kLive, std::exchange(journaled_, record_.count())), totals());
  journaled_at_ = now;
}

std::string Monitor::write(Report& report) {
  std::string json = report.json(totals());
  is_file_due_ = false;
  if (dump_folder_.empty()) return json;

  // A reader must never find half a file.
  const fs::path file = file_in(dump_folder_, "record.json");
  const fs::path draft = fs::path(file) += ".part";
  try {
    if (!write_at(create_private_file(draft), json, 0)) fail_errno("write to it");
    fs::rename(draft, file);
    report.file = file.string();
  } catch (const std::exception& error) {
    log_warning(concat("cannot write ", file.string(), " (ACCL_DUMP_DIR): ", error.what()));
    std::error_code ignored;
    fs::remove(draft, ignored);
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

bool Monitor::speaks_for(const Membership& members) const {
  return logs_warnings() && (highest_rank_ < kAllPrintUpTo || is_at_an_end(members));
}

void Monitor::prepare_last_words(Clock::time_point now) {
  std::optional<Watchdog::Standstill> longest;
  std::string death;
  for (Watchdog* group : groups_) {
    if (!group->is_working() || !speaks_for(group->members())) continue;
    if (const std::optional<Finding>& finding = group->blame().death()) death = finding->text;
    std::optional<Watchdog::Standstill> one = group->standstill(now);
    if (one && (!longest || one->since < longest->since)) longest = std::move(one);
  }
  std::string text;
  if (longest) text += concat("ACCL: rank ", job_rank_, " got SIGTERM ", longest->text, "\n");
  if (!death.empty()) text += concat("ACCL: rank ", job_rank_, " got SIGTERM, and ", death, "\n");
  last_words_.set_text(printable(std::move(text)));
}

void Monitor::tick(Clock::time_point now) {
  prepare_last_words(now);
  if (watches_sigterm_) watch_for_sigterm();
  server_.tick(now);
  const auto pause = record_.count() != journaled_ ? kBusyJournalTime : kIdleJournalTime;
  if (journal_ && !groups_.empty() && now - journaled_at_ > pause && journal_->is_ready(now)) {
    update_journal(now);
  }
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
  const bool prints = is_news && record_.count() != 0 && speaks_for(members);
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
  using transport::Traffic;
  return {.sent_bytes = since(&Traffic::sent_bytes),
          .received_bytes = since(&Traffic::received_bytes),
          .saved_bytes = since(&Traffic::saved_bytes),
          .reconnects = since(&Traffic::reconnects),
          .granted_bytes = since(&Traffic::granted_bytes),
          .granted_nanoseconds = since(&Traffic::granted_nanoseconds)};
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
