#pragma once

#include <cstdint>
#include <memory>

#include "worker.h"

// A process has a few workers in each network namespace, so that its connections share out the
// copying. Each starts on first use, and ends soon after the last pointer to it is dropped.
namespace accl::plugin {

inline constexpr std::uint8_t kWorkers = 4;

// Listeners are dealt to the workers in turn.
std::uint8_t next_worker_index();
// The worker that connects to a peer's. It is a fixed one, so that two processes have at most
// kWorkers links, and a distant one, so that a ring's first channels send and receive apart.
constexpr std::uint8_t index_facing(std::uint8_t index) {
  return (index + (kWorkers / 2)) % kWorkers;
}

std::shared_ptr<Worker> worker_at(std::uint8_t index);

}  // namespace accl::plugin
