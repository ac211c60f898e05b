#pragma once

#include <string>
#include <string_view>

namespace accl {

// With a question mark for each byte but a newline that could steer a terminal.
std::string printable(std::string text);

void log_warning(std::string_view message);
void log_info(std::string_view message);
// These two say nothing that this process has already said through either.
void log_warning_once(std::string_view message);
void log_info_once(std::string_view message);
bool logs_info();
bool logs_warnings();

}  // namespace accl
