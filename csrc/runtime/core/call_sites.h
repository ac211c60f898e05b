#pragma once

#include <string>
#include <string_view>

#include "accl/call_site.h"

// The core's side of accl/call_site.h. Any thread may use it.
namespace accl::runtime {

CallSite current_call_site();
// These are empty if nothing is known.
std::string_view text_of(CallSite site);
std::string where_is_main_thread();

// The first `count` frames of a site's text.
std::string_view innermost_frames(std::string_view site, int count = 1);

}  // namespace accl::runtime
