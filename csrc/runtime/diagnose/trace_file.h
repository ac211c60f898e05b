#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "runtime/core/peer_info.h"
#include "runtime/diagnose/record.h"

namespace accl::runtime {

// Each becomes as many of the viewer's rows as its spans need so as not to overlap.
enum class Track : std::uint8_t { kCalls, kFromGpu, kCpu, kWaits, kSends, kReceives, kToGpu };
inline constexpr std::size_t kTrackCount = static_cast<std::size_t>(Track::kToGpu) + 1;

struct TracedGroup {
  std::string name;
  std::string id;
  std::vector<int> global_ranks;
};

// A call, or one stage of one of its slices.
struct TraceSpan {
  Track track = Track::kCalls;
  const char* stage = nullptr;  // Null for a call.
  std::uint32_t slice = 0;
  RecordedCall call;  // Of a stage: its times, peer and bytes, and the number.
  std::shared_ptr<const TracedGroup> group;
};

// Where a viewer draws an event. Thread 0 stands for the whole process.
struct TraceRow {
  int process = 0;
  int thread = 0;
};

// Each is one line of JSON. A span's times count from the header's base.
std::string header_event(int process, int rank, const PeerInfo& info,
                         std::int64_t base_unix_seconds);
std::string name_event(TraceRow row, const std::string& name);
std::string span_event(TraceRow row, const TraceSpan& span, std::int64_t start_ns,
                       std::int64_t end_ns);

// One rank's trace, in Chrome's JSON format. A thread of its own formats and writes the spans ten
// times a second. Each write ends with the bracket that the next one overwrites, so the file is
// whole however the process ends.
class TraceFile {
 public:
  // Null, after a warning, if the file cannot be made.
  static std::unique_ptr<TraceFile> open(const std::filesystem::path& path, int rank,
                                         const PeerInfo& info);

  TraceFile(std::filesystem::path path, Fd file, int rank, const PeerInfo& info);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  // Writes in the caller's time, and so loses nothing, if too many spans are waiting.
  void add(TraceSpan span);
  void flush();

 private:
  std::string name_row(std::size_t track, std::size_t row) const;
  TraceRow row_of(std::size_t track, std::size_t row) const;
  void format(const TraceSpan& span, const WallClock& clock, std::string& text);
  void append(std::string text);
  void serve();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<TraceSpan> waiting_;
  bool stopping_ = false;

  std::mutex file_mutex_;  // Taken first. It guards the rest.
  std::filesystem::path path_;
  Fd file_;  // Empty once the trace has had to stop.
  int process_id_;
  std::int64_t base_ns_ = 0;
  std::size_t length_ = 0;  // Without the closing bracket.
  std::vector<TraceSpan> writing_;
  std::array<std::vector<std::int64_t>, kTrackCount> row_ends_;

  std::thread thread_;
};

}  // namespace accl::runtime
