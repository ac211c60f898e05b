// usage: accl_rdma_tests [--as-erdma | --no-spy] [doctest's options], under tools/rdma-vm.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <linux/capability.h>
#include <sys/syscall.h>

#include <fstream>
#include <iostream>

#include "guest.h"

namespace {

// Root is otherwise exempt. It must come first: the kernel refuses posts on a device that was
// opened with other credentials.
void submit_to_locked_memory_limit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  syscall(SYS_capget, &header, sets.data());
  sets[0].effective &= ~(1U << CAP_IPC_LOCK);
  syscall(SYS_capset, &header, sets.data());
}

}  // namespace

int main(int count, char** arguments) {
  // The tests take interfaces down, and add devices.
  std::string boot_line;
  std::getline(std::ifstream("/proc/cmdline"), boot_line);
  if (!boot_line.ends_with(" driver=" + accl::test::driver())) {
    std::cerr << "run this under tools/rdma-vm\n";
    return 2;
  }
  const std::string_view mode = count > 1 ? arguments[1] : "";
  submit_to_locked_memory_limit();
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  if (mode != "--no-spy") accl::test::Spy::install(mode == "--as-erdma");
  const int status = doctest::Context(count, arguments).run();

  const accl::test::Spy& spy = accl::test::spy();
  for (const std::string& what : spy.beyond_erdma) std::cerr << what << " exceeds eRDMA's limits\n";
  const std::size_t left = spy.pairs.size() + spy.registered.size();
  if (left != 0) std::cerr << left << " queue pairs or registrations were left behind\n";
  return status != 0 || !spy.beyond_erdma.empty() || left != 0 ? 1 : 0;
}
