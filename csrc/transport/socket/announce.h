#pragma once

#include <functional>
#include <string>

namespace accl::transport {

// Call it when ACCL starts to carry traffic. Only a process's first call counts. It tells the
// watcher of `accl run` so, and there or with ACCL_ENABLE, prints `line()` if `has_rank_0`.
void announce(bool has_rank_0, const std::function<std::string()>& line);

}  // namespace accl::transport
