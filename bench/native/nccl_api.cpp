#include "nccl_api.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

namespace accl::bench::nccl {
namespace {

// How NCCL's description of a transport begins.
struct Transport {
  std::array<char, 8> name;
  int (*can_connect)(int* answer);  // The arguments after the first are of no use to us.
};

int never_connect(int* answer) {
  *answer = 0;
  return 0;
}

}  // namespace

File::File(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw std::runtime_error(std::string("cannot load NCCL: ") + dlerror());
}

void* File::find(const char* name) const {
  void* found = dlsym(handle_, name);
  if (found == nullptr) throw std::runtime_error(std::string("this NCCL lacks ") + name);
  return found;
}

void File::check(int result, const char* name) const {
  if (result == 0) return;
  const auto describe = reinterpret_cast<const char* (*)(int)>(find("ncclGetErrorString"));
  throw std::runtime_error(std::string(name) + ": " + describe(result));
}

void File::deny_peer_access(std::size_t p2p_transport) const {
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    throw std::runtime_error(dlerror());
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the symbol is local, so dlsym cannot find it.
  auto* transport = reinterpret_cast<Transport*>(map->l_addr + p2p_transport);
  if (std::strncmp(transport->name.data(), "P2P", transport->name.size()) != 0) {
    throw std::runtime_error("this NCCL's p2pTransport has an unknown layout");
  }
  transport->can_connect = never_connect;
}

}  // namespace accl::bench::nccl
