#include "base/numa.h"

#include <doctest/doctest.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "base/mapping.h"
#include "base/numbers.h"

namespace accl::test {
namespace {

constexpr int kAbsentNode = 1000;

// Containers often forbid the call, and some kernels lack it.
bool has_memory_policies() {
  return syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) == 0;
}

TEST_CASE("a preference for a node holds for every mapping of shared memory" *
          doctest::skip(!has_memory_policies())) {
  const Fd memory = create_shared_memory("accl-test", kMiB);
  const Mapping own(memory, kMiB);
  const Mapping neighbours(memory, kMiB);
  CHECK_FALSE(prefer_node(own.bytes(), kAbsentNode));
  REQUIRE(prefer_node(own.bytes(), 0));
  int policy = MPOL_DEFAULT;
  REQUIRE(syscall(SYS_get_mempolicy, &policy, nullptr, 0, neighbours.bytes().data(), MPOL_F_ADDR) ==
          0);
  CHECK(policy == MPOL_PREFERRED);
}

TEST_CASE("confining a thread to a node never widens or empties its CPUs") {
  std::jthread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
    CHECK_FALSE(confine_to_node(pthread_self(), kAbsentNode));
    confine_to_node(pthread_self(), 0);
    cpu_set_t after{};
    REQUIRE(sched_getaffinity(0, sizeof after, &after) == 0);
    CHECK(CPU_EQUAL(&one, &after));
  }).join();
}

}  // namespace
}  // namespace accl::test
