#include "netns.h"

#include <sched.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>
#include <system_error>

namespace accl::bench {

void enter_netns(const std::string& path) {
  if (path.empty()) return;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  if (!file || setns(fileno(file.get()), CLONE_NEWNET) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot enter " + path);
  }
}

double bytes_sent() {
  constexpr int kSentColumn = 9;
  std::ifstream table("/proc/thread-self/net/dev");
  double total = 0;
  for (std::string line; std::getline(table, line);) {
    const std::size_t colon = line.find(':');
    if (colon == std::string::npos) continue;
    line[colon] = ' ';
    std::istringstream fields(line);
    std::string name;
    fields >> name;
    double bytes = 0;
    for (int column = 0; column < kSentColumn; ++column) fields >> bytes;
    if (name != "lo") total += bytes;
  }
  return total;
}

}  // namespace accl::bench
