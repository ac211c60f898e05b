#pragma once

#include <locale>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "accl/error.h"

namespace accl {

// Ignores the program's locale: the text goes into settings, file names and profiles too.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

// The same, with the ranks at fault.
template <typename... Parts>
[[noreturn]] void fail_for(std::vector<int> ranks, ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...), std::move(ranks));
}

// Throws kSystem with errno's text.
[[noreturn]] void fail_errno(std::string_view action);
[[noreturn]] void fail_errno(std::string_view action, int number);
std::string errno_text(int number);
// Whether fail_errno() threw this for EMFILE in this process, however it was reworded since.
bool is_lack_of_descriptors(const Error& error);

// Throws kInternal unless the invariant holds.
inline void require(bool holds, const char* invariant) {
  if (!holds) fail(ErrorCode::kInternal, "ACCL bug: expected that ", invariant);
}

// The `numbers` of those ranks that have one, sorted.
std::vector<int> renumbered(std::span<const int> ranks, std::span<const int> numbers);

// At most `most` bytes of a message. The middle goes, since a message often ends with the cause.
std::string shortened(std::string_view text, std::size_t most);

// "rank 3", or "ranks 0-2, 5". The ranks must be sorted.
std::string describe_ranks(std::span<const int> ranks);

}  // namespace accl
