#include "base/log.h"

#include <strings.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "accl/info.h"
#include "base/error.h"

namespace accl {
namespace {

const std::string& level() {
  // Leaked, because progress threads may log while the process exits.
  static const auto* const kLevel = new std::string([] {
    try {
      const std::string nccl = setting("NCCL_DEBUG");
      const bool verbose =
          strcasecmp(nccl.c_str(), "info") == 0 || strcasecmp(nccl.c_str(), "trace") == 0;
      const std::string own = setting("ACCL_LOG");
      return own == "warn" && verbose ? "info" : own;
    } catch (const Error&) {
      return std::string("warn");  // Start-up reports the bad value, and may log while it does.
    }
  }());
  return *kLevel;
}

void print(std::string_view label, std::string_view message) {
  // One write, so that the lines of different ranks do not mix.
  (void)std::fputs(printable(concat("ACCL ", label, ": ", message, "\n")).c_str(), stderr);
}

bool is_unsaid(std::string_view message) {
  static std::mutex mutex;
  static auto& said = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return said.emplace(message).second;
}

}  // namespace

std::string printable(std::string text) {
  const auto steers = [](unsigned char byte) {
    return (byte < ' ' && byte != '\n') || byte == 0x7f;
  };
  std::ranges::replace_if(text, steers, '?');
  return text;
}

bool logs_info() { return level() == "info"; }

bool logs_warnings() { return level() != "none"; }

void log_warning(std::string_view message) {
  if (logs_warnings()) print("warning", message);
}

void log_info(std::string_view message) {
  if (logs_info()) print("info", message);
}

void log_warning_once(std::string_view message) {
  if (is_unsaid(message)) log_warning(message);
}

void log_info_once(std::string_view message) {
  if (is_unsaid(message)) log_info(message);
}

}  // namespace accl
