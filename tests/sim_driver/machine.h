#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace sim {

// The simulated machine, as the environment describes it:
//
//   SIM_CUDA_LINKS  the peer-access matrix, as rows joined by commas. 'N' is NVLink, 'P' is peer
//                   access over PCIe, and 'L' is the same but loses what crosses between processes.
//                   Any other letter is no peer access. By default there is one GPU.
//   SIM_CUDA_SMS    the multiprocessors of a GPU, each of which holds one thread block.
//   SIM_CUDA_SEED   the scheduler's seed.
//
// CUDA_VISIBLE_DEVICES and CUDA_DEVICE_MAX_CONNECTIONS work as in CUDA.
struct Machine {
  static const Machine& get();

  // A "GPU" is a row of the matrix. A "device" is an index into `visible`.
  bool has_peer_access(int gpu, int other) const;
  bool has_nvlink(int gpu, int other) const { return links[gpu][other] == 'N'; }
  bool loses_data(int gpu, int other) const { return links[gpu][other] == 'L'; }

  std::vector<std::string> links;
  std::vector<int> visible;
  int multiprocessors = 0;
  std::size_t hardware_queues = 0;
  unsigned seed = 0;
};

}  // namespace sim
