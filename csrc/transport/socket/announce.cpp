#include "transport/socket/announce.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {

void announce(bool has_rank_0, const std::function<std::string()>& line) {
  static std::atomic<pid_t> announced_by;  // A forked child may be a rank of its own.
  if (announced_by.exchange(getpid()) == getpid()) return;
  const char* watcher = std::getenv("_ACCL_RUN");  // See comm/cli/watcher.py.
  if (watcher == nullptr && !flag_setting("ACCL_ENABLE")) return;
  if (has_rank_0 && logs_warnings()) (void)std::fputs(printable(line() + "\n").c_str(), stderr);
  try {
    if (watcher != nullptr) connect_locally(std::strtoull(watcher, nullptr, 16), Framing::kStream);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no job should fail for a notice.
  }
}

}  // namespace accl::transport
