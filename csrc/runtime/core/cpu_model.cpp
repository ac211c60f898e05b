#include "runtime/core/cpu_model.h"

#include <unistd.h>

#include <fstream>

#include "base/error.h"

namespace accl::runtime {

std::string printable_part(std::string_view text) {
  std::string kept;
  for (const char letter : text) {
    const bool repeats_space = letter == ' ' && (kept.empty() || kept.back() == ' ');
    if (letter >= ' ' && letter <= '~' && !repeats_space) kept += letter;
  }
  if (kept.ends_with(' ')) kept.pop_back();
  return kept;
}

std::string counted_noun(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string describe_cpu() {
  static const auto& described = *new std::string([] {
    std::string model = "unknown";
    std::ifstream file("/proc/cpuinfo");
    // Only the first processor's lines: the kernel is slow to write them all.
    for (std::string line; std::getline(file, line) && !line.empty();) {
      if (line.starts_with("model name") || line.starts_with("CPU part")) {
        model = printable_part(line.substr(line.find(':') + 1));
      }
    }
    return concat(model, " with ", counted_noun(sysconf(_SC_NPROCESSORS_ONLN), "thread"));
  }());
  return described;
}

}  // namespace accl::runtime
