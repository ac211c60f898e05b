#pragma once

#include <sys/types.h>

#include "nccl.h"

namespace accl::plugin::test {

// Another process that has loaded the plugin, and listens. It ends with this object.
class PeerProcess {
 public:
  // What it sends before exit_unannounced(): two messages of these sizes, with seeds 0 and 1.
  static constexpr std::array<std::size_t, 2> kLastWords{100, 300 * kKiB};

  PeerProcess();
  PeerProcess(const PeerProcess&) = delete;
  PeerProcess& operator=(const PeerProcess&) = delete;
  ~PeerProcess();

  // Connects both ways. The peer then makes no call until it is told to.
  Nccl::Connection join(Nccl& nccl);
  // Has it send its last words, and exit with its comms open.
  void exit_unannounced();
  // Waits until SIGKILL or SIGSTOP has taken effect.
  void signal(int number);

  Handle handle{};
  pid_t pid = 0;

 private:
  int channel_ = -1;
  bool has_ended_ = false;
};

// The other process's main().
int act_as_peer();

}  // namespace accl::plugin::test
