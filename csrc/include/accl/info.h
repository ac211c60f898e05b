#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "accl/export.h"

namespace accl {

struct BuildInfo {
  std::string version;
  std::string compiler;
  std::string cuda_toolkit;        // Empty in a host-only build.
  std::string cuda_architectures;  // As "75 80 90".
  std::string simd;                // The instruction set that reductions use on this CPU.
};

ACCL_API BuildInfo build_info();

struct SettingInfo {
  std::string name;
  std::string values;  // What it accepts, in words.
  std::string default_value;
  std::string help;
  std::string value;  // From the environment, or the default.
};

// Every setting. Throws kInvalidArgument if one holds a bad value.
ACCL_API std::vector<SettingInfo> list_settings();
// One setting's checked value.
ACCL_API std::string setting(std::string_view name);

}  // namespace accl
