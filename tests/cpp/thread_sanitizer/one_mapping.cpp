// Ranks that are threads each map a piece of shared memory at an address of their own, and
// ThreadSanitizer knows memory by its address. It would see neither their signals to each other nor
// their races. So under it the linker sends our mmap calls here, which map each piece once.

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

struct SharedPiece {
  ino_t file;
  std::size_t bytes;
  void* address;
  int users;
};

std::mutex pieces_mutex;

std::vector<SharedPiece>& pieces() {
  static auto* const kPieces = new std::vector<SharedPiece>;  // Threads may outlive main().
  return *kPieces;
}

}  // namespace

extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void* __wrap_mmap(void* hint, std::size_t bytes, int access, int flags, int file, off_t offset) {
  struct stat status{};
  if (flags != MAP_SHARED || offset != 0 || fstat(file, &status) != 0) {
    return __real_mmap(hint, bytes, access, flags, file, offset);
  }
  const std::scoped_lock lock(pieces_mutex);
  for (SharedPiece& piece : pieces()) {
    if (piece.file != status.st_ino || piece.bytes != bytes) continue;
    ++piece.users;
    return piece.address;
  }
  void* address = __real_mmap(hint, bytes, access, flags, file, offset);
  if (address != MAP_FAILED) pieces().push_back({status.st_ino, bytes, address, 1});
  return address;
}

int __wrap_munmap(void* address, std::size_t bytes) {
  const std::scoped_lock lock(pieces_mutex);
  const auto piece = std::ranges::find(pieces(), address, &SharedPiece::address);
  if (piece != pieces().end()) {
    if (--piece->users > 0) return 0;
    pieces().erase(piece);
  }
  return __real_munmap(address, bytes);
}

}  // extern "C"
