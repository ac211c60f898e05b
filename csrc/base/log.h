#pragma once

#include <string_view>

namespace accl {

void log_warning(std::string_view message);
void log_info(std::string_view message);
bool logs_info();
bool logs_warnings();

}  // namespace accl
