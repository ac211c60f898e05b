#include "runtime/diagnose/journal.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "runtime/diagnose/private_file.h"

namespace accl::runtime {
namespace {

constexpr std::string_view kJournalHeader = "{\"format\":\"accl-journal\",\"version\":1}\n";
constexpr std::size_t kRingOffset = 2 * Journal::kLineBytes;
constexpr std::size_t kStatesOffset = kRingOffset + (CallRecord::kCalls * Journal::kLineBytes);
// Writing takes at most this part of a core, unless the file would fall a second behind.
constexpr int kRestPerWork = 40;
constexpr auto kLongestRest = std::chrono::seconds(1);

}  // namespace

std::unique_ptr<Journal> Journal::open(const std::filesystem::path& path) {
  try {
    Fd file = create_private_file(path);
    if (!write_at(file, kJournalHeader, 0)) fail_errno("write to it");
    return std::make_unique<Journal>(path, std::move(file));
  } catch (const std::exception& error) {
    log_warning_once(concat("cannot write ", path.string(), " (ACCL_DUMP_DIR): ", error.what()));
    return nullptr;
  }
}

Journal::Journal(std::filesystem::path path, Fd file)
    : path_(std::move(path)),
      file_(std::move(file)),
      thread_(thread_without_signals([this] { serve(); })) {}

Journal::~Journal() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  flush();
}

bool Journal::is_ready(Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  return now >= ready_at_;
}

void Journal::add(Report report, Stats stats) {
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back({std::move(report), std::move(stats)});
    ready_at_ = Clock::time_point::max();
  }
  wake_.notify_one();
}

void Journal::serve() {
  pthread_setname_np(pthread_self(), "accl-journal");
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    wake_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    lock.unlock();
    flush();
  }
}

void Journal::flush() {
  const auto cpu_time = [] {
    timespec used{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
  };
  const std::scoped_lock file_lock(file_mutex_);
  std::unique_lock lock(mutex_);
  const std::vector<Entry> entries = std::exchange(waiting_, {});
  if (entries.empty()) return;
  lock.unlock();

  const auto start = cpu_time();
  const auto write = [&](const Entry& entry) { return write_calls(entry.report); };
  const bool is_written = std::ranges::all_of(entries, write) && write_state(entries.back());
  if (!is_written && !std::exchange(has_warned_, true)) {
    log_warning(concat("cannot write ", path_.string(), " (ACCL_DUMP_DIR): ", errno_text(errno)));
  }
  lock.lock();
  if (!waiting_.empty()) return;
  ready_at_ =
      Clock::now() + std::min<Clock::duration>(kRestPerWork * (cpu_time() - start), kLongestRest);
}

bool Journal::write_calls(const Report& report) {
  const auto has_ended = [](const RecordedCall& call) { return call.ended != 0; };
  std::uint64_t index = report.recorded - std::ranges::count_if(report.calls, has_ended);
  std::string lines;
  for (const RecordedCall& call : report.calls) {
    if (!has_ended(call)) break;
    sites_.insert(call.site);
    std::string line = "\n";
    if (report.group_of(call) != nullptr) line += report.journal_call(call, index);
    line.resize(kLineBytes - 1, ' ');
    lines += line + '\n';
    const std::size_t end = kRingOffset + (((index++ % CallRecord::kCalls) + 1) * kLineBytes);
    if (end != kStatesOffset && index != report.recorded) continue;
    if (!write_at(file_, lines, end - lines.size())) return false;
    lines.clear();
  }
  return true;
}

bool Journal::write_state(const Entry& entry) {
  std::string line;
  const auto format = [&] {
    line = "\n" + entry.report.journal_state(entry.stats, sites_, ++states_) + "\n";
  };
  format();
  if (line.size() > state_room_) {
    // The second of the larger places lies beyond both old ones, so it is the one to fill first.
    if (states_ % 2 == 0) format();
    state_room_ = std::bit_ceil(line.size() + kLineBytes);
  }
  return write_at(file_, line, kStatesOffset + (states_ % 2 * state_room_));
}

}  // namespace accl::runtime
