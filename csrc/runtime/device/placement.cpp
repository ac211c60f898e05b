#include "runtime/device/placement.h"

#include <fstream>

#include "base/log.h"
#include "base/numa.h"

namespace accl::runtime {

int place_near(const cuda::GpuFacts& gpu, const plan::Machine& machine,
               const transport::Arena& arena, transport::Network& network, ProgressEngine& engine) {
  int node = -1;
  const std::optional<int> known = machine.assumed() ? std::nullopt : machine.find(gpu.bus.data());
  if (known) {
    const plan::Machine::Gpu& described = machine.gpus()[*known];
    node = described.numa_node;
    engine.run([&] { network.prefer(described.nics); });
  } else if (!(std::ifstream(concat("/sys/bus/pci/devices/", gpu.bus.data(), "/numa_node")) >>
               node)) {
    return -1;
  }
  if (node < 0) return -1;
  const bool memory = prefer_node(arena.bytes(), node);
  const bool thread = confine_to_node(engine.thread(), node);
  log_info(concat("GPU ", gpu.bus.data(), " is on NUMA node ", node, ". Staging memory is ",
                  memory ? "" : "not ", "there, and the progress thread is", thread ? "" : " not"));
  return node;
}

}  // namespace accl::runtime
