#include "runtime/diagnose/private_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace accl::runtime {

Fd create_private_file(const std::filesystem::path& path) {
  std::filesystem::create_directories(path.parent_path());
  unlink(path.c_str());  // An old file would keep its mode, and a link would lead elsewhere.
  return Fd::open("make " + path.string(), [&] {
    return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  });
}

bool write_at(const Fd& file, std::string_view text, std::size_t offset) {
  while (!text.empty()) {
    const ssize_t written =
        pwrite(file.get(), text.data(), text.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace accl::runtime
