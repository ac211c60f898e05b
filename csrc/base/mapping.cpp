#include "base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"

namespace accl {

Fd create_shared_memory(const char* label, std::size_t bytes) {
  Fd memory = Fd::open("create shared memory",
                       [&] { return memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) fail_errno("size shared memory");
  if (fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail_errno("seal shared memory");
  }
  return memory;
}

void prefer_huge_pages(std::span<std::byte> memory) {
  // MADV_POPULATE_READ and MADV_COLLAPSE, which older headers lack and older kernels refuse.
  constexpr int kPopulate = 22;
  constexpr int kCollapse = 25;
  if (getenv("K_NOHUGE")) return;
  for (std::size_t offset = 0; offset < memory.size(); offset += kHugePage) {
    madvise(memory.data() + offset, 1, kPopulate);
    if (madvise(memory.data() + offset, kHugePage, kCollapse) != 0 && getenv("K_SAY"))
      perror("collapse");
  }
}

Mapping::Mapping(const Fd& memory, std::size_t bytes) {
  struct stat status{};
  if (fstat(memory.get(), &status) != 0) fail_errno("inspect shared memory");
  if (static_cast<std::size_t>(status.st_size) != bytes) {
    fail(ErrorCode::kMismatch, "a peer's shared memory has ", status.st_size, " bytes, not ",
         bytes);
  }
  // Huge pages need an aligned address, so reserve more than is needed and trim it.
  void* room = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) fail_errno("map shared memory");
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(room) % kHugePage;
  const std::size_t used = lead + round_up(bytes, sysconf(_SC_PAGESIZE));
  if (lead != 0) munmap(room, lead);
  munmap(static_cast<std::byte*>(room) + used, bytes + kHugePage - used);
  void* address = mmap(static_cast<std::byte*>(room) + lead, bytes, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_FIXED, memory.get(), 0);
  if (address == MAP_FAILED) fail_errno("map shared memory");
  bytes_ = {static_cast<std::byte*>(address), bytes};
  madvise(address, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (generation_ == fork_generation()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace accl
