#include "base/numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <fstream>

#include "base/error.h"

namespace accl {

bool prefer_node(std::span<std::byte> memory, int node) {
  constexpr int kBits = sizeof(unsigned long) * CHAR_BIT;
  constexpr int kMostNodes = 1024;
  if (node < 0 || node >= kMostNodes) return false;
  std::array<unsigned long, kMostNodes / kBits> nodes{};
  nodes[node / kBits] = 1UL << (node % kBits);
  return syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, nodes.data(),
                 kMostNodes + 1, 0) == 0;
}

bool confine_to_node(pthread_t thread, int node) {
  cpu_set_t allowed;
  if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return false;
  cpu_set_t near{};
  // As "0-15,32-47".
  std::ifstream list(concat("/sys/devices/system/node/node", node, "/cpulist"));
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &near);
    }
  }
  return CPU_COUNT(&near) > 0 && pthread_setaffinity_np(thread, sizeof near, &near) == 0;
}

}  // namespace accl
