#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "accl/export.h"

// Where in the user's program a call was made. A language binding tells the core how to find that
// out, and the core then keeps it in every record.
namespace accl {

// Stands for a text such as "model.py:41 in forward, from train.py:80 in main".
enum class CallSite : std::uint16_t { kUnknown };  // NOLINT(performance-enum-size)

// Which of a rank's calls this is. The core fills it in.
struct CallOrigin {
  CallSite site = CallSite::kUnknown;
  std::uint32_t order = 0;  // Counts the calls in all groups, as the program makes them.
};

// Comes between the frames of such a text, the innermost first.
inline constexpr std::string_view kBetweenFrames = ", from ";

// The same for the same text. kUnknown once a process has made several thousand.
ACCL_API CallSite make_call_site(std::string_view text);

// Neither function may block or throw.
struct CallSiteSource {
  // For the calling thread. It runs in every call.
  CallSite (*current)();
  // Where the main thread is, or nothing. It runs on another thread, while that one goes on.
  std::string (*main_thread)();
};

// `source` must last as long as the process.
ACCL_API void set_call_site_source(const CallSiteSource& source);

}  // namespace accl
