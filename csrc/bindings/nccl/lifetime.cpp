// The entry points that ask about communicators, and end them.

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "group.h"
#include "handles.h"

namespace accl::nccl {
namespace {

template <typename Ask>
Result answer(const char* function, Handle handle, int* place, const Ask& ask) {
  return guarded(function, [&] {
    const std::shared_ptr<Comm> comm = handles::find(handle);
    non_null(place, "the place for the answer");
    *place = ask(*comm);
  });
}

}  // namespace

Result ncclGetVersion(int* version) {
  return guarded(__func__, [&] { *non_null(version, "the place for the version") = kVersion; });
}

Result ncclCommCount(Handle comm, int* size) {
  return answer(__func__, comm, size, [](Comm& found) { return found.core().size(); });
}

Result ncclCommUserRank(Handle comm, int* rank) {
  return answer(__func__, comm, rank, [](Comm& found) { return found.core().rank(); });
}

Result ncclCommCuDevice(Handle comm, int* device) {
  return answer(__func__, comm, device, [](Comm& found) { return found.traits().device; });
}

Result ncclCommQueryProperties(Handle comm, Properties* properties) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> found = handles::find(comm);
    non_null(properties, "the place for the properties");
    if (properties->magic != kConfigMagic || properties->size < offsetof(Properties, lsa_teams)) {
      refuse("the properties were not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
    }
    const Communicator& core = found->core();
    const int device = found->traits().device;
    // No rank's kernels can load from another's windows, so each is a team of its own.
    const Properties known{.size = properties->size,
                           .magic = properties->magic,
                           .version = properties->version,
                           .rank = core.rank(),
                           .ranks = core.size(),
                           .device = device,
                           .nvml_device = gpu::nvml_index(device),
                           .lsa_teams = core.size(),
                           .hash = found->key()};
    std::memset(properties, 0, known.size);
    std::memcpy(properties, &known, std::min(known.size, sizeof known));
  });
}

Result ncclCommGetAsyncError(Handle comm, Result* state) {
  const char* const function = __func__;
  return guarded(function, [&] {
    const std::shared_ptr<Comm> found = handles::find(comm);
    non_null(state, "the place for the answer");
    *state = guarded(function, [&] { return found->state(); });
  });
}

// As in NCCL, ending a null communicator succeeds: a split may have given one.

Result ncclCommFinalize(Handle comm) {
  return group::member(__func__, [&] {
    if (comm == nullptr) return Result::kSuccess;
    const std::shared_ptr<Comm> found = handles::find(comm);
    found->ready();
    if (found->is_revoked()) refuse("a revoked communicator cannot be finalized: destroy it");
    return group::submit({AsyncJob{.comm = found,
                                   .blocking = found->traits().blocking,
                                   .run = [&ending = *found] { ending.finalize(); }}});
  });
}

Result ncclCommRevoke(Handle comm, int flags) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Comm> found = handles::find(comm);
    if (flags != 0) refuse("the flags must be NCCL_REVOKE_DEFAULT, not ", flags);
    found->revoke();
  });
}

Result ncclCommDestroy(Handle comm) {
  return group::member(__func__, [&] {
    if (comm == nullptr) return Result::kSuccess;
    const std::shared_ptr<Comm> found = handles::find(comm);
    found->check_idle();
    return group::submit({AsyncJob{.comm = found, .run = [comm, found] {
                                     // It is gone even if it reports a call that failed unseen.
                                     std::exception_ptr unseen;
                                     try {
                                       found->close();
                                     } catch (const Error&) {
                                       unseen = std::current_exception();
                                     }
                                     handles::remove(comm);
                                     handles::dispose(found, true);
                                     if (unseen) std::rethrow_exception(unseen);
                                   }}});
  });
}

Result ncclCommAbort(Handle comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Comm> found = handles::find(comm);
    handles::remove(comm);
    found->abort();
    handles::dispose(found, false);
  });
}

ACCL_SECOND_NAME(ncclGetVersion);
ACCL_SECOND_NAME(ncclCommCount);
ACCL_SECOND_NAME(ncclCommUserRank);
ACCL_SECOND_NAME(ncclCommCuDevice);
ACCL_SECOND_NAME(ncclCommQueryProperties);
ACCL_SECOND_NAME(ncclCommGetAsyncError);
ACCL_SECOND_NAME(ncclCommFinalize);
ACCL_SECOND_NAME(ncclCommRevoke);
ACCL_SECOND_NAME(ncclCommDestroy);
ACCL_SECOND_NAME(ncclCommAbort);

}  // namespace accl::nccl
