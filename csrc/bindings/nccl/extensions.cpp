// The entry points that NVIDIA's library does not have.

#include <algorithm>
#include <vector>

#include "accl/nccl_extensions.h"
#include "errors.h"
#include "handles.h"

namespace accl::nccl {
namespace {

template <typename Ask>
int list_ranks(const char* function, ncclComm* handle, int* ranks, int* count, const Ask& ask) {
  return static_cast<int>(guarded(function, [&] {
    const std::shared_ptr<Comm> comm = handles::find(reinterpret_cast<Handle>(handle));
    non_null(ranks, "the place for the ranks");
    non_null(count, "the place for their count");
    const auto& found = ask(comm->core());
    std::ranges::copy(found, ranks);
    *count = static_cast<int>(found.size());
  }));
}

}  // namespace
}  // namespace accl::nccl

int acclCommRanksAtFault(ncclComm* comm, int* ranks, int* count) {
  return accl::nccl::list_ranks(__func__, comm, ranks, count, [](const accl::Communicator& core) {
    return core.ranks_at_fault();
  });
}

int acclCommParentRanks(ncclComm* comm, int* ranks, int* count) {
  return accl::nccl::list_ranks(__func__, comm, ranks, count,
                                [](const accl::Communicator& core) { return core.parent_ranks(); });
}
