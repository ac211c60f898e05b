#include "base/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>

#include "accl/info.h"
#include "base/error.h"
#include "base/numbers.h"

namespace accl {
namespace {

std::string system_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::string host_name() {
  const std::string chosen = setting("NCCL_HOSTID");
  return chosen.empty() ? system_host_name() : chosen;
}

// Host names repeat across machines, and differ between containers on one.
std::uint64_t machine_id() {
  std::string boot_id;
  std::ifstream file("/proc/sys/kernel/random/boot_id");
  if (!file && errno == EMFILE) fail_errno("read the boot id");
  file >> boot_id;
  return hash_text(boot_id.empty() ? system_host_name() : boot_id);
}

std::uint64_t network_namespace() {
  struct stat status{};
  return stat("/proc/thread-self/ns/net", &status) == 0 ? status.st_ino : 0;
}

}  // namespace accl
