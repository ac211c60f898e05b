#include "base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace accl {

Fd create_shared_memory(const char* label, std::size_t bytes) {
  // The kernel would answer with SIGXFSZ, which ends the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    fail(ErrorCode::kSystem, "cannot create ", bytes,
         " bytes of shared memory: the limit on a file's size is ", limit.rlim_cur,
         " bytes (raise `ulimit -f`)");
  }
  Fd memory = Fd::open("create shared memory",
                       [&] { return memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) fail_errno("size shared memory");
  if (fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail_errno("seal shared memory");
  }
  return memory;
}

Mapping::Mapping(const Fd& memory, std::size_t bytes) {
  struct stat status{};
  if (fstat(memory.get(), &status) != 0) fail_errno("inspect shared memory");
  if (static_cast<std::size_t>(status.st_size) != bytes) {
    fail(ErrorCode::kMismatch, "a peer's shared memory has ", status.st_size, " bytes, not ",
         bytes);
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (address == MAP_FAILED) fail_errno("map shared memory");
  bytes_ = {static_cast<std::byte*>(address), bytes};
  madvise(address, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (generation_ == fork_generation()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace accl
