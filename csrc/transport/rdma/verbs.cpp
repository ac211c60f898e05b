#include "transport/rdma/verbs.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>

#include <cerrno>

#include "base/error.h"
#include "base/numbers.h"

namespace accl::transport::rdma {
namespace {

// It is never unloaded.
class Library {
 public:
  Library(const char* file, const char* package)
      : file_(file), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ != nullptr) return;
    fail(ErrorCode::kSystem, "cannot load ", file, " (", dlerror(), "); install ", package);
  }

  template <typename Function>
  bool find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    return function != nullptr;
  }
  template <typename Function>
  void need(Function*& function, const char* name) const {
    if (find(function, name)) return;
    fail(ErrorCode::kSystem, "has a ", file_, " without ", name, "; install a newer rdma-core");
  }

 private:
  const char* file_;
  void* handle_;
};

// Before Linux 5.12, a fork takes a provider's queues away from the device unless this is on.
void protect_from_forks(const Library& library) {
  constexpr int kDisabled = 0;
  int (*status)() = nullptr;
  int (*protect)() = nullptr;
  if (library.find(status, "ibv_is_fork_initialized") && status() != kDisabled) return;
  if (library.find(protect, "ibv_fork_init")) protect();
}

Verbs load_verbs() {
  const Library library("libibverbs.so.1", "libibverbs1 and ibverbs-providers, or rdma-core");
  Verbs table{};
#define NEED(name) library.need(table.name, "ibv_" #name)
  NEED(get_device_list);
  NEED(free_device_list);
  NEED(open_device);
  NEED(close_device);
  NEED(query_device);
  NEED(query_port);
  NEED(query_gid);
  NEED(alloc_pd);
  NEED(dealloc_pd);
  NEED(reg_mr);
  NEED(dereg_mr);
  NEED(create_comp_channel);
  NEED(destroy_comp_channel);
  NEED(create_cq);
  NEED(destroy_cq);
  NEED(get_cq_event);
  NEED(ack_cq_events);
  NEED(create_qp);
  NEED(modify_qp);
  NEED(destroy_qp);
  NEED(wc_status_str);
#undef NEED
  library.find(table.reg_mr_iova2, "ibv_reg_mr_iova2");
  library.find(table.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  protect_from_forks(library);
  return table;
}

Cm load_cm() {
  const Library library("librdmacm.so.1", "librdmacm1 or librdmacm");
  Cm table{};
#define NEED(name) library.need(table.name, "rdma_" #name)
  NEED(get_devices);
  NEED(free_devices);
  NEED(create_event_channel);
  NEED(destroy_event_channel);
  NEED(get_cm_event);
  NEED(ack_cm_event);
  NEED(event_str);
  NEED(create_id);
  NEED(destroy_id);
  NEED(set_option);
  NEED(bind_addr);
  NEED(get_src_port);
  NEED(listen);
  NEED(resolve_addr);
  NEED(resolve_route);
  NEED(create_qp);
  NEED(connect);
  NEED(accept);
  NEED(reject);
  NEED(disconnect);
  NEED(destroy_qp);
#undef NEED
  return table;
}

}  // namespace

Verbs& verbs() {
  static Verbs table = load_verbs();
  return table;
}

Cm& cm() {
  static Cm table = load_cm();
  static const std::uint32_t kGeneration = fork_generation();
  // It keeps its devices open for good, and a child has none of their mappings.
  if (kGeneration != fork_generation()) {
    fail(ErrorCode::kSystem,
         "was forked from a process that used librdmacm; start it with spawn instead");
  }
  return table;
}

Fd watchable(int channel) {
  if (fcntl(channel, F_SETFL, O_NONBLOCK) != 0) fail_errno("make an RDMA channel non-blocking");
  return Fd::open("watch an RDMA channel", [&] { return fcntl(channel, F_DUPFD_CLOEXEC, 0); });
}

std::string explain_errno(int number) {
  rlimit limit{};
  if ((number != ENOMEM && number != EPERM) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
      limit.rlim_cur == RLIM_INFINITY) {
    return errno_text(number);
  }
  return concat(errno_text(number), "; the locked-memory limit is ", limit.rlim_cur / kKiB,
                " KiB: raise it with `ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`");
}

}  // namespace accl::transport::rdma
