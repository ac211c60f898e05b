#pragma once

#include <string_view>

namespace accl {

void log_warning(std::string_view message);
void log_info(std::string_view message);
// These two say nothing that this process has already said through either.
void log_warning_once(std::string_view message);
void log_info_once(std::string_view message);
bool logs_info();
bool logs_warnings();

}  // namespace accl
