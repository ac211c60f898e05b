#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// Settings are environment variables, declared once in the table in settings.cpp. They are read
// afresh for each new group, and NCCL's may also be in its files. accl/info.h has the accessors
// that return text.
namespace accl {

// Checks every setting, and warns once about unknown ACCL_* names and malformed NCCL_* values.
void check_settings();
// The same, for a group that takes its parent's secret and ACCL_ENCRYPT.
void check_settings_but_trust();

// The settings that shape plans, which must be the same on all ranks, as "NAME=value ...".
std::string shared_settings();

bool flag_setting(std::string_view name);
std::optional<int> number_setting(std::string_view name);
std::optional<std::chrono::milliseconds> duration_setting(std::string_view name);
std::optional<std::pair<std::uint16_t, std::uint16_t>> port_range_setting(std::string_view name);

// The job's secret, from ACCL_SECRET or its file. Empty if it has none. No other function gives it.
std::string secret_setting();

// ACCL_ADVERTISE.
struct Advertisement {
  bool is_none = false;
  std::string host;
  std::uint16_t lowest_port = 0;     // Of ACCL_PORT_RANGE, if ports are mapped.
  std::vector<std::uint16_t> ports;  // For each of that range. Empty if each stands for itself.

  // Throws for a port that is not mapped.
  std::uint16_t outer_port(std::uint16_t port) const;
};
Advertisement advertise_setting();

}  // namespace accl
