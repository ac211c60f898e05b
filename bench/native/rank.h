#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device.h"
#include "job.h"
#include "library.h"
#include "matmul.h"
#include "team.h"
#include "workspace.h"

namespace accl::bench {

// One rank's thread: the timing loop and the checks, which are the same for every library.
//
// Allocating, freeing and even copying can wait for other streams of the GPU, on which other ranks
// may be waiting for this one. So a barrier stands between all such work and the collectives.
class Rank {
 public:
  Rank(const Job& job, int thread, Team& team, const Connect& connect);

  void measure(const Trial& trial);

 private:
  using Action = std::function<void()>;

  // The slowest rank's seconds for `times` runs of `action`.
  double time(const Action& action, int times);
  int choose_iterations(const Action& call);
  Action capture(const Action& call, int times);
  double check(const Trial& trial, const Action& call);
  double bytes_sent_by_hosts();

  const Job& job_;
  int thread_;
  Team& team_;
  std::vector<std::unique_ptr<Device>> devices_;  // One for each stream.
  std::vector<Workspace> workspaces_;
  std::unique_ptr<Matmul> matmul_;  // On the first thread, if the job asks for it.
  std::unique_ptr<Library> library_;
  std::size_t shift_ = 0;
};

}  // namespace accl::bench
