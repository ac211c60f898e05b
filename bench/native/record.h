#pragma once

#include <nlohmann/json_fwd.hpp>

namespace accl::bench {

// Keeps standard output for records, and points what libraries print there at standard error.
void reserve_output();

// A line of JSON for `accl bench`.
void send_record(const nlohmann::json& record);
// An empty record, which only says that the run is alive.
void send_heartbeat();

}  // namespace accl::bench
