#include "ll128.h"

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>

#include "base/error.h"

namespace accl::plugin {

// NCCL_PROTO is lists joined by semicolons. A ^ makes a list stand for all that it leaves out. Only
// the first list can be for every collective; any other starts with "NAME:". By now NCCL has put
// what its configuration files say into the environment.
void rule_out_ll128() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const char* raw = std::getenv("NCCL_PROTO");
  const std::string value = raw == nullptr ? "" : raw;
  bool covers_all = false;
  std::istringstream lists(value);
  for (std::string list; std::getline(lists, list, ';');) {
    if (list.empty()) continue;
    const bool is_listed = strcasestr(list.c_str(), "LL128") != nullptr;
    if (is_listed == (list.find('^') == std::string::npos)) {
      fail(ErrorCode::kUnsupported, "NCCL_PROTO=", value,
           " allows LL128, which can give wrong results when the CPU delivers data; unset it, or "
           "set NCCL_PROTO=^LL128");
    }
    covers_all |= list.find(':') == std::string::npos;
  }
  if (covers_all) return;
  const std::string safe = value.empty() ? "^LL128" : "^LL128;" + value;
  if (setenv("NCCL_PROTO", safe.c_str(), 1) != 0) fail_errno("set NCCL_PROTO");
}

}  // namespace accl::plugin
