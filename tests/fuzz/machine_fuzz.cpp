// The line in ACCL_MACHINE.

#include <utility>

#include "accl/error.h"
#include "fuzz.h"
#include "plan/machine.h"

accl::fuzz::Seeds accl::fuzz::seeds() {
  return {
      "v1;gpu=0000:07:00.0,0,18,mlx5_0+mlx5_1;gpu=0000:0a:00.0,1,18,",
      "v1;assumed;gpu=,-1,0,;gpu=,-1,0,eth0;gpu=,0,0,;link=0-1:2;link=1-2:1",
  };
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using accl::fuzz::require;
  try {
    const accl::plan::Machine machine(accl::fuzz::text_of(data, size));
    const auto& gpus = machine.gpus();
    for (int a = 0; std::cmp_less(a, gpus.size()); ++a) {
      const std::optional<int> found = machine.find(gpus[a].bus);
      require(found ? gpus[*found].bus == gpus[a].bus : gpus[a].bus.empty());
      for (int b = 0; b < a; ++b) {
        require(machine.wire(a, b).lanes == machine.wire(b, a).lanes);
        require(machine.wire(a, b).lanes <= accl::plan::kMostLanes);
      }
    }
  } catch (const accl::Error& error) {
    require(error.code() == accl::ErrorCode::kInvalidArgument);
  }
  return 0;
}
