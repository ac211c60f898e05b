#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "runtime/diagnose/report.h"

namespace accl::runtime {

// Keeps a rank's record in a file as it goes, so that it is there however the process ends.
//
// The file is lines of JSON, each overwritten in place, so it does not grow and the page cache
// absorbs most writes. After a header and the note of a SIGTERM, each place of the record's ring
// has a line. Two more take turns to hold all else, so that one is whole if a kill cuts a write
// short. Zeros and scraps may lie between lines. A thread of its own writes, since a disk may be
// slow.
class Journal {
 public:
  // No such line crosses a page, so none is ever torn.
  static constexpr std::size_t kLineBytes = 512;
  static constexpr std::size_t kSigtermOffset = kLineBytes;

  // Null, after a warning, if the file cannot be made.
  static std::unique_ptr<Journal> open(const std::filesystem::path& path);

  Journal(std::filesystem::path path, Fd file);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  int file() const { return file_.get(); }
  // Whether the last report is written, and writing has since rested many times as long as it took.
  bool is_ready(Clock::time_point now);
  // Of the calls that have ended, the report needs only those since the last one.
  void add(Report report, Stats stats);
  void flush();

 private:
  struct Entry {
    Report report;
    Stats stats;
  };

  bool write_calls(const Report& report);
  bool write_state(const Entry& entry);
  void serve();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Entry> waiting_;
  Clock::time_point ready_at_;
  bool stopping_ = false;

  std::mutex file_mutex_;  // Taken first. It guards the rest.
  std::filesystem::path path_;
  Fd file_;
  bool has_warned_ = false;
  std::set<CallSite> sites_;
  std::uint64_t states_ = 0;
  std::size_t state_room_ = 0;

  std::thread thread_;
};

}  // namespace accl::runtime
