#include "record.h"

#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

namespace accl::bench {
namespace {

int output = STDOUT_FILENO;

}  // namespace

void reserve_output() {
  output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A log must survive a kill.
}

void send_record(const nlohmann::json& record) {
  const std::string line = record.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  dprintf(output, "%s\n", line.c_str());
}

void send_heartbeat() { send_record(nlohmann::json::object()); }

}  // namespace accl::bench
