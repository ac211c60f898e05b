#include "runtime/diagnose/trace_file.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/per_process.h"
#include "base/thread.h"
#include "runtime/diagnose/private_file.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostWaitingSpans = 16384;
constexpr std::size_t kMostTraceBytes = 256 * kMiB;
constexpr std::size_t kMostRows = 256;
constexpr auto kWriteEvery = std::chrono::milliseconds(100);
// Times count from a multiple of this, so that a double holds them to the nanosecond.
constexpr std::int64_t kBaseUnitNs = 86'400 * std::int64_t{1'000'000'000};
constexpr std::string_view kClosing = "\n]\n";
constexpr std::array<const char*, kTrackCount> kTrackNames{
    "calls", "GPU, first", "CPU", "waits", "sends", "receives", "GPU, last"};

struct OpenTraces {
  std::mutex mutex;
  std::set<TraceFile*> all;
};

void flush_open_traces() {
  auto& traces = per_process<OpenTraces>();
  const std::scoped_lock lock(traces.mutex);
  for (TraceFile* trace : traces.all) trace->flush();
}

}  // namespace

std::unique_ptr<TraceFile> TraceFile::open(const std::filesystem::path& path, int rank,
                                           const PeerInfo& info) {
  try {
    return std::make_unique<TraceFile>(path, create_private_file(path), rank, info);
  } catch (const std::exception& error) {
    log_warning(concat("rank ", rank, " writes no trace (ACCL_TRACE_DIR): ", error.what()));
    return nullptr;
  }
}

TraceFile::TraceFile(std::filesystem::path path, Fd file, int rank, const PeerInfo& info)
    : path_(std::move(path)), file_(std::move(file)), process_id_(rank + 1) {
  const WallClock clock;
  base_ns_ = clock.unix_nanoseconds(clock.now()) / kBaseUnitNs * kBaseUnitNs;
  append("[\n" + header_event(process_id_, rank, info, base_ns_ / 1'000'000'000) + ",\n" +
         name_event({.process = process_id_}, describe_rank(rank, info)));

  thread_ = thread_without_signals([this] { serve(); });

  [[maybe_unused]] static const int kRegistered = std::atexit(flush_open_traces);
  auto& traces = per_process<OpenTraces>();
  const std::scoped_lock lock(traces.mutex);
  traces.all.insert(this);
}

TraceFile::~TraceFile() {
  {
    auto& traces = per_process<OpenTraces>();
    const std::scoped_lock lock(traces.mutex, mutex_);
    traces.all.erase(this);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  flush();
}

void TraceFile::add(TraceSpan span) {
  std::unique_lock lock(mutex_);
  waiting_.push_back(std::move(span));
  const std::size_t count = waiting_.size();
  lock.unlock();
  if (count == kMostWaitingSpans / 2) wake_.notify_one();
  if (count == kMostWaitingSpans) flush();
}

void TraceFile::serve() {
  pthread_setname_np(pthread_self(), "accl-trace");
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    wake_.wait_for(lock, kWriteEvery);
    lock.unlock();
    flush();
    lock.lock();
  }
}

void TraceFile::flush() {
  const std::scoped_lock file_lock(file_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    writing_.swap(waiting_);
  }
  if (file_ && !writing_.empty()) {
    const WallClock clock;
    std::string text;
    for (const TraceSpan& span : writing_) format(span, clock, text);
    append(std::move(text));
  }
  writing_.clear();
}

void TraceFile::append(std::string text) {
  const std::size_t added = text.size();
  const bool fits = length_ + added <= kMostTraceBytes;
  if (fits && write_at(file_, text.append(kClosing), length_)) {
    length_ += added;
    return;
  }
  std::string why =
      fits ? errno_text(errno) : concat("it has reached ", kMostTraceBytes / kMiB, " MiB");
  if (!write_at(file_, kClosing, length_) ||
      ftruncate(file_.get(), static_cast<off_t>(length_ + kClosing.size())) != 0) {
    why += ", and it is cut short";
  }
  log_warning(concat("the trace in ", path_.string(), " ends here: ", why));
  file_ = {};
}

// Viewers want the threads of different processes to have different ids.
TraceRow TraceFile::row_of(std::size_t track, std::size_t row) const {
  return {process_id_, static_cast<int>((((process_id_ * kTrackCount) + track) * kMostRows) + row)};
}

std::string TraceFile::name_row(std::size_t track, std::size_t row) const {
  const std::string name = kTrackNames[track] + (row == 0 ? "" : " " + std::to_string(row + 1));
  return name_event(row_of(track, row), name);
}

void TraceFile::format(const TraceSpan& span, const WallClock& clock, std::string& text) {
  const RecordedCall& call = span.call;
  std::int64_t start = clock.unix_nanoseconds(call.began) - base_ns_;
  const auto track = static_cast<std::size_t>(span.track);
  std::vector<std::int64_t>& ends = row_ends_[track];
  // Spans that touch may seem to overlap, since each write converts times anew.
  constexpr std::int64_t kSlackNs = 200;
  auto row = std::ranges::find_if(ends, [&](std::int64_t end) { return end <= start + kSlackNs; });
  if (row == ends.end() && ends.size() == kMostRows) row = std::ranges::min_element(ends);
  if (row == ends.end()) {
    text.append(",\n").append(name_row(track, ends.size()));
    row = ends.insert(row, 0);
  }
  start = std::max(start, *row);
  *row = std::max(start, clock.unix_nanoseconds(call.ended) - base_ns_);

  text.append(",\n").append(span_event(row_of(track, row - ends.begin()), span, start, *row));
}

}  // namespace accl::runtime
