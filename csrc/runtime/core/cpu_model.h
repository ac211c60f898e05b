#pragma once

#include <string>
#include <string_view>

namespace accl::runtime {

// Profiles store these words, so they must not change.

// Without what is not printable ASCII, and without spare spaces.
std::string printable_part(std::string_view text);
// As "1 rank", or "2 ranks".
std::string counted_noun(std::size_t count, std::string_view noun);
// As "AMD EPYC 7763 64-Core Processor with 128 threads".
std::string describe_cpu();

}  // namespace accl::runtime
