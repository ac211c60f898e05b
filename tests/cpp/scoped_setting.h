#pragma once

#include <cstdlib>

namespace accl::test {

class ScopedSetting {
 public:
  ScopedSetting(const char* name, const char* value) : name_(name) {
    value != nullptr ? setenv(name, value, 1) : unsetenv(name);
  }
  ScopedSetting(const ScopedSetting&) = delete;
  ScopedSetting& operator=(const ScopedSetting&) = delete;
  ~ScopedSetting() { unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace accl::test
