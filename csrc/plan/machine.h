#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/fabric.h"

namespace accl::plan {

// What discovery knows of this host's GPUs. It may know none.
class Machine {
 public:
  struct Gpu {
    std::string bus;  // As "0000:07:00.0", or empty.
    int numa_node = -1;
    int switch_lanes = 0;
    std::vector<std::string> nics;  // The nearest.
  };

  // Reads "v1[;assumed];gpu=BUS,NUMA,SWITCH_LANES,NIC+NIC;...;link=A-B:LANES;...", or nothing.
  // Throws kInvalidArgument.
  explicit Machine(std::string_view text);

  // Whether the host's i-th rank is taken to sit on the i-th GPU, whatever its real one.
  bool assumed() const { return assumed_; }
  const std::vector<Gpu>& gpus() const { return gpus_; }
  std::optional<int> find(std::string_view bus) const;
  // Between two of gpus(), if peer access works.
  Wire wire(int a, int b) const;

 private:
  void read_gpu(std::string_view fields);
  void read_link(std::string_view fields);

  bool assumed_ = false;
  std::vector<Gpu> gpus_;
  std::vector<std::vector<int>> lanes_;
};

}  // namespace accl::plan
