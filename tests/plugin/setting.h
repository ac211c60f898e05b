#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "nccl.h"

namespace accl::plugin::test {

inline std::size_t count_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

inline int count_workers() {
  int count = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    count += name == "accl-net" ? 1 : 0;
  }
  return count;
}

inline void wait_for_workers_to_end() {
  poll_until([] { return count_workers() == 0; });
}

// Sets a variable while it lives. The plugin reads them as its workers start, so none may be left.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    wait_for_workers_to_end();
    setenv(name, value, 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() {
    wait_for_workers_to_end();
    setenv(name_, before_.c_str(), 1);  // Empty means unset.
  }

 private:
  const char* name_;
  std::string before_;
};

}  // namespace accl::plugin::test
