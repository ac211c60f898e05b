#pragma once

#include <cstdint>
#include <memory>

#include "station.h"

// A process has a few stations in each network namespace, so that its lanes share out the copying.
// Each starts on first use, and retires soon after the last pointer to it is dropped.
namespace accl::plugin {

inline constexpr std::uint8_t kSeats = 4;

// Listeners take the seats in turn.
std::uint8_t next_seat();
// The seat from which to call a peer's. It is a fixed one, so that two processes have at most
// kSeats links, and a distant one, so that a ring's first channels send and receive apart.
constexpr std::uint8_t seat_facing(std::uint8_t seat) { return (seat + (kSeats / 2)) % kSeats; }

std::shared_ptr<Station> station_at(std::uint8_t seat);

}  // namespace accl::plugin
