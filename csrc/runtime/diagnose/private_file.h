#pragma once

#include <filesystem>
#include <string_view>

#include "base/fd.h"

namespace accl::runtime {

// A new file that only this user can read, in place of any of that name. Makes its folder too.
Fd create_private_file(const std::filesystem::path& path);

// Sets errno if it fails.
bool write_at(const Fd& file, std::string_view text, std::size_t offset);

}  // namespace accl::runtime
